//! `container.id` and `--cgroup` under the cgroups that container runtimes make, seen from the host and from a container.

use std::{fs, path::Path};

use kernspan_tests::{Agent, Cgroup, Journal, Process, Program, Traced};
use nix::sys::signal::Signal;

use crate::GO;

/// `ID` stands for the container's id, and `OUTER` for that of a container around it.
const LAYOUTS: [&str; 13] = [
    // Docker, with the cgroupfs driver and with systemd's.
    "docker/ID",
    "system.slice/docker-ID.scope",
    // containerd.
    "default/ID",
    "kubepods/burstable/pod0a1b2c3d-0000-4000-8000-0123456789ab/ID",
    "kubepods.slice/kubepods-pod0a1b2c3d_0000.slice/cri-containerd-ID.scope",
    "containerd.service/kubepods-pod0a1b2c3d_0000.slice:cri-containerd:ID",
    // CRI-O.
    "kubepods/besteffort/pod0a1b2c3d-0000-4000-8000-0123456789ab/crio-ID",
    "kubepods.slice/crio-ID.scope/container",
    // Podman.
    "libpod_parent/libpod-ID",
    "machine.slice/machine-libpod_pod_OUTER.slice/libpod-ID.scope/container",
    "web.service/libpod-payload-ID",
    // A container that runs systemd, and one that runs containers.
    "system.slice/docker-ID.scope/system.slice/web.service",
    "docker-OUTER.scope/kubelet.slice/cri-containerd-ID.scope",
];

fn id(number: usize) -> String {
    format!("c0ffee{number:058x}")
}

/// A cgroup with those above it, innermost first: the order in which they can be removed.
fn nested(top: Cgroup, path: &str) -> Vec<Cgroup> {
    let mut chain = vec![top];
    for name in path.split('/') {
        chain.insert(0, chain[0].child_named(name));
    }
    chain
}

fn start_in(cgroup: &Cgroup) -> Process {
    let app = Process::start(GO.app());
    cgroup.add(&app);
    app
}

/// Runs a control call, stops the agent, and gives that call's container.
fn traced_container(mut agent: Agent, mut app: Process) -> Option<String> {
    app.run(GO.control());
    app.finish().assert_success();
    let spans = agent.stop(Signal::SIGTERM).spans;
    Journal::of(&app).assert_matches(&spans);
    spans[0].resource.text("container.id").map(str::to_owned)
}

#[test]
fn each_runtimes_layout_gives_its_containers_spans_their_id() {
    let host = Cgroup::create();
    let paths = (0..)
        .zip(LAYOUTS)
        .map(|(number, layout)| layout.replace("OUTER", &id(99)).replace("ID", &id(number)));
    let chains: Vec<_> = paths.map(|path| nested(host.child(), &path)).collect();
    let mut apps: Vec<_> = chains.iter().map(|chain| start_in(&chain[0])).collect();
    let mut agent = Agent::start(Agent::program(&["--cgroup", host.path()]));
    for app in &mut apps {
        app.run(GO.control());
    }
    let spans = agent.stop(Signal::SIGTERM).spans;
    for (number, app) in apps.iter().enumerate() {
        let pid = Some(app.pid().into());
        let span = spans
            .iter()
            .find(|span| span.resource.number("process.pid") == pid);
        let found = span.and_then(|span| span.resource.text("container.id"));
        assert_eq!(found, Some(&*id(number)), "{}", LAYOUTS[number]);
    }
}

#[test]
fn a_container_that_has_only_a_v1_cgroup_has_its_id() {
    // A hybrid host has this hierarchy already. On any other, one lasts as long as this mount.
    let is_hybrid = fs::read_to_string("/proc/self/cgroup")
        .unwrap()
        .contains("name=systemd");
    let name = if is_hybrid {
        "systemd"
    } else {
        "kernspan-test"
    };
    let mount =
        r#"mkdir v1 && mount -t cgroup -o "none,name=$1" cgroup v1 && echo ready && read -r _"#;
    let keeper = Program::new("unshare")
        .args(["--mount"])
        .wrapping(Program::shell(mount));
    let keeper = Process::start(keeper.args([name]));
    let hierarchy = format!("/proc/{}/cwd/v1", keeper.pid());
    let chain = nested(
        Cgroup::below(Path::new(&hierarchy)),
        &format!("docker/{}", id(1)),
    );

    let mut app = start_in(&chain[0]);
    Process::complete(Agent::program(&["--cgroup", chain[0].path()]))
        .assert_failure()
        .assert_says(&["cgroup v1", "0::"]);
    let agent = Agent::attach(&app, &[]);
    app.run(GO.control());
    let outcome = Traced { agent, app }.finish();
    let resource = &outcome.call("control", "openat").resource;
    assert_eq!(resource.text("container.id"), Some(&*id(1)));
}

/// Two containers side by side. The agent runs in the first, which is the root of its cgroup namespace.
struct Pod {
    own: Cgroup,
    sibling: Cgroup,
    pod: Cgroup,
}

impl Pod {
    fn create() -> Self {
        let pod = Cgroup::create();
        let [own, sibling] =
            [1, 2].map(|number| pod.child_named(&format!("crio-{}.scope", id(number))));
        Self { own, sibling, pod }
    }

    fn mount_point(&self) -> &str {
        self.pod.path().rsplit_once('/').unwrap().0
    }

    fn agent_with_hosts_mount(&self, options: &[&str]) -> Program {
        self.enter(Agent::program(options))
    }

    fn agent_with_own_mount(&self, options: &[&str]) -> Program {
        let remount = r#"umount -l "$MOUNT" && mount -t cgroup2 none "$MOUNT" && exec "$@""#;
        let remount = Program::shell(remount).env("MOUNT", self.mount_point());
        self.enter(remount.wrapping(Agent::program(options)))
    }

    fn enter(&self, program: Program) -> Program {
        Program::shell(r#"echo $$ > "$CGROUP/cgroup.procs" && exec unshare --cgroup --mount "$@""#)
            .env("CGROUP", self.own.path())
            .wrapping(program)
    }
}

pub fn assert_an_agent_in_a_cgroup_namespace_takes_each_name_of_a_cgroup() {
    let pod = Pod::create();
    let full = pod.sibling.path();
    let as_the_host_shows_it = full.strip_prefix(pod.mount_point()).unwrap();
    let as_the_agent_is_shown_it = format!("/../crio-{}.scope", id(2));
    for name in [full, as_the_host_shows_it, &as_the_agent_is_shown_it] {
        let app = start_in(&pod.sibling);
        let agent = Agent::start(pod.agent_with_hosts_mount(&["--cgroup", name]));
        assert_eq!(traced_container(agent, app), Some(id(2)), "{name}");
    }
}

#[test]
fn the_hosts_mount_gives_the_id_of_the_agents_own_container() {
    let pod = Pod::create();
    let app = start_in(&pod.own);
    let agent = Agent::start(pod.agent_with_hosts_mount(&["--cgroup", "/"]));
    assert_eq!(traced_container(agent, app), Some(id(1)));
}

#[test]
fn without_the_hosts_mount_cgroups_below_the_agent_are_found_and_others_are_refused() {
    let pod = Pod::create();
    let below = pod.own.child_named(&id(3));
    let app = start_in(&below);
    let agent = Agent::start(pod.agent_with_own_mount(&["--cgroup", &format!("/{}", id(3))]));
    assert_eq!(traced_container(agent, app), Some(id(3)));

    let beside = format!("/../crio-{}.scope", id(2));
    Process::complete(pod.agent_with_own_mount(&["--cgroup", &beside]))
        .assert_failure()
        .assert_says(&["cgroup namespace", "mount the host's"]);
}

#[test]
fn without_the_hosts_mount_a_process_in_another_container_still_has_its_id() {
    let pod = Pod::create();
    let mut app = start_in(&pod.sibling);
    let agent = Agent::start(pod.agent_with_own_mount(&["--pid", &app.pid().to_string()]));
    app.run(GO.control());
    let outcome = Traced { agent, app }.finish();
    let resource = &outcome.call("control", "openat").resource;
    assert_eq!(resource.text("container.id"), Some(&*id(2)));
}

#[test]
fn a_filter_takes_the_hosts_name_of_a_cgroup_beside_the_agents_namespace() {
    let pod = Pod::create();
    let app = start_in(&pod.sibling);
    let rule = format!("cgroup={}", pod.sibling.path());
    let ps = Program::kernspan().args(["ps", "--pid", &app.pid().to_string(), "--exclude", &rule]);
    assert!(
        Process::complete(pod.enter(ps))
            .assert_success()
            .stdout
            .contains("excluded by")
    );
}

#[test]
fn members_outside_the_agents_pid_namespace_are_warned_of() {
    let cgroup = Cgroup::create();
    let _app = start_in(&cgroup);
    let ps = Program::kernspan().args(["ps", "--cgroup", cgroup.path()]);
    let apart = Program::shell(r#"exec unshare --pid --fork --mount-proc "$@""#).wrapping(ps);
    Process::complete(apart).assert_says(&["outside kernspan's pid namespace"]);
}
