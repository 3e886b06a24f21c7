//! `--include` and `--exclude`.

use kernspan_tests::{Agent, Census, Cgroup, Process, Runtime, Trial, wait_until};
use nix::sys::signal::Signal;

use crate::{GO, PYTHON};

fn service(cgroup: &Cgroup, runtime: Runtime, name: &str) -> Process {
    Process::start(cgroup.enter(runtime.app().env("APP_SERVICE", name)))
}

fn agent_for(cgroup: &Cgroup, options: &[&str]) -> Agent {
    Agent::start(Agent::program(&["--cgroup", cgroup.path()]).args(options))
}

#[test]
fn rules_choose_by_executable_service_and_cgroup() {
    let target = Cgroup::create();
    let (shop, bank) = (target.child_named("shop"), target.child_named("bank"));
    let below_bank = bank.child();
    let mut apps = [
        (GO, &shop, "orders"),
        (PYTHON, &shop, "cart"),
        (PYTHON, &below_bank, "orders-paid"),
    ]
    .map(|(runtime, cgroup, name)| (service(cgroup, runtime, name), runtime));
    for (options, expected) in [
        ("--exclude exe=python*", [true, false, false]),
        ("--include exe=*/bin/python*", [false, true, true]),
        ("--exclude cgroup=bank", [true, true, false]),
        ("--exclude service=orders*", [false, true, false]),
        (
            "--include service=orders* --include cgroup=shop",
            [true, false, false],
        ),
        (
            "--include service=cart --include service=orders",
            [true, true, false],
        ),
        (
            "--service-name one --include service=one",
            [true, true, true],
        ),
    ] {
        let mut agent = agent_for(&target, &Vec::from_iter(options.split(' ')));
        let trials = apps
            .each_mut()
            .map(|(app, runtime)| Trial::run(app, *runtime));
        let spans = agent.stop(Signal::SIGTERM).spans;
        assert_eq!(trials.map(|t| t.is_in(&spans)), expected, "{options}");
    }
}

#[test]
fn an_excluded_executable_gets_no_probes_and_no_warning() {
    let cgroup = Cgroup::create();
    let links_of = |agent: Agent| (Census::of(&agent).links, agent.process.stderr());
    let with_no_target = links_of(agent_for(&cgroup, &[]));
    let shell = crate::failures::idle_shell();
    let _apps = [GO.app(), shell].map(|app| Process::start(cgroup.enter(app)));
    let agent = agent_for(&cgroup, &["--include", "exe=nothing"]);
    assert_eq!(links_of(agent), with_no_target);
}

#[test]
fn an_excluded_service_loses_its_probes_and_the_hooks_after_its_first_span() {
    for runtime in [GO, PYTHON] {
        let cgroup = Cgroup::create();
        let mut agent = agent_for(&cgroup, &["--exclude", "service=noisy"]);
        let unused = Census::of(&agent).links;
        let mut app = service(&cgroup, runtime, "noisy");
        wait_until("the hooks", || Census::of(&agent).links > unused);
        wait_until("the hooks and probes to go", || {
            app.run(runtime.probe());
            Census::of(&agent).links == unused
        });
        assert_eq!(agent.stop(Signal::SIGTERM).spans.len(), 0);
    }
}

#[test]
fn a_process_that_leaves_an_excluded_cgroup_is_traced_again() {
    for runtime in [GO, PYTHON] {
        let target = Cgroup::create();
        let (open, closed) = (target.child(), target.child_named("closed"));
        let mut agent = agent_for(&target, &["--exclude", "cgroup=closed"]);
        let unused = Census::of(&agent).links;
        let mut app = service(&open, runtime, "orders");
        agent.wait_until_tracing(&mut app, runtime);
        closed.add(&app);
        wait_until("the probes to go", || Census::of(&agent).links == unused);
        let excluded = Trial::run(&mut app, runtime);
        open.add(&app);
        agent.wait_until_tracing(&mut app, runtime);
        assert!(!excluded.is_in(&agent.stop(Signal::SIGTERM).spans));
    }
}

#[test]
fn an_excluded_command_makes_no_spans() {
    let command = GO.app().args([GO.control()]);
    let agent = Agent::program_for_command(&["--exclude", "exe=scenarios"], command);
    let report = Agent::spawn(agent).wait();
    report.exit.assert_success();
    assert_eq!(report.spans.len(), 0);
}

#[test]
fn a_subprocess_needs_no_include_rule_but_obeys_an_exclude_rule() {
    for (option, rule, traced) in [
        ("--include", "exe=python*", true),
        ("--exclude", "exe=*sh", false),
    ] {
        let mut app = Process::start(PYTHON.app());
        let agent = Agent::program(&[option, rule, "--pid", &app.pid().to_string()]);
        let mut agent = Agent::start(agent.env("KERNSPAN_LOG", "debug"));
        app.run("processes.converse_with_shell");
        // An excluded one is judged again under its new identity.
        agent.process.wait_for("the shell to be judged", |process| {
            let verdicts = process.stderr().matches("it is excluded").count();
            (verdicts > usize::from(!traced)).then_some(())
        });
        app.run("/no/such/file");
        app.run("");
        let spans = agent.stop(Signal::SIGTERM).spans;
        let found = spans
            .iter()
            .any(|span| span.path() == Some("/no/such/file"));
        assert_eq!(found, traced, "{option}");
    }
}
