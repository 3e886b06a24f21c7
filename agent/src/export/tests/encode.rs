use std::collections::HashSet;

use serde_json::{Value, json};

use super::*;
use crate::{export::encode, kernel::Errno};

fn as_json(spans: &[KernelSpan]) -> Value {
    serde_json::to_value(encode(spans)).unwrap()["resourceSpans"].take()
}

fn span_json(span: KernelSpan) -> Value {
    as_json(&[span])[0]["scopeSpans"][0]["spans"][0].take()
}

/// `key=value` for each attribute; text is quoted.
fn attributes(owner: &Value) -> String {
    let show = |attribute: &Value| {
        let (key, value) = (attribute["key"].as_str().unwrap(), &attribute["value"]);
        match value["intValue"].as_str() {
            Some(number) => format!("{key}={number}"),
            None => format!("{key}='{}'", value["stringValue"].as_str().unwrap()),
        }
    };
    let all: Vec<_> = owner["attributes"]
        .as_array()
        .unwrap()
        .iter()
        .map(show)
        .collect();
    all.join(" ")
}

fn failed(number: Sysno, errno: nix::errno::Errno) -> Value {
    span_json(KernelSpan {
        call: call(number),
        errno: Some(Errno(errno as u16)),
        ..write_to("/a")
    })
}

#[test]
fn a_single_call_follows_the_contract() {
    let span = span_json(write_to("/a"));
    let fields = [
        "traceId",
        "parentSpanId",
        "name",
        "kind",
        "startTimeUnixNano",
        "endTimeUnixNano",
    ];
    assert_eq!(
        json!(fields.map(|field| &span[field])),
        json!(["ab".repeat(16), "cd".repeat(8), "write", 1, "1000", "3000"])
    );
    assert_eq!(
        attributes(&span),
        "file.path='/a' kernel.bytes=64 kernel.tid=4101 kernel.attribution='context'"
    );
}

#[test]
fn a_fold_carries_its_count_and_times() {
    let span = span_json(KernelSpan {
        count: 3,
        max_ns: 900,
        tid: None,
        ..write_to("/a")
    });
    let expected = "kernel.count=3 kernel.total_ns=2000 kernel.max_ns=900 kernel.attribution";
    assert!(attributes(&span).contains(expected), "{span}");
}

#[test]
fn only_lost_work_is_an_error() {
    let write = failed(Sysno::write, nix::errno::Errno::ENOSPC);
    assert_eq!(write["status"]["code"], 2);
    assert!(attributes(&write).contains("kernel.errno='ENOSPC' error.type='ENOSPC' kernel.tid"));

    let look_up = failed(Sysno::openat, nix::errno::Errno::ENOENT);
    assert_eq!(look_up["status"]["code"], 0);
    assert!(attributes(&look_up).contains("kernel.errno='ENOENT' kernel.tid"));
}

#[test]
fn an_ipv4_peer_of_an_ipv6_socket_is_shown_as_ipv4() {
    let span = span_json(KernelSpan {
        subject: Subject::Peer("[::ffff:192.0.2.1]:5432".parse().unwrap()),
        ..write_to("")
    });
    let expected = "network.peer.address='192.0.2.1' network.peer.port=5432";
    assert!(attributes(&span).starts_with(expected), "{span}");
}

#[test]
fn spans_are_grouped_under_their_resource() {
    let (one, other) = (write_to("/a"), write_to("/b"));
    let groups = as_json(&[one.clone(), other, one]);
    let sizes = groups.as_array().unwrap().iter();
    let sizes = sizes.map(|group| group["scopeSpans"][0]["spans"].as_array().unwrap().len());
    assert_eq!(sizes.collect::<Vec<_>>(), [2, 1]);
    assert_eq!(groups[0]["scopeSpans"][0]["scope"]["name"], "kernspan");
    assert_eq!(
        attributes(&groups[0]["resource"]),
        "service.name='orders' process.pid=4100 process.vpid=7"
    );
}

#[test]
fn span_ids_differ_within_and_between_requests() {
    let spans = spans_in(&[encode(&writes(500)), encode(&writes(500))]);
    let ids: HashSet<_> = spans.into_iter().map(|span| span.span_id).collect();
    assert_eq!(ids.len(), 1_000);
    assert!(ids.iter().all(|id| id.len() == 8 && id != &[0; 8]));
}
