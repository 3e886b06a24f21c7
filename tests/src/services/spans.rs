//! A service's own spans, as its SDK exported them.

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    trace::v1::{Span as Exported, span::SpanKind},
};

use super::request::Request;
use crate::{Sink, Span};

/// How far a child may stick out of its parent: the two read the clock in different ways.
const TOLERANCE_NS: i64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Server,
    /// ASGI's span around one message of the request or the response.
    Message,
    Client,
    Database,
    Other,
}

#[derive(Debug)]
pub struct ServiceSpan {
    pub request: Option<Request>,
    pub trace: String,
    pub id: String,
    pub role: Role,
    /// Whether it continues the trace of the test's client, whose span has the id of the request too.
    pub is_entry: bool,
    pub start: i64,
    pub end: i64,
}

impl ServiceSpan {
    pub fn received_by(sink: &Sink) -> Vec<Self> {
        (sink
            .received::<ExportTraceServiceRequest>("/v1/traces")
            .into_iter())
        .flat_map(|export| export.resource_spans)
        .flat_map(|resource| resource.scope_spans)
        .flat_map(|scope| scope.spans)
        .map(|span| Self {
            request: Request::of_trace(&hex(&span.trace_id)),
            trace: hex(&span.trace_id),
            id: hex(&span.span_id),
            role: role(&span),
            is_entry: span.trace_id.get(8..) == Some(&span.parent_span_id),
            start: span.start_time_unix_nano.cast_signed(),
            end: span.end_time_unix_nano.cast_signed(),
        })
        .collect()
    }

    pub fn ended_before(&self, time: i64) -> bool {
        self.end + TOLERANCE_NS < time
    }

    /// Only a socket's owner gets calls after its end.
    pub fn could_hold(&self, call: &Span) -> bool {
        self.start - TOLERANCE_NS <= call.start
            && (!self.ended_before(call.end) || call.text("kernel.attribution") == Some("socket"))
    }
}

fn role(span: &Exported) -> Role {
    match span.kind() {
        SpanKind::Server => Role::Server,
        _ if span
            .attributes
            .iter()
            .any(|pair| pair.key.starts_with("db.")) =>
        {
            Role::Database
        }
        SpanKind::Client => Role::Client,
        _ if span.name.ends_with(" send") || span.name.ends_with(" receive") => Role::Message,
        _ => Role::Other,
    }
}

fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
