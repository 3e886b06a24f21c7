//! Sudden ends and overload harm neither the application nor the agent.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use kernspan_tests::{Agent, Journal, Process, Runtime, Span, Traced, now, wait_until};
use nix::sys::signal::Signal;

use crate::{GO, PYTHON};

/// Has the application start a scenario that answers and then blocks in `read`.
fn block_in_a_call(traced: &mut Traced, runtime: Runtime, scenario: &str, readers: usize) {
    traced.app.run(runtime.control());
    traced.app.run(scenario);
    let threads = format!("/proc/{}/task", traced.app.pid());
    wait_until("the call to block", || {
        let calls = fs::read_dir(&threads).unwrap().flatten();
        let calls =
            calls.filter_map(|thread| fs::read_to_string(thread.path().join("syscall")).ok());
        calls
            .filter(|call| call.starts_with(&format!("{} ", nix::libc::SYS_read)))
            .count()
            >= readers
    });
}

/// The agent ends well, with the call from before the target's end and not the unfinished one.
fn assert_agent_survives(traced: &mut Traced) {
    let report = traced.agent.wait();
    report.exit.assert_success();
    assert_eq!(
        report.spans.iter().filter_map(|span| span.mark()).count(),
        1
    );
    let finished_read = report
        .spans
        .iter()
        .find(|s| s.name == "read" && s.bytes() == Some(1));
    assert!(finished_read.is_none(), "{finished_read:?}");
}

#[test]
fn a_target_killed_mid_call_keeps_its_earlier_spans() {
    for (runtime, scenario) in [(GO, "block"), (PYTHON, "calls.block")] {
        let mut traced = Traced::attach(runtime.app(), &[]);
        block_in_a_call(&mut traced, runtime, scenario, 1);
        traced.app.signal(Signal::SIGKILL);
        traced.app.wait();
        assert_agent_survives(&mut traced);
    }
}

#[test]
fn a_target_that_exits_while_a_thread_is_mid_call_keeps_its_earlier_spans() {
    let mut traced = Traced::attach(PYTHON.app(), &[]);
    // The main thread reads too, waiting for the word to exit.
    block_in_a_call(&mut traced, PYTHON, "calls.exit_mid_call", 2);
    traced.app.finish().assert_success();
    assert_agent_survives(&mut traced);
}

#[test]
fn a_target_that_execs_in_a_span_is_traced_as_its_new_program() {
    for (old, exec, new) in [(GO, "exec", PYTHON), (PYTHON, "calls.replace_process", GO)] {
        let mut traced = Traced::attach(old.app().with_successor(new.app()), &[]);
        traced.app.run(old.control());
        traced.app.send(exec);
        traced.app.expect_ready();
        let replaced = now();
        traced.agent.wait_until_tracing(&mut traced.app, new);
        traced.app.run(new.control());
        traced.app.finish().assert_success();

        let report = traced.agent.wait();
        report.exit.assert_success();
        let (before, after): (Vec<_>, _) = report.spans.into_iter().partition(|s| s.end < replaced);
        assert_eq!(before.iter().filter_map(|span| span.mark()).count(), 1);
        Journal::of(&traced.app).assert_matches(&after);
        let service = |span: &Span| span.resource.text("service.name").map(str::to_owned);
        assert_ne!(service(&before[0]), service(&after[0]));
    }
}

/// The bytes of the executable's code, as they are in the process.
fn code(process: &Process) -> Vec<u8> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap();
    let (range, _) = maps
        .lines()
        .find_map(|line| line.split_once(" r-xp "))
        .unwrap();
    let (start, end) = range.split_once('-').unwrap();
    let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
    let mut code = vec![0; (end - start) as usize];
    let memory = File::open(format!("/proc/{}/mem", process.pid())).unwrap();
    memory.read_exact_at(&mut code, start).unwrap();
    code
}

#[test]
fn killing_the_agent_leaves_the_application_running_with_its_own_code() {
    let mut app = Process::start(GO.app());
    let original = code(&app);
    let mut agent = Agent::attach(&app, &[]);
    agent.wait_until_tracing(&mut app, GO);
    assert!(
        code(&app) != original,
        "no probe is set, so this test would prove nothing"
    );

    // The agent dies while the probes are being hit.
    app.send("oracle 64 50");
    agent.process.signal(Signal::SIGKILL);
    agent.process.wait();
    wait_until("the code to be restored", || code(&app) == original);
    app.send(GO.control());
    assert_eq!(
        app.finish().assert_success().stdout.lines().last(),
        Some("done ")
    );
    assert!(Journal::of(&app).required() > 32_000);
}

#[test]
fn a_full_ring_is_reported_and_every_call_is_found_or_counted() {
    const WRITES: u64 = 50_000;
    let mut traced = Traced::attach(PYTHON.app(), &["--detail", "calls", "--ring-mib", "1"]);
    traced.agent.process.signal(Signal::SIGSTOP);
    traced.app.run(&format!("calls.writes {WRITES}"));
    traced.agent.process.signal(Signal::SIGCONT);
    traced.agent.wait_for_message("ring_full");
    traced.app.run(PYTHON.control());
    let outcome = traced.finish();

    let (found, lost) = (
        outcome.calls("writes", "write").len() as u64,
        outcome.account.lost,
    );
    assert!(found > 0 && lost > 0, "{:?}", outcome.account);
    assert!(
        outcome
            .account
            .line
            .contains(&format!("(ring_full {lost})")),
        "{:?}",
        outcome.account
    );
    // The interpreter may make a few calls of its own in the span, for memory.
    assert!(
        (WRITES..WRITES + 10).contains(&(found + lost)),
        "{found} found, {lost} lost"
    );
}
