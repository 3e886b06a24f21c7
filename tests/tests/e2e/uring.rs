//! io_uring operations go to the span that submitted them.

use kernspan_tests::{EVERY_CALL, Outcome, Process, Program, Span, Traced};

use crate::{GO, PYTHON};

const REQUESTS: i64 = 16;

fn trace(scenario: &str) -> Outcome {
    Traced::through(PYTHON, EVERY_CALL, &[scenario])
}

fn operations<'a>(outcome: &'a Outcome, parent: &str) -> Vec<&'a Span> {
    let mut children = outcome.children(parent);
    children.retain(|span| span.name.starts_with("io_uring "));
    children
}

#[track_caller]
fn assert_counted(outcome: &Outcome, reason: &str) {
    let account = &outcome.account.line;
    let mut reasons = account.split(['(', ',', ')']);
    assert!(reasons.any(|own| own.trim() == reason), "{account}");
}

#[test]
fn doctor_says_that_operations_are_traced() {
    Process::complete(Program::kernspan().args(["doctor"]))
        .assert_says(&["io_uring", "are traced"]);
}

fn assert_own_reads(outcome: &Outcome) {
    for number in 0..REQUESTS {
        let read = outcome.call(&format!("request {number}"), "io_uring read");
        let fifo = outcome.path(&format!("fifo-{}-{number}", number % 2));
        assert_eq!(
            (read.bytes(), read.path()),
            (Some(number + 1), Some(&*fifo))
        );
    }
    assert_eq!(operations(outcome, "bystander").len(), 0);
}

#[test]
fn python_operations_in_flight_on_one_ring_keep_their_spans() {
    let scenario = format!("uring.in_flight {REQUESTS}");
    for options in [EVERY_CALL, &[]] {
        assert_own_reads(&Traced::through(PYTHON, options, &[&scenario]));
    }
}

#[test]
fn go_operations_in_flight_on_one_ring_keep_their_spans_while_those_are_open() {
    let outcome = Traced::through(GO, EVERY_CALL, &[&format!("uring {REQUESTS}")]);
    for number in (0..REQUESTS).step_by(2) {
        let read = outcome.call(&format!("request {number}"), "io_uring read");
        assert_eq!(read.bytes(), Some(number + 1), "{read:?}");
    }
    assert_eq!(operations(&outcome, "hasty").len(), 0);
}

fn assert_files(outcome: &Outcome, descriptor: &str) {
    for (case, name, has_path, bytes) in [
        ("plain", "openat", true, None),
        ("plain", "write", true, Some(5)),
        ("plain", "fsync", true, None),
        ("plain", "close", true, None),
        ("registered", "write", true, Some(3)),
        ("direct", "openat", false, None),
        ("direct", "write", true, Some(2)),
        ("direct", "close", false, None),
    ] {
        let span = outcome.call(case, &format!("io_uring {name}"));
        let path = has_path.then(|| outcome.path(case));
        let found = (span.path(), span.bytes(), span.text("kernel.errno"));
        assert_eq!(found, (path.as_deref(), bytes, None), "{span:?}");
    }
    let open = outcome.call("plain", "io_uring openat");
    assert_eq!(open.number("kernel.result"), descriptor.parse().ok());
    let full = outcome.call("full", "io_uring write");
    assert_eq!(
        (full.text("error.type"), full.path()),
        (Some("ENOSPC"), Some("/dev/full"))
    );
}

#[test]
fn an_operation_has_its_file_registered_or_not_and_its_bytes_or_error() {
    let outcome = trace("uring.files");
    assert_files(&outcome, &outcome.answers[0]);
}

fn assert_peers(outcome: &Outcome, ports: &str) {
    let ports: Vec<_> = ports.split(' ').map(|port| port.parse().ok()).collect();
    let [server, client, deaf] = ports[..] else {
        panic!("{ports:?}")
    };
    for (case, name, port, bytes, error) in [
        ("client", "connect", server, None, None),
        ("client", "send", server, Some(5), None),
        ("client", "send_zc", server, Some(1), None),
        ("server", "accept", client, None, None),
        ("server", "recv", client, Some(5), None),
        ("refused", "connect", deaf, None, Some("ECONNREFUSED")),
    ] {
        let span = outcome.call(case, &format!("io_uring {name}"));
        let found = (
            span.number("network.peer.port"),
            span.bytes(),
            span.text("error.type"),
        );
        assert_eq!(found, (port, bytes, error), "{span:?}");
        assert_eq!(span.text("network.peer.address"), Some("127.0.0.1"));
    }
}

#[test]
fn an_operation_on_a_socket_has_its_peer() {
    let outcome = trace("uring.sockets");
    assert_peers(&outcome, &outcome.answers[0]);
}

#[test]
fn an_operation_that_outlives_its_python_span_is_dropped_and_counted() {
    let outcome = trace("uring.outliving");
    for parent in ["hasty", "next"] {
        assert_eq!(operations(&outcome, parent).len(), 0);
    }
    assert_counted(&outcome, "outlived_parent 1");
}

fn assert_silence(outcome: &Outcome) {
    assert!(!outcome.calls("silent", "io_uring_enter").is_empty());
    assert_eq!(operations(outcome, "silent").len(), 0);
}

#[test]
fn multishot_polled_and_unannounced_operations_are_silent() {
    assert_silence(&trace("uring.with_no_end_or_no_submitter"));
}

fn assert_overflow(outcome: &Outcome) {
    let writes = operations(outcome, "overflow");
    let bytes: Vec<_> = writes.iter().map(|span| span.bytes()).collect();
    assert_eq!(bytes, [Some(1); 2]);
    assert_counted(outcome, "operation_unseen 4");
}

#[test]
fn an_overflowed_completion_is_counted_and_lends_its_span_to_no_later_operation() {
    assert_overflow(&trace("uring.overflow"));
}

/// io_uring's insides change from release to release. One run has all, as the emulated guest starts the agent slowly.
mod guest {
    use super::*;

    #[test]
    fn operations_are_followed() {
        let scenarios = [
            "uring.files",
            "uring.sockets",
            &format!("uring.in_flight {REQUESTS}"),
            "uring.with_no_end_or_no_submitter",
            "uring.overflow",
        ];
        let outcome = Traced::through(PYTHON, EVERY_CALL, &scenarios);
        assert_files(&outcome, &outcome.answers[0]);
        assert_peers(&outcome, &outcome.answers[1]);
        assert_own_reads(&outcome);
        assert_silence(&outcome);
        assert_overflow(&outcome);
    }
}
