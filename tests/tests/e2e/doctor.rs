//! `doctor --pid` names the runtime and SDK of a process, or says why it cannot be traced.

use kernspan_tests::{Exit, Process, Program};

use crate::{
    GO, PYTHON,
    failures::{idle_python, idle_shell},
};

fn examine(process: &Process) -> Exit {
    Process::complete(Program::kernspan().args(["doctor", "--pid", &process.pid().to_string()]))
}

#[test]
fn a_go_process_has_its_release_and_sdk_named() {
    let mut app = Process::start(GO.app());
    let build = app.run("build");
    let [release, sdk, _] = build.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{build}")
    };
    examine(&app)
        .assert_success()
        .assert_says(&["Go", release.trim_start_matches("go")])
        .assert_says(&["SDK", sdk])
        .assert_says(&["service", "go-scenarios"]);
}

#[test]
fn a_python_process_has_its_release_and_sdk_named() {
    let app = Process::start(PYTHON.app());
    examine(&app)
        .assert_success()
        .assert_says(&["CPython", "3.13"])
        .assert_says(&["SDK"]);
}

#[test]
fn a_process_with_no_sdk_is_said_to_have_none() {
    for program in [idle_shell(), idle_python("3.13")] {
        examine(&Process::start(program))
            .assert_failure()
            .assert_says(&["no", "SDK"]);
    }
}

#[test]
fn an_unsupported_runtime_is_named() {
    examine(&Process::start(idle_python("3.8")))
        .assert_failure()
        .assert_says(&["3.8"]);
    examine(&Process::start(idle_python("3.14t")))
        .assert_failure()
        .assert_says(&["free-threaded"]);
}
