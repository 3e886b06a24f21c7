//! Reads and writes that are made outside the span that they are for. The journal refuses any whose size is another
//! trace's; these tests add that they are found.

use kernspan_tests::{Agent, EVERY_CALL, Outcome, Process, Runtime, Traced};

use crate::{GO, PYTHON};

pub const READS: [&str; 2] = ["read", "recvfrom"];
pub const WRITES: [&str; 4] = ["write", "writev", "sendto", "sendmsg"];

/// For each span named `parent`: its trace's payload, and the bytes of the `calls` that it has as a socket's owner.
fn owned_bytes(outcome: &Outcome, parent: &str, calls: &[&str]) -> Vec<(i64, i64)> {
    let all = &outcome.journal.spans;
    let parents = all.iter().filter(|span| span.name == parent);
    let sums = parents.map(|parent| {
        let owned = outcome.spans.iter().filter(|span| {
            span.parent_span_id == parent.id
                && calls.contains(&span.name.as_str())
                && span.text("kernel.attribution") == Some("socket")
        });
        let mut trace = all.iter().filter(|span| span.trace == parent.trace);
        let payload = trace.find_map(|span| span.payload).unwrap_or(0);
        (payload, owned.filter_map(|span| span.bytes()).sum())
    });
    sums.collect()
}

#[track_caller]
pub fn assert_each_owns_its_payload(outcome: &Outcome, parent: &str, calls: &[&str]) {
    let owned = owned_bytes(outcome, parent, calls);
    let is_whole = |(payload, bytes): &(i64, i64)| (*payload..payload + 500).contains(bytes);
    assert!(
        !owned.is_empty() && owned.iter().all(is_whole),
        "{calls:?} under {parent}: {owned:?}"
    );
}

#[track_caller]
pub fn assert_go_owns_both_ends(runtime: Runtime, scenario: &str) {
    let outcome = Traced::through(runtime, EVERY_CALL, &[scenario]);
    assert_each_owns_its_payload(&outcome, "post", &WRITES);
    assert_each_owns_its_payload(&outcome, "post", &READS);
    assert_each_owns_its_payload(&outcome, "echo", &WRITES);
}

#[test]
fn go_requests_replies_and_late_responses_go_to_their_spans_in_every_kind_of_build() {
    for variant in ["plain", "stripped", "pie", "cgo", "old-sdk", "next-go"] {
        assert_go_owns_both_ends(Runtime::Go(variant), "keep-alive");
    }
}

#[test]
fn go_connections_have_owners_through_tls() {
    assert_go_owns_both_ends(GO, "keep-alive-tls");
}

#[test]
fn pipelined_go_requests_each_keep_their_own_response() {
    let outcome = Traced::through(GO, EVERY_CALL, &["pipelined"]);
    assert_each_owns_its_payload(&outcome, "echo", &WRITES);
}

#[test]
fn a_hijacked_connection_has_no_owner() {
    let outcome = Traced::through(GO, EVERY_CALL, &["hijacked"]);
    assert!(outcome.spans.iter().all(|span| span.name != "write"));
}

#[test]
fn a_subscribers_span_takes_no_writes_of_a_publisher() {
    Traced::through(GO, EVERY_CALL, &["subscriber"]);
}

#[test]
fn two_go_client_spans_that_are_open_at_once_each_get_their_connection() {
    let outcome = Traced::through(GO, EVERY_CALL, &["two-open-replies"]);
    assert_each_owns_its_payload(&outcome, "post", &READS);
}

#[test]
fn an_event_loops_reads_go_to_the_connections_last_writer() {
    for scenario in [
        "streams",
        "streams_on_uvloop",
        "aiohttp_session",
        "aiohttp_session_on_uvloop",
    ] {
        let outcome = Traced::through(PYTHON, EVERY_CALL, &[&format!("connections.{scenario}")]);
        assert_each_owns_its_payload(&outcome, "request", &READS);
    }
}

#[test]
fn the_writes_that_an_older_uvloop_queues_go_to_their_writers() {
    for release in ["3.9", "3.10"] {
        let mut app = Process::start(Runtime::Python(release).app());
        let agent = Agent::program(&["--detail", "calls", "--pid", &app.pid().to_string()]);
        let mut agent = Agent::start(agent.env("KERNSPAN_LOG", "debug"));
        app.run("owners.start_uvloop");
        agent.wait_for_message("the writes that uvloop queues");
        app.run("connections.aiohttp_session_on_uvloop");
        let outcome = Traced { agent, app }.finish();
        assert_each_owns_its_payload(&outcome, "request", &WRITES);
        assert_each_owns_its_payload(&outcome, "request", &READS);
    }
}

#[test]
fn a_response_after_a_python_server_span_goes_to_that_span_in_every_release() {
    for release in ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "musl"] {
        let outcome = Traced::through(Runtime::Python(release), EVERY_CALL, &["responses.late"]);
        assert_each_owns_its_payload(&outcome, "request", &WRITES);
    }
}

#[test]
fn the_rest_of_a_large_response_goes_to_its_span_and_a_later_broadcast_does_not() {
    for event_loop in ["asyncio", "uvloop"] {
        let outcome = Traced::through(
            PYTHON,
            &[],
            &[&format!("owners.large_response {event_loop}")],
        );
        let writes = WRITES
            .iter()
            .flat_map(|call| outcome.calls("request", call));
        let written: i64 = writes.filter_map(|span| span.bytes()).sum();
        assert_eq!(written.to_string(), outcome.answers[0]);
    }
}

#[test]
fn what_a_peer_pushes_after_the_writers_span_has_no_owner() {
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["owners.pushed_after_the_end"]);
    assert_eq!(
        owned_bytes(&outcome, "request", &READS),
        [(500, 500), (1500, 0)]
    );
}

#[test]
fn an_http_body_goes_to_a_client_span_that_ended_with_the_head() {
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["owners.body_after_the_end"]);
    assert_each_owns_its_payload(&outcome, "request", &READS);
}

#[test]
fn a_connection_with_several_unanswered_requests_has_no_owner() {
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["owners.pipelined"]);
    assert_eq!(owned_bytes(&outcome, "request", &READS), [(500, 0)]);
    assert!(outcome.agent.process.stderr().contains("shared_connection"));
}
