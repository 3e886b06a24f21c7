//! What cannot be done is said, with its cause. The harness fails any test on a panic.

use std::{fs, os::unix::fs::PermissionsExt};

use kernspan_tests::{Agent, Cgroup, DeadEndpoint, Exit, Process, Program, Report};

use crate::GO;

/// Above the largest pid that Linux allows.
const NO_SUCH_PID: &str = "4194305";

pub fn idle_shell() -> Program {
    Program::shell("echo ready; read -r _; exit 0")
}

/// An interpreter that imports no SDK.
pub fn idle_python(release: &str) -> Program {
    Program::python(release).args([
        "-c",
        "import sys; print('ready', flush=True); sys.stdin.read()",
    ])
}

/// Runs the agent on a sound target, so that only `options` can be at fault.
fn run_with(options: &[&str]) -> Exit {
    let app = Process::start(GO.app());
    Process::complete(
        Program::kernspan()
            .args(["run", "--pid", &app.pid().to_string()])
            .args(options),
    )
}

#[test]
fn a_missing_pid_is_named() {
    let doctor = Program::kernspan().args(["doctor"]);
    for program in [Agent::program(&[]), doctor] {
        let exit = Process::complete(program.args(["--pid", NO_SUCH_PID]));
        exit.assert_failure()
            .assert_says(&["no", "process", NO_SUCH_PID]);
    }
}

#[test]
fn a_missing_cgroup_is_named() {
    let parent = Cgroup::create();
    let path = format!("{}/missing", parent.path());
    Process::complete(Agent::program(&["--cgroup", &path]))
        .assert_failure()
        .assert_says(&[&path]);
}

#[test]
fn a_missing_command_is_named() {
    let agent = Agent::program_for_command(&[], Program::new("./no-such-program"));
    Process::complete(agent)
        .assert_failure()
        .assert_says(&["no-such-program"]);
}

#[test]
fn a_run_without_a_target_lists_the_ways_to_give_one() {
    Process::complete(Agent::program(&[]))
        .assert_failure()
        .assert_says(&["--pid"]);
}

#[test]
fn a_user_without_privileges_is_told_to_be_root() {
    // The checkout may lie in a home directory that others cannot enter.
    let public = tempfile::tempdir().unwrap();
    fs::set_permissions(&public, fs::Permissions::from_mode(0o755)).unwrap();
    let copy = public.path().join("kernspan");
    let install = Program::new("install").args([Program::kernspan().executable(), &copy]);
    Process::complete(install).assert_success();

    let as_nobody = |program| {
        let ids = ["--reuid=65534", "--regid=65534", "--clear-groups"];
        Program::new("setpriv").args(ids).wrapping(program)
    };
    let target = Process::start(as_nobody(idle_shell()));
    let run = [
        "run",
        "--output",
        "/dev/null",
        "--pid",
        &target.pid().to_string(),
    ];
    for args in [&run[..], &["doctor"]] {
        let exit = Process::complete(as_nobody(Program::new(&copy).args(args)));
        exit.assert_failure().assert_says(&["root"]);
    }
}

/// Attaches to a process that cannot be traced, and waits for a warning that holds `cause`.
fn attach_in_vain(program: Program, cause: &str) -> Report {
    let mut target = Process::start(program);
    let mut agent = Agent::attach(&target, &[]);
    agent.wait_for_message(cause);
    target.finish().assert_success();
    let report = agent.wait();
    report
        .exit
        .assert_success()
        .assert_says(&[cause, &target.pid().to_string()]);
    assert_eq!(report.spans.len(), 0);
    report
}

#[test]
fn an_unknown_python_release_is_named() {
    attach_in_vain(idle_python("3.8"), "3.8");
}

#[test]
fn a_free_threaded_python_is_refused_by_name() {
    attach_in_vain(idle_python("3.14t"), "free-threaded");
}

#[test]
fn a_process_with_no_sdk_gets_one_warning() {
    for program in [idle_shell(), idle_python("3.13")] {
        let stderr = attach_in_vain(program, "SDK").exit.stderr;
        assert_eq!(
            stderr.lines().filter(|line| line.contains("SDK")).count(),
            1,
            "{stderr}"
        );
    }
}

#[test]
fn a_malformed_endpoint_is_named() {
    let held = DeadEndpoint::hold();
    let wrong_scheme = format!("ftp://{}", held.address());
    for endpoint in ["http://[::1", "http://127.0.0.1:port", &wrong_scheme] {
        run_with(&["--endpoint", endpoint])
            .assert_failure()
            .assert_says(&["endpoint", endpoint]);
    }
}

/// Traces one control call to a destination that takes none, and checks that it is counted.
fn assert_all_lost(options: &[&str], cause: &[&str]) {
    let command = GO.app().args([GO.control()]);
    let agent = Program::kernspan()
        .args(["run"])
        .args(options)
        .args(["--"])
        .wrapping(command);
    // Keeps the retries short.
    let report = Agent::spawn(agent.env("OTEL_EXPORTER_OTLP_TIMEOUT", "500")).wait();
    report.exit.assert_says(cause);
    assert!(
        report.account.sent == 0 && report.account.lost > 0,
        "{:?}",
        report.account
    );
}

fn assert_dead_endpoint_is_named(protocol: &str) {
    let dead = DeadEndpoint::hold();
    let url = format!("http://{}", dead.address());
    assert_all_lost(
        &["--endpoint", &url, "--protocol", protocol],
        &[&dead.address(), "refused"],
    );
}

#[test]
fn a_dead_grpc_endpoint_is_named_and_its_spans_are_counted_as_lost() {
    assert_dead_endpoint_is_named("grpc");
}

#[test]
fn a_dead_http_endpoint_is_named_and_its_spans_are_counted_as_lost() {
    assert_dead_endpoint_is_named("http/protobuf");
}

#[test]
fn an_output_that_cannot_be_made_is_named() {
    let exit = run_with(&["--output", "missing/spans.jsonl"]);
    exit.assert_failure()
        .assert_says(&["missing/spans.jsonl", "no such file"]);
}

#[test]
fn a_full_output_is_named_and_its_spans_are_counted_as_lost() {
    assert_all_lost(&["--output", "/dev/full"], &["/dev/full", "no space"]);
}
