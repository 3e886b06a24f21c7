mod receiver;
mod store;
mod waterfall;

use super::span::{Call, Span, SpanId};

const MS: u64 = 1_000_000;

/// An application's span; parent 0 is none.
fn app(id: SpanId, parent: SpanId, name: &str, millis: std::ops::Range<u64>) -> Span {
    Span {
        id,
        parent: (parent != 0).then_some(parent),
        service: "orders".into(),
        name: name.into(),
        start_ns: millis.start * MS,
        end_ns: millis.end * MS,
        ..Span::default()
    }
}

fn kernel(span: Span, subject: &str) -> Span {
    let call = Call {
        subject: subject.into(),
        ..Call::default()
    };
    Span {
        call: Some(call),
        ..span
    }
}
