//! Targets and agents in namespaces of their own, and programs that cannot be reached by name.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
};

use kernspan_tests::{Agent, Image, Outcome, Process, Program, Runtime, Traced, forked_pid};

use crate::{GO, PYTHON, musl::MUSL_PYTHON, ps::row};

fn root_of(container: &Process) -> PathBuf {
    format!("/proc/{}/root", forked_pid(container)).into()
}

/// Attaches, and checks the control call's parent and time.
fn assert_traced(mut app: Process, runtime: Runtime) -> Outcome {
    let agent = Agent::attach(&app, &[]);
    app.run(runtime.control());
    Traced { agent, app }.finish()
}

pub fn assert_traced_in_a_container(runtime: Runtime) {
    let image = Image::of(runtime);
    let app = Process::start(image.container().env("APP_SERVICE", "boxed"));
    let pid = forked_pid(&app);
    assert_eq!(row(pid)["service_names"][0], "boxed");
    let outcome = assert_traced(app, runtime);
    let resource = &outcome.spans[0].resource;
    assert_eq!(resource.text("service.name"), Some("boxed"));
    assert_eq!(resource.number("process.pid"), Some(pid.into()));
    assert_eq!(resource.number("process.vpid"), Some(1));
}

/// The interpreter is in the executable, which has to be found among the mappings.
pub fn assert_static_python_is_found_on_an_overlay() {
    let script = r#"
        set -e
        mkdir scratch; mount -t tmpfs scratch scratch
        mkdir scratch/base scratch/upper scratch/work scratch/root
        mount --bind "$(dirname "$1")/.." scratch/base
        mount -t overlay image -o lowerdir=scratch/base,upperdir=scratch/upper,workdir=scratch/work,xino=on scratch/root
        shift; exec scratch/root/bin/python "$@"
    "#;
    let overlaid = Program::shell(script).wrapping(PYTHON.app());
    let app = Process::start(Program::new("unshare").args(["--mount"]).wrapping(overlaid));
    assert_eq!(row(app.pid())["traceable"], true);
    assert_traced(app, PYTHON);
}

#[test]
fn cpython_on_musl_is_traced_in_a_container() {
    assert_traced_in_a_container(MUSL_PYTHON);
}

#[test]
fn a_containers_program_is_traced_after_it_was_deleted_or_replaced() {
    for (runtime, replaced) in [
        (GO, false),
        (GO, true),
        (MUSL_PYTHON, false),
        (MUSL_PYTHON, true),
    ] {
        let image = Image::of(runtime);
        let app = Process::start(image.container());
        let file = root_of(&app).join(&image.runtime_file);
        fs::remove_file(&file).unwrap();
        if replaced {
            // Its probes would belong at other offsets.
            fs::copy(Runtime::Go("next-go").app().executable(), &file).unwrap();
        }
        assert_traced(app, runtime);
    }
}

#[test]
fn a_go_program_that_was_copied_up_while_it_ran_is_refused_with_that_reason() {
    let image = Image::of(GO);
    let app = Process::start(image.container());
    let file = root_of(&app).join(&image.runtime_file);
    fs::set_permissions(file, fs::Permissions::from_mode(0o700)).unwrap();
    Agent::attach(&app, &[]).wait_for_message("changed on overlayfs");
}

#[test]
fn a_hosts_program_is_traced_after_an_upgrade_replaced_it() {
    let folder = tempfile::tempdir().unwrap();
    let server = folder.path().join("server");
    let install = |variant| {
        let app = Runtime::Go(variant).app();
        Process::complete(Program::new("install").args([app.executable(), &server]))
            .assert_success();
    };
    install("plain");
    let app = Process::start(Program::new(&server));
    install("next-go");
    let executable = format!("{} (deleted)", server.display());
    assert_eq!(row(app.pid())["executable"], executable);
    assert_traced(app, GO);
}

#[test]
fn of_two_containers_of_one_image_only_the_target_is_traced() {
    let image = Image::of(GO);
    let mut bystander = Process::start(image.container());
    let mut traced = Traced::attach(image.container(), &[]);
    bystander.run(GO.control());
    traced.app.run(GO.control());
    let spans = traced.finish().spans;
    assert_eq!(spans.iter().filter_map(|span| span.mark()).count(), 1);
}

#[test]
fn paths_are_as_the_container_sees_them() {
    for (on_the_overlay, written) in [(false, "/srv/work/writes.log"), (true, "/app/data")] {
        let image = Image::of(GO);
        let mut traced = Traced::attach(image.container(), &[]);
        if on_the_overlay {
            symlink(written, traced.app.path("writes.log")).unwrap();
        }
        traced.app.run("writes 1");
        traced.app.run(GO.control());
        assert_eq!(
            traced.finish().call("writes", "write").path(),
            Some(written)
        );
    }
}

#[test]
fn an_agent_whose_boot_clock_is_offset_gives_the_right_times() {
    for (runtime, offset) in [(GO, "--boottime=86400"), (PYTHON, "--boottime=-5")] {
        let mut app = Process::start(runtime.app());
        let shifted = Program::new("unshare").args(["--time", offset, "--fork", "--kill-child"]);
        let agent =
            Agent::start(shifted.wrapping(Agent::program(&["--pid", &app.pid().to_string()])));
        app.run(runtime.control());
        Traced { agent, app }.finish();
    }
}

#[test]
fn an_agent_in_namespaces_of_its_own_traces_a_container_that_starts_inside_them() {
    for runtime in [GO, MUSL_PYTHON] {
        let image = Image::of(runtime);
        let enclosed = Program::new("unshare")
            .args([
                "--pid",
                "--mount-proc",
                "--cgroup",
                "--fork",
                "--kill-child",
            ])
            .args(["--time", "--boottime=777"])
            .wrapping(Agent::program_for_command(&[], image.container()));
        let mut agent = Agent::start(enclosed);
        agent.process.expect_ready();
        agent.wait_until_tracing_command(runtime);
        agent.process.run(runtime.control());
        Outcome::of_command(agent);
    }
}
