//! Which processes are traced: `--pid`, `--cgroup` and `-- COMMAND`.

use std::fs;

use kernspan_tests::{
    Agent, Cgroup, Journal, Outcome, PidNamespace, Process, Program, Runtime, Traced,
};
use nix::sys::signal::Signal;

use crate::{GO, PYTHON};

/// A shell that runs the application as its child.
fn as_child(app: Program) -> Program {
    Program::shell(r#""$@"; exit"#).wrapping(app)
}

fn in_new_pid_namespace(program: Program) -> Program {
    Program::new("unshare")
        .args(["--pid", "--fork", "--mount-proc", "--kill-child"])
        .wrapping(program)
}

#[test]
fn a_process_that_is_no_target_yields_nothing() {
    for runtime in [GO, PYTHON] {
        let mut bystander = Process::start(runtime.app());
        let mut traced = Traced::attach(runtime.app(), &[]);
        bystander.run(runtime.control());
        traced.app.run(runtime.control());
        let outcome = traced.finish();
        assert_eq!(
            outcome.spans.iter().filter_map(|span| span.mark()).count(),
            1
        );
    }
}

#[test]
fn a_pid_includes_its_present_descendants() {
    for runtime in [GO, PYTHON] {
        let mut traced = Traced::attach(as_child(as_child(runtime.app())), &[]);
        traced.app.run(runtime.control());
        traced.finish();
    }
}

#[test]
fn a_pid_includes_its_later_descendants() {
    for runtime in [GO, PYTHON] {
        let shell = Program::shell(r#"echo ready; read -r _; "$@"; exit"#);
        let mut traced = Traced::attach(shell.wrapping(runtime.app()), &[]);
        traced.app.send("start");
        traced.app.expect_ready();
        traced.agent.wait_until_tracing(&mut traced.app, runtime);
        traced.app.run(runtime.control());
        traced.finish();
    }
}

#[test]
fn the_agent_ends_only_when_the_last_of_its_pids_has() {
    let mut apps = [GO, PYTHON].map(|runtime| (runtime, Process::start(runtime.app())));
    let [first, second] = apps.each_ref().map(|(_, app)| app.pid().to_string());
    let mut agent = Agent::start(Agent::program(&["--pid", &first, "--pid", &second]));
    for (runtime, app) in &mut apps {
        agent.wait_until_tracing(app, *runtime);
        app.run(runtime.control());
        app.finish().assert_success();
    }

    let mut report = agent.wait();
    report.exit.assert_success();
    for (_, app) in &apps {
        let pid = Some(app.pid().into());
        let own = report
            .spans
            .extract_if(.., |span| span.resource.number("process.pid") == pid);
        Journal::of(app).assert_matches(&own.collect::<Vec<_>>());
    }
    assert_eq!(report.spans.len(), 0);
}

#[test]
fn a_descendant_is_traced_after_the_death_of_the_pid() {
    // A background job's input would be /dev/null.
    let shell = Program::shell(r#"exec 3<&0; "$@" <&3 & wait"#);
    let mut traced = Traced::attach(shell.wrapping(GO.app()), &[]);
    traced.app.kill_leaving_descendants();
    traced.agent.wait_until_tracing(&mut traced.app, GO);
    traced.app.run(GO.control());
    traced.app.close_input();

    let report = traced.agent.wait();
    report.exit.assert_success();
    Journal::of(&traced.app).assert_matches(&report.spans);
}

#[test]
fn sigint_and_sigterm_flush_and_leave_the_target_running() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut traced = Traced::attach(PYTHON.app(), &[]);
        traced.app.run(PYTHON.control());
        let report = traced.agent.stop(signal);
        traced.app.finish().assert_success();
        Journal::of(&traced.app).assert_matches(&report.spans);
    }
}

/// Runs a control call, stops the agent, and checks that it reported `app` alone.
fn assert_traces(mut agent: Agent, app: &mut Process, runtime: Runtime) {
    app.run(runtime.control());
    app.finish().assert_success();
    Journal::of(app).assert_matches(&agent.stop(Signal::SIGTERM).spans);
}

#[test]
fn a_cgroup_is_named_by_either_path_with_or_without_a_trailing_slash() {
    for (as_proc_shows_it, end) in [(false, "/"), (true, ""), (true, "/")] {
        let cgroup = Cgroup::create();
        let mut app = Process::start(GO.app());
        cgroup.add(&app);
        let listing = fs::read_to_string(format!("/proc/{}/cgroup", app.pid())).unwrap();
        let shown = listing
            .lines()
            .find_map(|line| line.strip_prefix("0::"))
            .unwrap();
        let path = if as_proc_shows_it {
            shown
        } else {
            cgroup.path()
        };
        let agent = Agent::start(Agent::program(&["--cgroup", &format!("{path}{end}")]));
        assert_traces(agent, &mut app, GO);
    }
}

#[test]
fn a_cgroup_includes_those_below_it_and_not_those_beside_or_above() {
    let above = Cgroup::create();
    let (target, beside) = (above.child(), above.child());
    let below = target.child();
    let [mut member, mut outsiders @ ..] = [&below, &beside, &above].map(|cgroup| {
        let app = Process::start(GO.app());
        cgroup.add(&app);
        app
    });
    let agent = Agent::start(Agent::program(&["--cgroup", target.path()]));
    for outsider in &mut outsiders {
        outsider.run(GO.control());
    }
    assert_traces(agent, &mut member, GO);
}

#[test]
fn a_process_that_moves_into_a_new_cgroup_below_the_target_is_traced() {
    for runtime in [GO, PYTHON] {
        let target = Cgroup::create();
        let mut agent = Agent::start(Agent::program(&["--cgroup", target.path()]));
        let below = target.child();
        let mut app = Process::start(runtime.app());
        below.add(&app);
        agent.wait_until_tracing(&mut app, runtime);
        assert_traces(agent, &mut app, runtime);
    }
}

#[test]
fn a_process_that_starts_in_the_cgroup_later_is_traced() {
    let cgroup = Cgroup::create();
    let mut agent = Agent::start(Agent::program(&["--cgroup", cgroup.path()]));
    let mut app = Process::start(cgroup.enter(GO.app()));
    agent.wait_until_tracing(&mut app, GO);
    assert_traces(agent, &mut app, GO);
}

#[test]
fn the_agent_exits_with_its_commands_status() {
    for (script, status) in [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", 128 + 15)] {
        let exit = Process::complete(Agent::program_for_command(&[], Program::shell(script)));
        assert_eq!(exit.status.code(), Some(status), "{exit:#?}");
    }
}

fn assert_traces_one_span_and_exit(runtime: Runtime, wrap: fn(Program) -> Program) {
    let command = runtime
        .app()
        .args([runtime.control()])
        .env("APP_SERVICE", "short-lived");
    let outcome = Outcome::of_command(Agent::spawn(Agent::program_for_command(&[], wrap(command))));
    let resource = &outcome.call("control", "openat").resource;
    assert_eq!(resource.text("service.name"), Some("short-lived"));
    // A runtime makes calls before its threads are set up; those are no loss.
    assert!(
        !outcome.account.line.contains("context_unreadable"),
        "{:?}",
        outcome.account
    );
}

#[test]
fn a_go_command_that_wrappers_exec_is_traced_from_its_start() {
    assert_traces_one_span_and_exit(GO, |command| {
        Program::shell(r#"exec env A=1 "$@""#).wrapping(command)
    });
}

#[test]
fn a_go_command_that_makes_one_span_and_exits_is_traced() {
    assert_traces_one_span_and_exit(GO, |command| command);
}

#[test]
fn a_python_command_that_makes_one_span_and_exits_is_traced() {
    assert_traces_one_span_and_exit(PYTHON, |command| command);
}

#[test]
fn a_command_is_followed_through_fork_and_exec() {
    for runtime in [GO, PYTHON] {
        let command = as_child(Program::shell(r#"exec "$@""#).wrapping(runtime.app()));
        let mut agent = Agent::start(Agent::program_for_command(&[], command));
        agent.process.expect_ready();
        agent.wait_until_tracing_command(runtime);
        agent.process.run(runtime.control());
        Outcome::of_command(agent);
    }
}

#[test]
fn an_agent_in_a_pid_namespace_traces_its_command_under_that_namespaces_pid() {
    for runtime in [GO, PYTHON] {
        let program = Agent::program_for_command(&[], runtime.app());
        let mut agent = Agent::start(in_new_pid_namespace(program));
        agent.process.expect_ready();
        let pid = agent.process.run(runtime.own_pid()).parse().unwrap();
        agent.process.run(runtime.control());

        let outcome = Outcome::of_command(agent);
        assert_eq!(
            outcome
                .call("control", "openat")
                .resource
                .number("process.pid"),
            Some(pid)
        );
    }
}

#[test]
fn a_target_in_a_nested_pid_namespace_has_both_of_its_pids() {
    let mut traced = Traced::attach(in_new_pid_namespace(GO.app()), &[]);
    let children = format!("/proc/{0}/task/{0}/children", traced.app.pid());
    let pid = fs::read_to_string(children)
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    traced.app.run(GO.control());

    let outcome = traced.finish();
    let resource = &outcome.call("control", "openat").resource;
    assert_eq!(resource.number("process.pid"), Some(pid));
    assert_eq!(resource.number("process.vpid"), Some(1));
}

#[test]
fn all_takes_the_present_and_later_processes_of_its_pid_namespace_and_no_other() {
    for runtime in [GO, PYTHON] {
        // The shell that keeps the namespace alive has no SDK, and deserves no warning.
        let namespace = PidNamespace::create();
        let inside = |program| namespace.enter(program);
        let mut present = Process::start(inside(runtime.app()));
        let mut agent = Agent::start(inside(Agent::program(&["--all"])));
        let mut outsider = Process::start(runtime.app());
        let mut later = Process::start(inside(runtime.app()));
        agent.wait_until_tracing(&mut later, runtime);
        for app in [&mut present, &mut outsider, &mut later] {
            app.run(runtime.control());
            app.finish().assert_success();
        }

        let report = PidNamespace::stop(&mut agent);
        let has_spans = |app: &Process| {
            let journal = Journal::of(app);
            let control = journal
                .spans
                .iter()
                .find(|span| span.name == "control")
                .unwrap();
            report
                .spans
                .iter()
                .any(|span| span.trace_id == control.trace)
        };
        assert_eq!(
            [&present, &outsider, &later].map(has_spans),
            [true, false, true]
        );
        assert!(
            !agent.process.stderr().contains("warning"),
            "{}",
            agent.process.stderr()
        );
    }
}
