//! A descriptor resolves to its file or peer, however the process came by it.

use std::collections::BTreeMap;

use kernspan_tests::{Agent, Cgroup, EVERY_CALL, Process, Span};
use nix::sys::signal::Signal;

use crate::PYTHON;

/// The scenarios of `descriptors.py`. Each writes this often to each kind of descriptor.
const WAYS: [&str; 7] = ["held", "dup", "dupfd", "dup2", "reused", "passed", "forked"];
const REPEATS: u64 = 3;

fn subject(span: &Span) -> String {
    let address = span.text("network.peer.address");
    match (span.path().or(address), span.number("network.peer.port")) {
        (Some(address), Some(port)) => format!("{address}:{port}"),
        (text, _) => text.unwrap_or("none").to_owned(),
    }
}

/// Files, both ends of IPv4 and IPv6 connections, a v4-mapped one, and Unix sockets, all opened before the agent
/// came. Returns the spans of the writes.
fn assert_resolved(options: &[&str]) -> Vec<Span> {
    let cgroup = Cgroup::create();
    let mut app = Process::start(PYTHON.app().with_successor(PYTHON.app()));
    cgroup.add(&app);
    let subjects = app.run("descriptors.open_all");
    let mut agent = Agent::start(Agent::program(options).args(["--cgroup", cgroup.path()]));
    for (way, scenario) in (1..).zip(WAYS) {
        app.run(&format!("descriptors.{scenario} {way}"));
    }
    app.send("calls.replace_process");
    app.expect_ready();
    agent.wait_until_tracing(&mut app, PYTHON);
    let after_exec = WAYS.len() as i64 + 1;
    app.run(&format!("descriptors.held {after_exec}"));
    app.finish().assert_success();

    let mut writes = agent.stop(Signal::SIGTERM).spans;
    writes.retain(|span| span.name == "write");
    let mut found = BTreeMap::new();
    for write in &writes {
        let size = write.bytes().unwrap() / write.count().cast_signed();
        *found.entry((size, subject(write))).or_default() += write.count();
    }
    let expected = (1..=after_exec).flat_map(|way| {
        let kinds = (1..).zip(subjects.split(' '));
        kinds.map(move |(kind, subject)| ((100 * way + kind, subject.to_owned()), REPEATS))
    });
    assert_eq!(found, expected.collect());
    writes
}

#[test]
fn early_duplicated_passed_inherited_and_reused_descriptors_resolve() {
    assert!(
        assert_resolved(EVERY_CALL)
            .iter()
            .all(|write| write.count() == 1)
    );
}

#[test]
fn folding_keeps_the_files_and_peers_of_one_descriptor_number_apart() {
    assert!(
        assert_resolved(&[])
            .iter()
            .any(|write| write.count() == REPEATS)
    );
}
