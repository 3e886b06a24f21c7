//! What the views keep of an OTLP span. All its text is short and safe to print.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{self as otlp, SpanFlags, span::SpanKind, status::StatusCode},
};
use opentelemetry_semantic_conventions::attribute as semconv;

use crate::{export::names, text::printable};

const LONGEST_TEXT_CHARS: usize = 400;

pub type TraceId = u128;
pub type SpanId = u64;

#[derive(Clone, Debug, Default)]
pub struct Span {
    pub id: SpanId,
    pub parent: Option<SpanId>,
    /// The parent is in another process, whose spans may never come here.
    pub remote_parent: bool,
    pub service: Arc<str>,
    pub name: Box<str>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub failed: bool,
    /// Present on kernspan's own spans.
    pub call: Option<Call>,
}

#[derive(Clone, Debug, Default)]
pub struct Call {
    /// A path or a peer; may be empty, like `errno`.
    pub subject: Box<str>,
    pub errno: Box<str>,
    pub bytes: u64,
    pub fold: Option<Fold>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fold {
    pub count: u64,
    pub total_ns: u64,
}

impl Span {
    /// For folded calls, the time in the calls, without the gaps between them.
    pub fn busy_ns(&self) -> u64 {
        let elapsed = self.end_ns - self.start_ns;
        self.fold().map_or(elapsed, |fold| fold.total_ns)
    }

    pub fn fold(&self) -> Option<Fold> {
        self.call.as_ref()?.fold
    }

    pub fn held_bytes(&self) -> usize {
        const ALLOCATION_OVERHEAD: usize = 64;
        let call = self.call.as_ref();
        let call_text = call.map_or(0, |call| call.subject.len() + call.errno.len());
        size_of::<Self>() + ALLOCATION_OVERHEAD + self.name.len() + call_text
    }
}

/// The spans of a request, but for those without valid ids.
pub fn read(request: &ExportTraceServiceRequest) -> Vec<(TraceId, Span)> {
    let mut spans = Vec::new();
    for group in &request.resource_spans {
        let resource = group.resource.as_ref();
        let service = resource.and_then(|r| text(&r.attributes, semconv::SERVICE_NAME));
        let service = Arc::from(shown(service.unwrap_or("unknown_service")));
        for scoped in &group.scope_spans {
            let ours = matches!(&scoped.scope, Some(scope) if scope.name == names::SCOPE);
            let readable = scoped.spans.iter();
            spans.extend(readable.filter_map(|span| read_span(span, &service, ours)));
        }
    }
    spans
}

fn read_span(span: &otlp::Span, service: &Arc<str>, ours: bool) -> Option<(TraceId, Span)> {
    let trace_id = TraceId::from_be_bytes(span.trace_id[..].try_into().ok()?);
    let remote_parent = span.flags & SpanFlags::ContextIsRemoteMask as u32 != 0
        || matches!(span.kind(), SpanKind::Server | SpanKind::Consumer);
    let kept = Span {
        id: span_id(&span.span_id)?,
        parent: span_id(&span.parent_span_id),
        remote_parent,
        service: Arc::clone(service),
        name: shown(&span.name),
        start_ns: span.start_time_unix_nano,
        end_ns: span.end_time_unix_nano.max(span.start_time_unix_nano),
        failed: matches!(&span.status, Some(status) if status.code() == StatusCode::Error),
        call: ours.then(|| read_call(&span.attributes)),
    };
    (trace_id != 0).then_some((trace_id, kept))
}

fn read_call(attributes: &[KeyValue]) -> Call {
    let address = text(attributes, semconv::NETWORK_PEER_ADDRESS);
    let subject = match (address, number(attributes, semconv::NETWORK_PEER_PORT)) {
        (Some(address), Some(port)) if address.contains(':') => format!("[{address}]:{port}"),
        (Some(address), Some(port)) => format!("{address}:{port}"),
        (Some(address), None) => address.into(),
        (None, _) => text(attributes, semconv::FILE_PATH).unwrap_or("").into(),
    };
    let fold = number(attributes, names::COUNT).zip(number(attributes, names::TOTAL_NS));
    Call {
        subject: shown(&subject),
        errno: shown(text(attributes, names::ERRNO).unwrap_or("")),
        bytes: number(attributes, names::BYTES).unwrap_or(0),
        fold: fold.map(|(count, total_ns)| Fold { count, total_ns }),
    }
}

fn span_id(bytes: &[u8]) -> Option<SpanId> {
    Some(SpanId::from_be_bytes(bytes.try_into().ok()?)).filter(|&id| id != 0)
}

fn value<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a Value> {
    let attribute = attributes.iter().find(|attribute| attribute.key == key)?;
    attribute.value.as_ref()?.value.as_ref()
}

fn text<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match value(attributes, key)? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

fn number(attributes: &[KeyValue], key: &str) -> Option<u64> {
    match value(attributes, key)? {
        Value::IntValue(number) => u64::try_from(*number).ok(),
        _ => None,
    }
}

/// Long text loses its middle, since a path's end says the most.
fn shown(text: &str) -> Box<str> {
    let half = LONGEST_TEXT_CHARS / 2;
    let head_end = text.char_indices().nth(half);
    let tail_start = text.char_indices().nth_back(half - 1);
    match (head_end, tail_start) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            printable(&format!("{}…{}", &text[..head], &text[tail..])).into()
        }
        _ => printable(text).into(),
    }
}
