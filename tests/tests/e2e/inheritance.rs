//! Goroutines and processes that are started in a span, and have none of their own.

use kernspan_tests::{EVERY_CALL, Outcome, Runtime, Span, Traced};

use crate::{GO, PYTHON};

fn inherited(outcome: &Outcome) -> impl Iterator<Item = &Span> {
    let spans = outcome.spans.iter();
    spans.filter(|span| span.text("kernel.attribution") == Some("inherited"))
}

/// The journal's required marks are those of the goroutines or processes.
pub fn assert_inherits(runtime: Runtime, options: &[&str], scenario: &str) -> Outcome {
    let outcome = Traced::through(runtime, options, &[scenario]);
    assert!(inherited(&outcome).any(|span| span.mark().is_some()));
    outcome
}

#[test]
fn goroutines_of_go_statements_wait_groups_and_errgroups_inherit_their_requests_span() {
    assert_inherits(GO, EVERY_CALL, "fan-out 32 40");
}

#[test]
fn goroutines_inherit_in_every_kind_of_build() {
    for variant in ["stripped", "pie", "cgo", "old-sdk", "next-go"] {
        assert_inherits(Runtime::Go(variant), &[], "fan-out 2 4");
    }
}

#[test]
fn a_goroutine_inherits_the_span_that_it_was_started_in_not_a_later_child() {
    assert_inherits(GO, EVERY_CALL, "older-than-child");
}

#[test]
fn a_span_that_lasts_can_have_more_heirs_than_the_tables_hold() {
    assert_eq!(
        assert_inherits(GO, &["--ring-mib", "64"], "many-heirs 70000")
            .account
            .lost,
        0
    );
}

#[test]
fn a_timeout_handlers_goroutine_inherits() {
    assert_inherits(GO, EVERY_CALL, "timeout-handler");
}

#[test]
fn a_subprocess_that_takes_input_is_traced_only_if_it_exits_within_the_span() {
    assert_inherits(GO, &[], "helper-process");
    assert_inherits(PYTHON, &[], "subprocesses.helper");
}

#[test]
fn a_goroutine_does_not_inherit_its_parents_next_request() {
    let outcome = Traced::through(GO, EVERY_CALL, &["stragglers"]);
    assert!(inherited(&outcome).all(|span| span.mark().is_none()));
}

#[test]
fn a_goroutine_that_continues_another_trace_gives_the_batch_no_calls() {
    Traced::through(GO, EVERY_CALL, &["goroutine-per-message"]);
}

#[test]
fn a_worker_that_is_still_there_after_the_span_inherits_nothing() {
    let outcome = Traced::through(GO, EVERY_CALL, &["idle-worker"]);
    assert!(
        outcome
            .agent
            .process
            .stderr()
            .contains("goroutine_outlived_span")
    );
}

#[test]
fn subprocesses_of_go_and_theirs_are_traced_under_the_span_that_started_them() {
    assert_inherits(GO, EVERY_CALL, "subprocesses 16");
}

#[test]
fn subprocesses_of_python_threads_are_traced_under_the_span_that_started_them() {
    assert_inherits(PYTHON, &[], "subprocesses.in_threads 8");
}

#[test]
fn subprocesses_of_asyncio_are_traced_under_the_span_that_started_them() {
    // Before 3.12 a thread with no context waits for the process.
    for release in ["3.9", "3.13"] {
        assert_inherits(
            Runtime::Python(release),
            EVERY_CALL,
            "subprocesses.in_tasks 16",
        );
    }
}

#[test]
fn a_subprocess_is_traced_only_while_its_span_is_open_and_under_its_own_pid() {
    for (runtime, scenario) in [
        (GO, "lingering-subprocess"),
        (PYTHON, "subprocesses.lingering"),
    ] {
        let outcome = assert_inherits(runtime, &[], scenario);
        let own = &outcome.calls("request", "read")[0].resource;
        let shell = outcome.calls("request", "execve");
        let shell = shell
            .iter()
            .find(|exec| exec.text("kernel.errno").is_none())
            .unwrap();
        assert!(shell.path().unwrap().ends_with("/sh"), "{shell:?}");
        assert_eq!(
            shell.resource.text("service.name"),
            own.text("service.name")
        );
        assert_eq!(
            shell.resource.number("process.pid"),
            shell.number("kernel.tid")
        );
        assert_ne!(
            shell.resource.number("process.pid"),
            Some(outcome.app().pid().into())
        );
        assert!(!outcome.agent.process.stderr().contains("not traced"));
    }
}
