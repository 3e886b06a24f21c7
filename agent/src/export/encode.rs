//! Kernel spans as OTLP messages, by the span contract.

use std::sync::Arc;

use foldhash::HashMap;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    resource::v1::Resource as OtlpResource,
    trace::v1::{
        ResourceSpans, ScopeSpans, Span, SpanFlags, Status, span::SpanKind, status::StatusCode,
    },
};
use opentelemetry_semantic_conventions::attribute as semconv;

use super::names;
use crate::join::{KernelSpan, Resource, Subject};

/// Sampled, as every parent is, and known to have a local parent.
const FLAGS: u32 = 1 | SpanFlags::ContextHasIsRemoteMask as u32;

/// One request that holds `spans` under their resources, each with a new random id.
pub fn encode(spans: &[KernelSpan]) -> ExportTraceServiceRequest {
    encode_seeded(spans, fastrand::u64(..))
}

/// The same seed gives the same span ids, so that every destination and retry agrees on them.
pub(super) fn encode_seeded(spans: &[KernelSpan], seed: u64) -> ExportTraceServiceRequest {
    let mut ids = fastrand::Rng::with_seed(seed);
    let mut groups: Vec<(&Resource, Vec<Span>)> = Vec::new();
    let mut group_of = HashMap::default();
    for span in spans {
        let group = *group_of
            .entry(Arc::as_ptr(&span.resource))
            .or_insert_with(|| {
                groups.push((&span.resource, Vec::new()));
                groups.len() - 1
            });
        groups[group].1.push(encode_span(span, ids.u64(1..)));
    }
    ExportTraceServiceRequest {
        resource_spans: groups.into_iter().map(encode_group).collect(),
    }
}

fn encode_group((resource, spans): (&Resource, Vec<Span>)) -> ResourceSpans {
    let described = resource.attributes.iter();
    let attributes = described.map(|(key, value)| text(key, value)).chain([
        integer(semconv::PROCESS_PID, resource.pid),
        integer(semconv::PROCESS_VPID, resource.vpid),
    ]);
    ResourceSpans {
        resource: Some(OtlpResource {
            attributes: attributes.collect(),
            ..Default::default()
        }),
        scope_spans: vec![ScopeSpans {
            scope: Some(InstrumentationScope {
                name: names::SCOPE.into(),
                version: env!("CARGO_PKG_VERSION").into(),
                ..Default::default()
            }),
            spans,
            ..Default::default()
        }],
        ..Default::default()
    }
}

fn encode_span(span: &KernelSpan, id: u64) -> Span {
    let mut status = Status::default();
    if span.lost_work() {
        status.set_code(StatusCode::Error);
    }
    Span {
        trace_id: span.trace_id.into(),
        span_id: id.to_be_bytes().into(),
        parent_span_id: span.parent_id.into(),
        flags: FLAGS,
        name: span.call.name().into(),
        kind: SpanKind::Internal.into(),
        start_time_unix_nano: span.start.0,
        end_time_unix_nano: span.end.0,
        attributes: attributes(span),
        status: Some(status),
        ..Default::default()
    }
}

fn attributes(span: &KernelSpan) -> Vec<KeyValue> {
    let mut all = Vec::with_capacity(8);
    match &span.subject {
        Subject::None => {}
        Subject::File(path) => all.push(text(semconv::FILE_PATH, &**path)),
        Subject::UnixPeer(path) => all.push(text(semconv::NETWORK_PEER_ADDRESS, &**path)),
        Subject::Peer(peer) => {
            let address = peer.ip().to_canonical().to_string();
            all.push(text(semconv::NETWORK_PEER_ADDRESS, address));
            all.push(integer(semconv::NETWORK_PEER_PORT, peer.port()));
        }
    }
    if let Some(errno) = span.errno {
        all.push(text(names::ERRNO, errno.name()));
        if span.lost_work() {
            all.push(text(semconv::ERROR_TYPE, errno.name()));
        }
    }
    all.extend(span.result().map(|result| integer(names::RESULT, result)));
    all.extend(span.bytes().map(|bytes| integer(names::BYTES, bytes)));
    if span.count > 1 {
        all.push(integer(names::COUNT, span.count));
        all.push(integer(names::TOTAL_NS, span.total_ns));
        all.push(integer(names::MAX_NS, span.max_ns));
    }
    all.extend(span.tid.map(|tid| integer(names::TID, tid.get())));
    all.push(text(names::ATTRIBUTION, span.attribution.name()));
    all
}

fn text(key: &str, value: impl Into<String>) -> KeyValue {
    attribute(key, Value::StringValue(value.into()))
}

/// OTLP's integers are signed; a larger value saturates.
fn integer(key: &str, value: impl TryInto<i64>) -> KeyValue {
    attribute(key, Value::IntValue(value.try_into().unwrap_or(i64::MAX)))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..Default::default()
    }
}
