//! The configuration file, and its reload on SIGHUP.

use std::fs;

use kernspan_tests::{
    Agent, Cgroup, DeadEndpoint, Process, Program, Sink, Span, Trial, wait_until,
};
use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::collector::{
    metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest,
};

use crate::{GO, PYTHON};

const TO_FILE: &str = "output = 'spans.jsonl'";

/// `kernspan run`, with `config` in the file `k.toml`.
fn program(config: &str) -> Program {
    let run = Program::kernspan().args(["run", "--config", "k.toml"]);
    Program::shell(r#"printf '%s\n' "$CONFIG" > k.toml && exec "$@""#)
        .env("CONFIG", config)
        .wrapping(run)
}

/// Returns the agent's lines in answer, the last of which says whether it has reloaded.
fn reload(agent: &mut Agent, config: &str) -> String {
    fs::write(agent.process.path("k.toml"), config).unwrap();
    let before = agent.process.stderr().len();
    agent.process.signal(Signal::SIGHUP);
    agent.process.wait_for("the reload", |process| {
        let said = process.stderr().split_off(before);
        (said.contains("reloaded") && said.ends_with('\n')).then_some(said)
    })
}

fn service<'a>(trial: &Trial, spans: &'a [Span]) -> Option<&'a str> {
    trial.span(spans)?.resource.text("service.name")
}

fn has_spans(sink: &Sink) -> bool {
    !sink
        .received::<ExportTraceServiceRequest>("/v1/traces")
        .is_empty()
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let mut app = Process::start(GO.app());
    let file = program(&format!(
        "{TO_FILE}\npid = {}\nservice-name = 'file'",
        app.pid()
    ));
    let variable = file.clone().env("KERNSPAN_SERVICE_NAME", "variable");
    let flag = variable.clone().args(["--service-name", "flag"]);
    for (program, name) in [(file, "file"), (variable, "variable"), (flag, "flag")] {
        let mut agent = Agent::start(program);
        let trial = Trial::run(&mut app, GO);
        assert_eq!(
            service(&trial, &agent.stop(Signal::SIGTERM).spans),
            Some(name)
        );
    }
}

#[test]
fn the_standard_variable_wins_over_the_files_endpoint() {
    let (of_file, of_variable) = (Sink::start(), Sink::start());
    let agent = program(&format!("{TO_FILE}\nendpoint = '{}'", of_file.url()))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &of_variable.url())
        .args(["--"]);
    Process::complete(agent.wrapping(GO.app().args([GO.control()]))).assert_success();
    assert_eq!([&of_file, &of_variable].map(has_spans), [false, true]);
}

#[test]
fn a_fault_in_the_file_stops_the_start_and_is_given_with_its_line() {
    let (cgroup, endpoint) = (Cgroup::create(), DeadEndpoint::hold());
    let sound = format!(
        "cgroup = '{}'\nendpoint = 'http://{}'",
        cgroup.path(),
        endpoint.address()
    );
    for (line, says) in [
        ("detial = 'calls'", "unknown key"),
        ("timeout = 'soon'", "milliseconds"),
    ] {
        Process::complete(program(&format!("{sound}\n{line}")))
            .assert_failure()
            .assert_says(&["k.toml, line 3", says]);
    }
}

#[test]
fn a_reload_changes_the_targets_and_keeps_those_that_stay() {
    let cgroups = [(); 3].map(|()| Cgroup::create());
    let [old, kept, new] = cgroups.each_ref().map(Cgroup::path);
    let mut apps = Vec::from_iter(cgroups.iter().map(|c| Process::start(c.enter(GO.app()))));
    apps.extend([(); 3].map(|()| Process::start(PYTHON.app())));
    let [old_pid, kept_pid, new_pid] = [3, 4, 5].map(|index| apps[index].pid());
    let config = |cgroup, pid| {
        format!("{TO_FILE}\ncgroup = ['{cgroup}', '{kept}']\npid = [{pid}, {kept_pid}]")
    };
    let mut trials = || {
        let apps = apps.iter_mut().zip([GO, GO, GO, PYTHON, PYTHON, PYTHON]);
        Vec::from_iter(apps.map(|(app, runtime)| Trial::run(app, runtime)))
    };
    let mut agent = Agent::start(program(&config(old, old_pid)));
    let before = trials();
    assert_eq!(
        reload(&mut agent, &config(new, new_pid)),
        "kernspan: reloaded\n"
    );
    let after = trials();

    let spans = agent.stop(Signal::SIGTERM).spans;
    let found = |trials: &[Trial]| Vec::from_iter(trials.iter().map(|t| t.is_in(&spans)));
    assert_eq!(found(&before), [true, true, false].repeat(2));
    assert_eq!(found(&after), [false, true, true].repeat(2));
}

#[test]
fn a_reload_changes_the_filter_and_the_service_name() {
    for runtime in [GO, PYTHON] {
        let mut app = Process::start(runtime.app().env("APP_SERVICE", "own"));
        let base = format!("{TO_FILE}\npid = {}", app.pid());
        let mut agent = Agent::start(program(&base));
        let steps = [
            ("service-name = 'given'", Some("given")),
            ("", Some("own")),
            ("exclude = 'service=own'", None),
            ("include = 'service=own'", Some("own")),
            ("exclude = 'exe=*'", None),
            ("", Some("own")),
        ];
        let trials = steps.map(|(line, name)| {
            reload(&mut agent, &format!("{base}\n{line}"));
            let trial = Trial::run(&mut app, runtime);
            if name.is_some() {
                wait_until("the span", || trial.is_in(&agent.spans()));
            }
            trial
        });
        let spans = agent.stop(Signal::SIGTERM).spans;
        assert_eq!(
            trials.map(|t| service(&t, &spans)),
            steps.map(|(_, name)| name)
        );
    }
}

#[test]
fn a_reload_changes_the_detail() {
    let mut app = Process::start(GO.app());
    let base = format!("{TO_FILE}\npid = {}", app.pid());
    let mut agent = Agent::start(program(&base));
    let mut seen = 0;
    for (detail, folds) in [("calls", false), ("folded", true), ("calls", false)] {
        reload(&mut agent, &format!("{base}\ndetail = '{detail}'"));
        app.run("writes 100");
        let writes = || {
            agent
                .spans()
                .into_iter()
                .filter(|span| span.name == "write")
                .skip(seen)
        };
        wait_until("the writes", || {
            writes().map(|span| span.count()).sum::<u64>() >= 100
        });
        assert_eq!(writes().any(|span| span.count() > 1), folds, "{detail}");
        seen += writes().count();
    }
}

#[test]
fn a_reload_sends_spans_and_metrics_to_the_new_endpoint() {
    let (old, new) = (Sink::start(), Sink::start());
    let mut app = Process::start(GO.app());
    let pid = app.pid();
    let config = |sink: &Sink| format!("pid = {pid}\nendpoint = '{}'", sink.url());
    let mut agent = Agent::start(program(&config(&old)).env("OTEL_METRICS_EXPORTER", "otlp"));
    app.run(GO.control());
    wait_until("spans at the old endpoint", || has_spans(&old));
    reload(&mut agent, &config(&new));
    app.run(GO.control());

    assert_eq!(agent.stop(Signal::SIGTERM).account.lost, 0);
    assert!(has_spans(&new));
    assert!(
        !new.received::<ExportMetricsServiceRequest>("/v1/metrics")
            .is_empty()
    );
}

#[test]
fn a_reload_opens_an_output_that_was_moved_away() {
    let mut app = Process::start(GO.app());
    let config = format!("{TO_FILE}\npid = {}", app.pid());
    let mut agent = Agent::start(program(&config));
    fs::rename(agent.process.path("spans.jsonl"), agent.process.path("old")).unwrap();
    reload(&mut agent, &config);
    let trial = Trial::run(&mut app, GO);
    assert!(trial.is_in(&agent.stop(Signal::SIGTERM).spans));
}

#[test]
fn a_bad_reload_says_why_and_changes_nothing() {
    let mut app = Process::start(GO.app());
    let pid = format!("pid = {}", app.pid());
    let mut agent = Agent::start(program(&format!("{TO_FILE}\n{pid}\nservice-name = 'old'")));
    for (rest, why) in [
        (format!("{TO_FILE}\n{pid}\ncolour = 1"), "line 4: colour"),
        (format!("{TO_FILE}\n{pid}\n[["), "line 4"),
        (
            format!("{TO_FILE}\n{pid}\ncgroup = '/no/such'"),
            "no such cgroup",
        ),
        (format!("{pid}\noutput = 'no/such'"), "no/such"),
        (
            format!("{pid}\nendpoint = 'ftp://127.0.0.1'"),
            "line 3: endpoint",
        ),
        (TO_FILE.into(), "no target"),
    ] {
        let said = reload(&mut agent, &format!("service-name = 'new'\n{rest}"));
        assert!(
            said.contains("not reloaded") && said.contains(why),
            "{said}"
        );
    }
    let trial = Trial::run(&mut app, GO);
    assert_eq!(
        service(&trial, &agent.stop(Signal::SIGTERM).spans),
        Some("old")
    );
}

#[test]
fn a_change_that_needs_a_restart_is_named_and_the_rest_is_applied() {
    let mut app = Process::start(GO.app());
    let base = format!("{TO_FILE}\npid = {}", app.pid());
    let mut agent = Agent::start(program(&base));
    let said = reload(
        &mut agent,
        &format!("{base}\nring-mib = 16\nservice-name = 'new'"),
    );
    assert!(
        said.contains("warning: restart kernspan to change ring-mib"),
        "{said}"
    );
    let trial = Trial::run(&mut app, GO);
    assert_eq!(
        service(&trial, &agent.stop(Signal::SIGTERM).spans),
        Some("new")
    );
}
