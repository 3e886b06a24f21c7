//! Names, paths, peers, byte counts and errors.

use std::{net::TcpListener, time::Duration};

use kernspan_tests::{Agent, EVERY_CALL, Outcome, Process, Span, Traced};

use crate::{GO, PYTHON};

fn trace(scenario: &str) -> Outcome {
    Traced::through(PYTHON, EVERY_CALL, &[scenario])
}

fn peer(span: &Span) -> (Option<&str>, Option<i64>) {
    (
        span.text("network.peer.address"),
        span.number("network.peer.port"),
    )
}

#[test]
fn a_path_is_given_in_full_for_the_argument_and_for_its_descriptor() {
    let outcome = trace("calls.paths absolute relative dirfd");
    for (case, path) in [
        ("absolute", "absolute.txt"),
        ("relative", "sub/relative.txt"),
        ("dirfd", "sub/dir/below.txt"),
    ] {
        for call in ["openat", "write", "close"] {
            assert_eq!(
                outcome.call(case, call).path(),
                Some(&*outcome.path(path)),
                "{call}"
            );
        }
    }
}

#[test]
fn exec_has_its_path_whether_it_fails_or_replaces_the_process() {
    let command = PYTHON.app().args(["calls.exec_twice"]);
    let mut agent = Agent::spawn(Agent::program_for_command(EVERY_CALL, command));
    let spans = agent.wait().spans;
    let execs = spans.iter().filter(|span| span.name == "execve");
    let found: Vec<_> = execs
        .map(|span| (span.path(), span.text("kernel.errno")))
        .collect();
    let missing = agent.process.path("missing");
    assert_eq!(
        found,
        [
            (missing.to_str(), Some("ENOENT")),
            (Some("/bin/true"), None)
        ]
    );
}

#[test]
fn a_path_of_2000_bytes_is_whole() {
    let outcome = trace("calls.paths long");
    let path = outcome.path(&(format!("{}/", "d".repeat(199)).repeat(10) + "long.txt"));
    for call in ["openat", "write"] {
        assert_eq!(outcome.call("long", call).path(), Some(&*path), "{call}");
    }
}

#[test]
fn a_path_that_is_not_utf_8_keeps_its_readable_part() {
    let outcome = trace("calls.paths non-utf-8");
    for call in ["openat", "write"] {
        let path = outcome.call("non-utf-8", call).path().unwrap();
        let odd = path
            .strip_prefix(&outcome.path("caf"))
            .and_then(|end| end.strip_suffix(".txt"));
        assert!(matches!(odd, Some("\u{fffd}" | "\\xe9")), "{path}");
    }
}

#[test]
fn a_descriptor_opened_before_the_agent_came_has_its_path() {
    let mut app = Process::start(PYTHON.app());
    app.run("calls.hold early.log");
    let mut traced = Traced {
        agent: Agent::attach(&app, &[]),
        app,
    };
    traced.app.run("calls.write_held");
    traced.app.run(PYTHON.control());
    let outcome = traced.finish();
    assert_eq!(
        outcome.call("held", "write").path(),
        Some(&*outcome.path("early.log"))
    );
}

#[test]
fn a_reused_descriptor_has_the_path_of_its_present_file() {
    // With folding on, so that the three writes must also stay apart.
    let outcome = Traced::through(PYTHON, &[], &["calls.reuse_descriptor"]);
    let writes = outcome.calls("reuse", "write");
    let writes = writes
        .iter()
        .map(|write| (write.path().unwrap().to_owned(), write.bytes()));
    let expected = [("first", 1), ("second", 2), ("third", 3)];
    let expected = expected.map(|(name, bytes)| (outcome.path(name), Some(bytes)));
    assert_eq!(writes.collect::<Vec<_>>(), expected);
}

fn assert_peer(outcome: &Outcome, address: &str) {
    let port = outcome.answers[0].parse().ok();
    for (call, bytes) in [
        ("connect", None),
        ("sendto", Some(5)),
        ("recvfrom", Some(3)),
    ] {
        let span = outcome.call("client", call);
        assert_eq!(
            (peer(span), span.bytes()),
            ((Some(address), port), bytes),
            "{call}"
        );
    }
}

#[test]
fn an_ipv4_socket_has_its_peer() {
    assert_peer(&trace("calls.peer ipv4"), "127.0.0.1");
}

#[test]
fn an_ipv6_socket_has_its_peer() {
    assert_peer(&trace("calls.peer ipv6"), "::1");
}

#[test]
fn a_unix_socket_has_its_peer() {
    let outcome = trace("calls.peer unix");
    assert_peer(&outcome, &outcome.path("server.sock"));
}

#[test]
fn a_connect_that_is_in_progress_has_its_peer_and_is_no_error() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let outcome = Traced::through(GO, EVERY_CALL, &[&format!("connect {address}")]);
    let expected = (Some("127.0.0.1"), Some(address.port().into()));

    let connect = outcome.call("connect", "connect");
    assert_eq!(peer(connect), expected);
    assert_eq!(connect.text("kernel.errno"), Some("EINPROGRESS"));
    assert!(!connect.is_error() && connect.text("error.type").is_none());
    let writes = outcome.calls("connect", "write");
    assert!(
        writes
            .iter()
            .any(|w| (peer(w), w.bytes()) == (expected, Some(11))),
        "{writes:#?}"
    );
}

#[test]
fn a_call_has_its_result_or_the_bytes_that_it_really_moved() {
    let outcome = trace("calls.short_read");
    let (open, read) = (outcome.call("read", "openat"), outcome.call("read", "read"));
    assert_eq!(
        (open.number("kernel.result"), open.bytes()),
        (outcome.answers[0].parse().ok(), None)
    );
    assert_eq!(
        (read.number("kernel.result"), read.bytes()),
        (None, Some(123))
    );
    assert_eq!(read.text("kernel.errno"), None);
    assert_eq!(read.number("kernel.tid"), Some(outcome.app().pid().into()));
}

#[test]
fn every_failure_has_its_errno_and_only_lost_work_is_an_error() {
    let outcome = trace("calls.failures");
    for (case, call, errno, lost_work) in [
        ("missing", "openat", "ENOENT", false),
        ("empty", "read", "EAGAIN", false),
        ("full", "write", "ENOSPC", true),
        ("refused", "connect", "ECONNREFUSED", true),
    ] {
        let span = outcome.call(case, call);
        assert_eq!(span.text("kernel.errno"), Some(errno));
        assert_eq!(span.text("error.type"), lost_work.then_some(errno));
        assert_eq!(span.is_error(), lost_work, "{span:?}");
        assert_eq!((span.number("kernel.result"), span.bytes()), (None, None));
    }
    assert_eq!(
        outcome.call("missing", "openat").path(),
        Some(&*outcome.path("missing"))
    );
    assert_eq!(outcome.call("full", "write").path(), Some("/dev/full"));
    let refused = peer(outcome.call("refused", "connect"));
    assert_eq!(
        refused,
        (Some("127.0.0.1"), outcome.answers[0].parse().ok())
    );
}

#[test]
fn locks_sleeps_and_waits_for_children_are_decoded() {
    let outcome = trace("calls.waits");
    let (lock, sleep) = (
        outcome.call("lock", "flock"),
        outcome.call("sleep", "clock_nanosleep"),
    );
    assert_eq!(lock.path(), Some(&*outcome.path("lock")));
    for span in [lock, sleep] {
        assert!(span.duration() >= Duration::from_millis(29), "{span:?}");
        assert_eq!(span.number("kernel.result"), None);
    }
    let child = outcome.call("wait", "wait4").number("kernel.result");
    assert_eq!(child, outcome.answers[0].parse().ok());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_call_bears_its_i386_name() {
    let outcome = trace("calls.i386_getpid");
    assert_eq!(outcome.calls("i386", "writev").len(), 0);
    assert_eq!(outcome.call("i386", "getpid").bytes(), None);
}

#[test]
fn payloads_arguments_and_variables_stay_out_of_the_output() {
    const SECRET: &str = "hunter2-secret";
    let app = PYTHON.app().env("API_TOKEN", SECRET);
    let mut traced = Traced::attach(app, EVERY_CALL);
    traced.app.run(&format!("calls.secrets {SECRET}"));
    traced.app.run(PYTHON.control());
    let outcome = traced.finish();

    for call in ["write", "pread64", "sendto", "recvfrom"] {
        let calls = outcome.calls("secrets", call);
        assert_eq!(calls[0].bytes(), Some(SECRET.len() as i64));
    }
    assert!(!outcome.agent.output().contains(SECRET));
    assert!(!outcome.agent.process.stderr().contains(SECRET));
}
