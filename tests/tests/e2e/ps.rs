//! `kernspan ps` says what `run` would find.

use std::io::Write;

use kernspan_tests::{Cgroup, Process, Program, Runtime, Traced};
use serde_json::{Value, json};

use crate::{
    GO, PYTHON,
    failures::{idle_python, idle_shell},
    musl::MUSL_PYTHON,
};

fn ps(options: &[&str]) -> Program {
    Program::kernspan().args(["ps"]).args(options)
}

fn rows(program: Program) -> Vec<Value> {
    let exit = Process::complete(program.args(["--json"]));
    serde_json::from_str(&exit.assert_success().stdout).unwrap()
}

fn pids(program: Program) -> Vec<Value> {
    rows(program).iter().map(|row| row["pid"].clone()).collect()
}

pub fn row(pid: u32) -> Value {
    let rows = rows(ps(&["--pid", &pid.to_string()]));
    rows.into_iter().find(|row| row["pid"] == pid).unwrap()
}

/// An interpreter that runs `code`, with `provider(NAME)` at hand, and waits.
fn python_after(code: &str) -> Process {
    let script = format!(
        "import sys
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
def provider(name): return TracerProvider(resource=Resource({{'service.name': name}}))
{code}
print('ready', flush=True); sys.stdin.read()"
    );
    let python = Program::python("3.13").args(["-c", &script]);
    Process::start(python.env("OTEL_SERVICE_NAME", "from-environment"))
}

#[test]
fn the_service_is_the_one_that_spans_carry_on_every_build_and_release() {
    let go = [
        "plain", "stripped", "pie", "cgo", "musl", "old-sdk", "next-go",
    ]
    .map(Runtime::Go);
    let python = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "musl"].map(Runtime::Python);
    for runtime in go.into_iter().chain(python) {
        let app = runtime.app().env("APP_SERVICE", "café-注文");
        let app = Process::start(app.env("OTEL_SERVICE_NAME", "overruled"));
        assert_eq!(
            row(app.pid())["service_names"],
            json!(["café-注文"]),
            "{runtime:?}"
        );
    }
    for runtime in [GO, PYTHON] {
        let mut traced = Traced::attach(runtime.app(), &[]);
        let listed = row(traced.app.pid());
        traced.app.run(runtime.control());
        let outcome = traced.finish();
        let carried = outcome
            .call("control", "openat")
            .resource
            .text("service.name");
        assert_eq!(listed["service_names"], json!([carried]));
    }
}

#[test]
fn the_global_provider_names_the_service() {
    for variant in ["pie", "old-sdk", "next-go"] {
        let mut app = Process::start(Runtime::Go(variant).app());
        app.run("global-provider first");
        app.run("global-provider orders");
        assert_eq!(
            row(app.pid())["service_names"],
            json!(["orders"]),
            "{variant}"
        );
    }
    let app = python_after("trace.set_tracer_provider(provider('orders'))");
    assert_eq!(row(app.pid())["service_names"], json!(["orders"]));
}

#[test]
fn with_no_global_provider_each_one_in_a_global_variable_is_named() {
    let app = python_after("a = provider('shipping'); b = provider('billing').get_tracer('b')");
    assert_eq!(
        row(app.pid())["service_names"],
        json!(["billing", "shipping"])
    );
}

#[test]
fn a_resource_with_no_name_takes_the_environments() {
    let app = python_after("trace.set_tracer_provider(TracerProvider(resource=Resource({})))");
    assert_eq!(row(app.pid())["service_names"], json!(["from-environment"]));
}

#[test]
fn a_service_that_cannot_be_read_is_not_guessed_from_the_environment() {
    let mut go = Process::start(GO.app().env("OTEL_SERVICE_NAME", "from-environment"));
    go.run("drop-tracer");
    for app in [go, python_after("hidden = [provider('orders')]")] {
        let row = row(app.pid());
        assert_eq!(
            [&row["traceable"], &row["service_names"]],
            [&json!(true), &Value::Null]
        );
        let table = Process::complete(ps(&["--pid", &app.pid().to_string()]));
        table
            .assert_says(&[" ? ", "yes"])
            .assert_says(&["?", "once it makes a span"]);
    }
}

#[test]
fn a_row_has_every_field_and_needs_no_right_to_load_programs() {
    let id = "0123456789abcdef".repeat(4);
    let pod = Cgroup::create();
    let container = pod.child_named(&id);
    let mut app = Process::start(GO.app());
    container.add(&app);
    let build = app.run("build");
    let build: Vec<_> = build.trim_start_matches("go").split(' ').collect();
    let expected = json!({
        "pid": app.pid(), "executable": GO.app().executable().canonicalize().unwrap(), "container_id": id,
        "runtime": "go", "runtime_version": build[0], "sdk_version": build[1],
        "service_names": ["go-scenarios"], "traceable": true, "reason": null,
    });
    let without_bpf = Program::new("setpriv").args(["--bounding-set=-sys_admin,-bpf,-perfmon"]);
    assert_eq!(
        rows(without_bpf.wrapping(ps(&["--cgroup", pod.path()]))),
        [expected]
    );
}

#[test]
fn what_cannot_be_traced_has_its_reason() {
    for (program, runtime, reason) in [
        (idle_shell(), Value::Null, "neither Go nor CPython"),
        (idle_python("3.13"), json!("cpython"), "has not imported"),
        (idle_python("3.8"), json!("cpython"), "3.8 or older"),
        (idle_python("3.14t"), json!("cpython"), "free-threaded"),
    ] {
        let process = Process::start(program);
        let row = row(process.pid());
        assert_eq!(
            [&row["traceable"], &row["runtime"]],
            [&json!(false), &runtime]
        );
        assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");
    }
}

#[test]
fn a_library_that_may_not_be_opened_is_not_taken_for_none() {
    let limited =
        || Program::new("setpriv").args(["--bounding-set=-sys_admin,-checkpoint_restore"]);
    let app = Process::start(MUSL_PYTHON.app());
    Process::complete(limited().wrapping(ps(&["--pid", &app.pid().to_string()])))
        .assert_says(&["no: it cannot be inspected", "root"]);
}

#[test]
fn a_cgroup_lists_its_candidates_and_a_pid_its_descendants_too() {
    let cgroup = Cgroup::create();
    let [member, shell, _outsider] = [PYTHON.app(), idle_shell(), GO.app()].map(Process::start);
    cgroup.add(&member);
    cgroup.add(&shell);
    assert_eq!(pids(ps(&["--cgroup", cgroup.path()])), [member.pid()]);

    let parent = Process::start(Program::shell(r#""$@"; exit"#).wrapping(GO.app()));
    let mut family = [parent.pid(), kernspan_tests::forked_pid(&parent)];
    family.sort_unstable();
    assert_eq!(pids(ps(&["--pid", &parent.pid().to_string()])), family);
}

#[test]
fn with_no_selector_the_candidates_in_its_pid_namespace_are_listed() {
    let _outsider = Process::start(PYTHON.app());
    let namespace =
        Program::new("unshare").args(["--pid", "--fork", "--mount-proc", "--kill-child"]);
    let keeper = Process::start(namespace.wrapping(GO.app()));
    let target = kernspan_tests::forked_pid(&keeper).to_string();
    let inside = Program::new("nsenter").args(["--pid", "--mount", "--root", "--target", &target]);
    assert_eq!(pids(inside.wrapping(ps(&[]))), [1]);
}

#[test]
fn the_table_lines_up_and_keeps_a_services_name_harmless() {
    let apps =
        ["注文", "a\x1b[2J\nb"].map(|name| Process::start(GO.app().env("APP_SERVICE", name)));
    let both = format!("{},{}", apps[0].pid(), apps[1].pid());
    let table = Process::complete(ps(&["--pid", &both])).stdout;
    assert!(table.contains(r"a\u{1b}[2J\nb"), "{table}");
    // Each of these characters takes two columns.
    let narrow = table.replace("注文", "....");
    let last_columns: Vec<_> = narrow.lines().map(|line| line.rfind(' ')).collect();
    assert_eq!(last_columns, [last_columns[0]; 3], "{table}");
}

#[test]
fn filters_and_the_file_apply_as_they_do_to_run() {
    let apps = ["orders", "cart"].map(|name| Process::start(GO.app().env("APP_SERVICE", name)));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let (orders, cart) = (apps[0].pid(), apps[1].pid());
    writeln!(
        file,
        "pid = [{orders}, {cart}]\nexclude = 'service=cart'\nring-mib = 4"
    )
    .unwrap();
    let with_file =
        |options: &[&str]| ps(&["--config", file.path().to_str().unwrap()]).args(options);
    let reasons = |program| {
        let rows = rows(program);
        assert_eq!(rows.len(), 2);
        [orders, cart]
            .map(|pid| rows.iter().find(|row| row["pid"] == pid).unwrap()["reason"].clone())
    };
    let by = |rule| json!(format!("it is excluded by {rule}"));
    assert_eq!(reasons(with_file(&[])), [Value::Null, by("service=cart")]);
    assert_eq!(
        reasons(with_file(&["--exclude", "exe=scen*"])),
        ["exe=scen*"; 2].map(by)
    );
    let renamed = with_file(&[]).env("KERNSPAN_SERVICE_NAME", "cart");
    assert_eq!(reasons(renamed), ["service=cart"; 2].map(by));
}

#[test]
fn a_missing_target_is_named() {
    for (option, value) in [("--pid", "4194305"), ("--cgroup", "/no-such-cgroup")] {
        Process::complete(ps(&[option, value]))
            .assert_failure()
            .assert_says(&["no such", value]);
    }
}
