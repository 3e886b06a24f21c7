//! Processes that come, go and move while the agent runs.

use std::fs;

use kernspan_tests::{
    Agent, Census, Cgroup, Journal, PidNamespace, Process, Program, Runtime, Trial, helper,
    wait_until,
};
use nix::sys::signal::Signal;

use crate::{GO, PYTHON};

fn agent_for(cgroup: &Cgroup) -> Agent {
    Agent::start(Agent::program(&["--cgroup", cgroup.path()]))
}

fn assert_traces(mut agent: Agent, app: &mut Process, runtime: Runtime) {
    agent.wait_until_tracing(app, runtime);
    app.run(runtime.control());
    app.finish().assert_success();
    Journal::of(app).assert_matches(&agent.stop(Signal::SIGTERM).spans);
}

#[test]
fn workers_forked_before_and_after_the_agents_start_are_traced() {
    let cgroup = Cgroup::create();
    let mut app = Process::start(cgroup.enter(PYTHON.app()));
    app.run("processes.fork_workers 2");
    let mut agent = agent_for(&cgroup);
    app.run("processes.fork_workers 2");
    app.run("processes.ask_each_worker");
    app.finish().assert_success();

    let spans = agent.stop(Signal::SIGTERM).spans;
    Journal::of(&app).assert_matches(&spans);
    let marks = spans.iter().filter(|span| span.mark().is_some());
    let mut pids = Vec::from_iter(marks.map(|span| span.resource.number("process.pid")));
    pids.sort_unstable();
    pids.dedup();
    assert_eq!(pids.len(), 4);
}

#[test]
fn a_shell_that_was_given_up_on_is_traced_once_it_execs_the_service() {
    for runtime in [GO, PYTHON] {
        let cgroup = Cgroup::create();
        let shell = Program::shell(r#"echo ready; read -r _; exec "$@""#);
        let mut app = Process::start(cgroup.enter(shell.wrapping(runtime.app())));
        let mut agent = agent_for(&cgroup);
        agent.wait_for_message("not traced yet");
        app.send("start");
        app.expect_ready();
        assert_traces(agent, &mut app, runtime);
    }
}

#[test]
fn an_sdk_that_is_imported_late_is_traced_from_its_first_span() {
    let cgroup = Cgroup::create();
    let mut app = Process::start(cgroup.enter(PYTHON.app().env("APP_LATE_IMPORT", "1")));
    let mut agent = agent_for(&cgroup);
    agent.wait_for_message("has not imported");
    app.run(PYTHON.control());
    app.finish().assert_success();
    Journal::of(&app).assert_matches(&agent.stop(Signal::SIGTERM).spans);
}

#[test]
fn an_interpreter_that_is_loaded_late_is_traced() {
    let cgroup = Cgroup::create();
    let library = Program::cached("python-3.13/lib/libpython3.13.so");
    let host = Program::shell(r#"cc -o host "$SOURCE" && exec ./host "$@""#)
        .env("SOURCE", &helper("late_python.c"))
        .wrapping(library)
        .wrapping(PYTHON.app());
    let mut app = Process::start(cgroup.enter(host));
    let mut agent = agent_for(&cgroup);
    agent.wait_for_message("not traced yet");
    app.send("load");
    app.expect_ready();
    assert_traces(agent, &mut app, PYTHON);
}

/// Runs `program` with this pid, in the namespace that it has entered.
fn with_pid(pid: &str, program: Program) -> Program {
    let script = r#"while echo $((PID - 1)) > /proc/sys/kernel/ns_last_pid; do
        sh -c '[ $$ = "$PID" ] || exit 99; exec "$@"' sh "$@"
        status=$?; [ $status = 99 ] || exit $status
    done; exit 1"#;
    Program::shell(script).env("PID", pid).wrapping(program)
}

#[test]
fn a_process_that_reuses_a_targets_pid_is_no_target() {
    for runtime in [GO, PYTHON] {
        let namespace = PidNamespace::create();
        let start = || Process::start(namespace.enter(with_pid("500", runtime.app())));
        let mut first = start();
        let agent = Agent::program(&["--pid", "500", "--pid", "1"]);
        let mut agent = Agent::start(namespace.enter(agent));
        let before = Trial::run(&mut first, runtime);
        first.finish().assert_success();

        let mut second = start();
        assert_eq!(second.run(runtime.own_pid()), "500");
        let after = Trial::run(&mut second, runtime);
        let spans = PidNamespace::stop(&mut agent).spans;
        assert_eq!([before, after].map(|t| t.is_in(&spans)), [true, false]);
    }
}

#[test]
fn a_target_that_reuses_a_pid_is_traced_as_what_it_is() {
    let namespace = PidNamespace::create();
    let mut agent = Agent::start(namespace.enter(Agent::program(&["--all"])));
    let trials = [(PYTHON, "first"), (GO, "second"), (PYTHON, "third")].map(|(runtime, name)| {
        let app = with_pid("500", runtime.app().env("APP_SERVICE", name));
        let mut app = Process::start(namespace.enter(app));
        agent.wait_until_tracing(&mut app, runtime);
        let trial = Trial::run(&mut app, runtime);
        app.finish().assert_success();
        (trial, name)
    });
    let spans = PidNamespace::stop(&mut agent).spans;
    for (trial, name) in trials {
        let resource = &trial.span(&spans).unwrap().resource;
        assert_eq!(resource.number("process.pid"), Some(500));
        assert_eq!(resource.text("service.name"), Some(name));
    }
}

pub fn assert_follows_moves(runtime: Runtime) {
    let (target, outside) = (Cgroup::create(), Cgroup::create());
    let below = target.child();
    let mut app = Process::start(target.enter(runtime.app()));
    let mut agent = agent_for(&target);
    let mut trial_in = |cgroup: &Cgroup| {
        cgroup.add(&app);
        Trial::run(&mut app, runtime)
    };
    let (within, left) = (trial_in(&below), trial_in(&outside));
    target.add(&app);
    agent.wait_until_tracing(&mut app, runtime);
    let back = Trial::run(&mut app, runtime);

    let spans = agent.stop(Signal::SIGTERM).spans;
    assert_eq!(
        [within, left, back].map(|t| t.is_in(&spans)),
        [true, false, true]
    );
}

#[test]
fn a_process_is_traced_only_while_it_is_in_the_cgroup() {
    assert_follows_moves(GO);
    assert_follows_moves(PYTHON);
}

#[test]
fn a_named_process_is_traced_wherever_it_moves() {
    let (target, outside) = (Cgroup::create(), Cgroup::create());
    let mut app = Process::start(target.enter(GO.app()));
    let mut agent = Agent::attach(&app, &["--cgroup", target.path()]);
    outside.add(&app);
    let trial = Trial::run(&mut app, GO);
    assert!(trial.is_in(&agent.stop(Signal::SIGTERM).spans));
}

#[test]
fn a_move_in_a_v1_hierarchy_changes_nothing() {
    let target = Cgroup::create();
    let mut apps = [target.enter(GO.app()), GO.app()].map(Process::start);
    let mut agent = agent_for(&target);
    // A hierarchy with no controller and no children ends with its mount namespace.
    let script = r#"mkdir v1 && mount -t cgroup -o "none,name=kernspan-test-$$" none v1 &&
        for pid; do echo "$pid" > v1/cgroup.procs || exit; done"#;
    let pids = apps.each_ref().map(|app| app.pid().to_string());
    let mover = Program::new("unshare").args(["--mount"]);
    Process::complete(mover.wrapping(Program::shell(script).args(pids))).assert_success();

    let trials = apps.each_mut().map(|app| Trial::run(app, GO));
    let spans = agent.stop(Signal::SIGTERM).spans;
    assert_eq!(trials.map(|trial| trial.is_in(&spans)), [true, false]);
}

#[test]
fn a_child_belongs_to_the_cgroup_that_it_is_cloned_into() {
    let (target, outside) = (Cgroup::create(), Cgroup::create());
    let mut app = Process::start(target.enter(PYTHON.app()));
    let mut agent = agent_for(&target);
    app.run(&format!("processes.go_on_in_child {}", outside.path()));
    let left = Trial::run(&mut app, PYTHON);
    app.run(&format!("processes.go_on_in_child {}", target.path()));
    agent.wait_until_tracing(&mut app, PYTHON);
    app.finish().assert_success();
    assert!(!left.is_in(&agent.stop(Signal::SIGTERM).spans));
}

#[test]
fn all_takes_the_child_of_a_process_that_it_leaves_out() {
    let (excluded, other) = (Cgroup::create(), Cgroup::create());
    let namespace = PidNamespace::create();
    let mut app = Process::start(excluded.enter(namespace.enter(PYTHON.app())));
    let rule = format!("cgroup=*/{}", excluded.name());
    let agent = Agent::program(&["--all", "--exclude", &rule]);
    let mut agent = Agent::start(namespace.enter(agent));
    let parents = Trial::run(&mut app, PYTHON);
    app.run(&format!("processes.go_on_in_child {}", other.path()));
    agent.wait_until_tracing(&mut app, PYTHON);
    app.finish().assert_success();
    assert!(!parents.is_in(&PidNamespace::stop(&mut agent).spans));
}

#[test]
fn a_cgroup_that_is_made_anew_is_still_a_target() {
    let parent = Cgroup::create();
    let first = parent.child_named("service");
    let agent = agent_for(&first);
    drop(first);
    let second = parent.child_named("service");
    let mut app = Process::start(second.enter(GO.app()));
    assert_traces(agent, &mut app, GO);
}

#[test]
fn an_executable_that_hangs_holds_up_only_its_own_processes() {
    let cgroup = Cgroup::create();
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("app");
    let install = Program::new("install").args([GO.app().executable(), &copy]);
    Process::complete(install).assert_success();
    let mut stuck = [(); 4].map(|()| Process::start(Program::new(&copy)));
    let mut agent = agent_for(&cgroup);
    let mut file_system = Process::start(
        Program::python("3.13")
            .args([helper("hang.py")])
            .args([&copy]),
    );
    for app in &stuck {
        cgroup.add(app);
        file_system.run("wait for the agent");
    }

    let mut other = Process::start(cgroup.enter(GO.app()));
    agent.wait_until_tracing(&mut other, GO);
    file_system.finish().assert_success();
    for app in &mut stuck {
        agent.wait_until_tracing(app, GO);
    }
}

#[test]
fn ten_thousand_short_processes_and_two_hundred_long_ones_leave_nothing_behind() {
    let cgroup = Cgroup::create();
    let mut agent = agent_for(&cgroup);
    let at_start = Census::of(&agent);

    let mut go = [(); 4].map(|()| Process::start(cgroup.enter(GO.app())));
    let mut python = Process::start(cgroup.enter(PYTHON.app()));
    python.run("processes.fork_workers 45");
    let readers = "exec 3<&0; for _ in $(seq 149); do cat <&3 & done; echo ready; wait";
    let mut others = Process::start(cgroup.enter(Program::shell(readers)));
    for app in &mut go {
        agent.wait_until_tracing(app, GO);
    }
    agent.wait_until_tracing(&mut python, PYTHON);
    let members = fs::read_to_string(format!("{}/cgroup.procs", cgroup.path())).unwrap();
    assert_eq!(members.lines().count(), 200);
    let before = Census::of(&agent);
    assert!(before.links > at_start.links && before.map_entries > 200);

    let churn =
        r#"for _ in $(seq 200); do "$@" probe; for _ in $(seq 49); do /bin/true; done; done"#;
    let mut churn = Process::spawn(cgroup.enter(Program::shell(churn).wrapping(GO.app())));
    wait_until("the end of the short processes", || {
        let now = Census::of(&agent);
        // Unchecked, the probes of 200 Go processes would take a thousand.
        assert!(now.descriptors < before.descriptors + 300, "{now:?}");
        !churn.is_running()
    });
    churn.wait().assert_success();
    wait_until("the agent to hold no more than before", || {
        let now = Census::of(&agent);
        now.descriptors <= before.descriptors
            && now.links <= before.links
            && now.map_entries <= before.map_entries
    });

    for app in go.iter_mut().chain([&mut python, &mut others]) {
        app.finish().assert_success();
    }
    wait_until("the agent to hold what it did at its start", || {
        Census::of(&agent) == at_start
    });
    assert_eq!(agent.stop(Signal::SIGTERM).account.lost, 0);
}
