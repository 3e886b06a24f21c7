//! The oracle: what an application says that it did, and the checks of the agent's spans against it.

use std::{
    collections::{HashMap, HashSet},
    fs,
};

use serde::Deserialize;

use crate::{Process, Span};

/// How far a child may stick out of its parent: the two read the clock in different ways.
const TOLERANCE_NS: i64 = 100_000;

/// The applications' request bodies are multiples of this, which is more than their headers take.
const PAYLOAD_STEP: i64 = 500;

#[derive(Debug, Deserialize)]
pub struct Journal {
    /// Every sampled span that was started.
    pub spans: Vec<AppSpan>,
    /// How often each `/kernspan-mark/DUTY/TRACE/SPAN` was opened. The agent must report a
    /// `required` mark, may report an `optional` one, and must not report a `forbidden` one.
    marks: HashMap<String, u64>,
}

#[derive(Debug, Deserialize)]
pub struct AppSpan {
    pub trace: String,
    pub id: String,
    pub name: String,
    pub start: i64,
    pub end: Option<i64>,
    /// On a root: the size of the bodies that this trace, and no other, sends and receives.
    pub payload: Option<i64>,
}

impl Journal {
    /// What the application that ran in `process`'s directory wrote on its way out.
    pub fn of(process: &Process) -> Self {
        let text = fs::read(process.path("journal.json")).expect("the application left a journal");
        serde_json::from_slice(&text).unwrap()
    }

    /// `spans` are this application's alone, under the right parents, and hold the required calls.
    #[track_caller]
    pub fn assert_matches(&self, spans: &[Span]) {
        self.assert_right_parents(spans);
        self.assert_found(spans);
    }

    /// Every span, a mark or not, lies under the right parent and inside its time, and none is
    /// reported twice.
    #[track_caller]
    fn assert_right_parents(&self, spans: &[Span]) {
        let parents: HashMap<_, _> = self.spans.iter().map(|s| ((&s.trace, &s.id), s)).collect();
        let payloads: HashMap<_, _> = self
            .spans
            .iter()
            .filter_map(|span| Some((&span.trace, span.payload?)))
            .collect();
        let faults: Vec<_> = spans
            .iter()
            .filter_map(|span| {
                let parent = parents
                    .get(&(&span.trace_id, &span.parent_span_id))
                    .copied();
                let fault = fault(span, parent, payloads.get(&span.trace_id).copied())?;
                Some(format!("{fault}: {span:?}\n  under {parent:?}"))
            })
            .collect();
        assert!(
            faults.is_empty(),
            "{} of {} spans are wrong, such as:\n{}",
            faults.len(),
            spans.len(),
            faults[..faults.len().min(3)].join("\n")
        );

        let ids: HashSet<_> = spans.iter().map(|span| &span.span_id).collect();
        assert_eq!(ids.len(), spans.len(), "span ids repeat");
        for (mark, found) in count_marks(spans) {
            let made = self.marks.get(mark).copied().unwrap_or(0);
            assert!(
                found <= made,
                "{mark} was opened {made} times, and reported {found} times"
            );
        }
    }

    /// At least 99.9% of the required marks were reported: all, if there are under 1,000.
    #[track_caller]
    fn assert_found(&self, spans: &[Span]) {
        let required = self.required();
        assert!(
            required > 0,
            "no mark is required, so a dead agent would pass"
        );
        let found = count_marks(spans)
            .into_iter()
            .filter(|(mark, _)| is_required(mark));
        let found: u64 = found.map(|(_, count)| count).sum();
        assert!(
            found * 1000 >= required * 999,
            "{found} of {required} calls were found"
        );
    }

    /// The number of calls that the agent must report.
    pub fn required(&self) -> u64 {
        self.marks
            .iter()
            .filter(|(mark, _)| is_required(mark))
            .map(|(_, count)| count)
            .sum()
    }
}

fn is_required(mark: &str) -> bool {
    mark.starts_with("/kernspan-mark/required/")
}

fn count_marks(spans: &[Span]) -> HashMap<&str, u64> {
    let mut counts = HashMap::new();
    for span in spans {
        if let Some(mark) = span.mark() {
            *counts.entry(mark).or_default() += span.count();
        }
    }
    counts
}

fn fault(span: &Span, parent: Option<&AppSpan>, payload: Option<i64>) -> Option<&'static str> {
    let Some(parent) = parent else {
        return Some("the parent is no sampled span of the application");
    };
    if let Some(mark) = span.mark() {
        if mark.contains("/forbidden/") {
            return Some("the call belongs to no sampled span");
        }
        if !mark.ends_with(&format!("/{}/{}", parent.trace, parent.id)) {
            return Some("the call belongs to another span");
        }
    }
    if let (Some(_), Some(bytes)) = (span.number("network.peer.port"), span.bytes()) {
        let body = bytes - bytes % PAYLOAD_STEP;
        if span.count() == 1 && body > 0 && Some(body) != payload {
            return Some("the bytes belong to another trace");
        }
    }
    let Some(attribution) = span.text("kernel.attribution") else {
        return Some("kernel.attribution is missing");
    };
    let late = parent.end.is_some_and(|end| span.end > end + TOLERANCE_NS);
    let early = span.start < parent.start - TOLERANCE_NS;
    (early || span.end < span.start || (late && attribution != "socket"))
        .then_some("the call lies outside its parent's time")
}

/// An oracle that passes everything would prove nothing.
#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const MARK: &str = "/kernspan-mark/required/trace/inner";
    const MS: i64 = 1_000_000;

    fn journal() -> Journal {
        let span = |id, payload| json!({"trace": "trace", "id": id, "name": id, "start": MS, "end": 3 * MS, "payload": payload});
        let spans = [span("outer", Some(1000)), span("inner", None)];
        serde_json::from_value(json!({"spans": spans, "marks": {MARK: 1}})).unwrap()
    }

    fn call(parent: &str, end: i64, mut attributes: Vec<Value>) -> Span {
        attributes.push(json!({"key": "kernel.attribution", "value": {"stringValue": "context"}}));
        let span = json!({
            "name": "call", "kind": 1, "attributes": attributes,
            "traceId": "trace", "spanId": end.to_string(), "parentSpanId": parent,
            "startTimeUnixNano": MS.to_string(), "endTimeUnixNano": end.to_string(),
        });
        serde_json::from_str(&span.to_string()).unwrap()
    }

    fn mark(parent: &str, end: i64) -> Span {
        call(
            parent,
            end,
            vec![json!({"key": "file.path", "value": {"stringValue": MARK}})],
        )
    }

    fn receive(bytes: &str) -> Span {
        let number = |key, value| json!({"key": key, "value": {"intValue": value}});
        call(
            "outer",
            MS,
            vec![
                number("network.peer.port", "80"),
                number("kernel.bytes", bytes),
            ],
        )
    }

    #[test]
    fn right_spans_pass() {
        journal().assert_matches(&[mark("inner", 2 * MS), receive("1200")]);
    }

    #[test]
    #[should_panic(expected = "belongs to another span")]
    fn a_mark_under_its_grandparent_fails() {
        journal().assert_matches(&[mark("outer", 2 * MS)]);
    }

    #[test]
    #[should_panic(expected = "no sampled span of the application")]
    fn an_unknown_parent_fails() {
        journal().assert_matches(&[call("unknown", 2 * MS, Vec::new())]);
    }

    #[test]
    #[should_panic(expected = "outside its parent's time")]
    fn a_call_that_ends_after_its_parent_fails() {
        journal().assert_matches(&[mark("inner", 4 * MS)]);
    }

    #[test]
    #[should_panic(expected = "belong to another trace")]
    fn another_traces_bytes_fail() {
        journal().assert_matches(&[receive("1700")]);
    }

    #[test]
    #[should_panic(expected = "reported 2 times")]
    fn a_call_reported_twice_fails() {
        journal().assert_matches(&[mark("inner", 2 * MS), mark("inner", 3 * MS)]);
    }

    #[test]
    #[should_panic(expected = "0 of 1 calls were found")]
    fn silence_fails() {
        journal().assert_matches(&[]);
    }
}
