//! The tests that `cargo xtask vm` also runs on the oldest supported kernel. They are small,
//! because that guest is emulated.

use kernspan_tests::{Agent, Cgroup, EVERY_CALL, Journal, Process, Program, Traced};
use nix::sys::signal::Signal;

use crate::{
    GO, PYTHON, container_cgroups, containers,
    inheritance::assert_inherits,
    ownership::{READS, WRITES, assert_each_owns_its_payload, assert_go_owns_both_ends},
};

#[test]
fn doctor_loads_every_program() {
    Process::complete(Program::kernspan().args(["doctor"]))
        .assert_success()
        .assert_says(&["kernel"])
        .assert_says(&["BTF"])
        .assert_says(&["privileges"])
        .assert_says(&["lockdown"]);
}

#[test]
fn go_calls_get_their_parents() {
    let outcome = Traced::through(GO, EVERY_CALL, &["oracle 64 8"]);
    assert!(outcome.journal.required() > 5_000);
}

#[test]
fn python_calls_get_their_parents() {
    let outcome = Traced::through(
        PYTHON,
        EVERY_CALL,
        &["oracle.threads 8 4", "oracle.tasks 8 4"],
    );
    assert!(outcome.journal.required() > 600);
}

#[test]
fn goroutines_and_subprocesses_inherit() {
    assert_inherits(GO, EVERY_CALL, "fan-out 4 4");
    assert_inherits(GO, EVERY_CALL, "lingering-subprocess");
    assert_inherits(PYTHON, EVERY_CALL, "subprocesses.lingering");
}

#[test]
fn sockets_have_owners() {
    assert_go_owns_both_ends(GO, "keep-alive");
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["responses.late"]);
    assert_each_owns_its_payload(&outcome, "request", &WRITES);
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["connections.streams"]);
    assert_each_owns_its_payload(&outcome, "request", &READS);
}

#[test]
fn a_cgroup_is_traced_and_a_process_outside_it_is_not() {
    let cgroup = Cgroup::create();
    let (mut member, mut outsider) = (Process::start(GO.app()), Process::start(GO.app()));
    cgroup.add(&member);
    let mut agent = Agent::start(Agent::program(&["--cgroup", cgroup.path()]));
    outsider.run(GO.control());
    member.run(GO.control());
    member.finish().assert_success();

    let report = agent.stop(Signal::SIGTERM);
    Journal::of(&member).assert_matches(&report.spans);
}

#[test]
fn moves_between_cgroups_are_followed() {
    crate::discovery::assert_follows_moves(GO);
}

/// Before Linux 6.8, a mapping on overlayfs shows the numbers of the file below it.
#[test]
fn programs_on_overlayfs_are_traced() {
    containers::assert_traced_in_a_container(GO);
    containers::assert_static_python_is_found_on_an_overlay();
}

/// The guest has cgroup v2 alone, whatever the host has.
#[test]
fn an_agent_in_a_cgroup_namespace_takes_each_name_of_a_cgroup() {
    container_cgroups::assert_an_agent_in_a_cgroup_namespace_takes_each_name_of_a_cgroup();
}
