//! Many workers in nested spans, half of them unsampled: no wrong parent, and 99.9% found.
//!
//! The scenarios take a number of workers and of traces for each. A trace has 20 marks.

use kernspan_tests::{EVERY_CALL, Outcome, Runtime, Traced};

use crate::{GO, PYTHON};

fn assert_full_size(outcome: &Outcome, attribution: &str) {
    assert!(outcome.journal.required() >= 100_000);
    for span in outcome.spans.iter().filter(|span| span.mark().is_some()) {
        assert_eq!(span.text("kernel.attribution"), Some(attribution));
    }
}

#[test]
fn go_finds_100_000_calls_of_64_goroutines() {
    assert_full_size(
        &Traced::through(GO, EVERY_CALL, &["oracle 64 158"]),
        "goroutine",
    );
}

#[test]
fn python_finds_100_000_calls_of_64_threads() {
    assert_full_size(
        &Traced::through(PYTHON, EVERY_CALL, &["oracle.threads 64 158"]),
        "context",
    );
}

#[test]
fn python_finds_100_000_calls_of_64_asyncio_tasks() {
    assert_full_size(
        &Traced::through(PYTHON, EVERY_CALL, &["oracle.tasks 64 158"]),
        "context",
    );
}

#[test]
fn folding_keeps_go_calls_under_their_parents() {
    assert!(Traced::through(GO, &[], &["oracle 64 20"]).account.folded > 0);
}

#[test]
fn folding_keeps_python_calls_under_their_parents() {
    let scenarios = ["oracle.threads 64 10", "oracle.tasks 64 10"];
    assert!(Traced::through(PYTHON, &[], &scenarios).account.folded > 0);
}

/// Returns the build's Go release, SDK release, and whether it makes calls from C.
fn go_variant(variant: &'static str) -> [String; 3] {
    let outcome = Traced::through(Runtime::Go(variant), EVERY_CALL, &["build", "oracle 64 10"]);
    let words: Vec<_> = outcome.answers[0].split(' ').map(str::to_owned).collect();
    words.try_into().unwrap()
}

#[test]
fn a_stripped_go_binary_is_read() {
    go_variant("stripped");
}

#[test]
fn a_position_independent_go_binary_is_read() {
    go_variant("pie");
}

#[test]
fn a_cgo_binary_is_read_with_its_calls_from_c() {
    let [_, _, calls_from_c] = go_variant("cgo");
    assert_eq!(calls_from_c, "true");
}

#[test]
fn an_older_go_sdk_is_read() {
    let [_, sdk, _] = go_variant("old-sdk");
    assert_eq!(sdk, "1.38.0");
}

#[test]
fn the_next_go_release_is_read() {
    let [release, ..] = go_variant("next-go");
    assert!(release.starts_with("go1.27"), "{release}");
}

/// Each step adds a hardship to those before it.
fn python_release(release: &'static str) {
    let app = Runtime::Python(release).app().env("APP_LATE_IMPORT", "1");
    let mut traced = Traced::attach(app, EVERY_CALL);
    for hardship in [
        "oracle.control",
        "oracle.add_namesakes",
        "oracle.add_variables 1000",
        "oracle.touch_span_dicts",
    ] {
        traced.app.run(hardship);
        traced.app.run("oracle.threads 8 4");
        traced.app.run("oracle.tasks 8 4");
    }
    traced.finish();
}

/// With the SDK imported after the agent came, namesakes of its context variable, 1,000 other
/// variables, and spans whose `__dict__` was touched.
mod threads_and_tasks_are_read_on {
    use super::python_release;

    #[test]
    fn cpython_3_9() {
        python_release("3.9");
    }

    #[test]
    fn cpython_3_10() {
        python_release("3.10");
    }

    #[test]
    fn cpython_3_11() {
        python_release("3.11");
    }

    #[test]
    fn cpython_3_12() {
        python_release("3.12");
    }

    #[test]
    fn cpython_3_13() {
        python_release("3.13");
    }

    #[test]
    fn cpython_3_14() {
        python_release("3.14");
    }
}
