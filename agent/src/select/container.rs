//! The id of a process's container, from the name that its runtime gave its cgroup.

use std::{path::Path, sync::LazyLock};

use nix::unistd::Pid;
use procfs::process::Process;

use super::hierarchy::Mount;

static MOUNTS: LazyLock<Vec<Mount>> = LazyLock::new(|| Mount::all().unwrap_or_default());

pub fn container_id(pid: Pid) -> Option<String> {
    let cgroups = Process::new(pid.as_raw()).ok()?.cgroups().ok()?.0;
    // The agent's cgroup namespace hides the names above its root, which a mount from further up gives back.
    let unified = cgroups.iter().filter(|cgroup| cgroup.hierarchy == 0);
    let whole = unified.flat_map(|cgroup| {
        let ways = (MOUNTS.iter()).filter_map(|mount| mount.way_to(Path::new(&cgroup.pathname)));
        ways.map(|way| way.to_string_lossy().into_owned())
    });
    let shown = cgroups.iter().map(|cgroup| cgroup.pathname.clone());
    innermost(&Vec::from_iter(shown.chain(whole))).map(str::to_owned)
}

/// On a hybrid host a runtime may leave some hierarchies alone, so the path through the most containers counts.
fn innermost(paths: &[String]) -> Option<&str> {
    let nestings = paths.iter().map(|path| ids_in(path));
    nestings.max_by_key(Vec::len)?.pop()
}

/// Outermost first. Runtimes use the bare id, `RUNTIME-ID`, `RUNTIME-ID.scope` or `SLICE:RUNTIME:ID`.
fn ids_in(path: &str) -> Vec<&str> {
    // CRI-O and Podman put a container's monitor, which runs outside it, in `RUNTIME-conmon-ID.scope`.
    let names = path.split('/').filter(|name| !name.contains("conmon-"));
    let ends = names.filter_map(|name| name.trim_end_matches(".scope").rsplit(['-', ':']).next());
    ends.filter(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::innermost;

    fn id_in(path: &str) -> Option<String> {
        innermost(&[path.to_owned()]).map(str::to_owned)
    }

    const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

    #[test]
    fn each_runtimes_layout_gives_the_id() {
        let outer = "f".repeat(64);
        for path in [
            format!("/docker/{ID}"),
            format!("/system.slice/docker-{ID}.scope"),
            format!("/kubepods/burstable/pod12345678-1234-1234-1234-123456789abc/{ID}"),
            format!("/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{ID}.scope"),
            format!("/system.slice/containerd.service/kubepods-pod1_2.slice:cri-containerd:{ID}"),
            format!("/kubepods.slice/kubepods-pod1_2.slice/crio-{ID}.scope"),
            format!("/machine.slice/libpod-{ID}.scope/container"),
            format!("/../../docker-{outer}.scope/kubelet.slice/cri-containerd-{ID}.scope"),
        ] {
            assert_eq!(id_in(&path).as_deref(), Some(ID), "{path}");
        }
    }

    #[test]
    fn a_hierarchy_that_the_inner_runtime_left_alone_does_not_hide_its_container() {
        let outer = format!("/docker/{}", "f".repeat(64));
        let paths = [format!("{outer}/docker/{ID}"), "/".into(), outer];
        assert_eq!(innermost(&paths), Some(ID));
    }

    #[test]
    fn a_service_or_a_containers_monitor_has_none() {
        for path in [
            "/",
            "/system.slice/docker.service",
            &format!("/machine.slice/libpod-conmon-{ID}.scope"),
            &format!("/docker/{ID}0"),
        ] {
            assert_eq!(id_in(path), None, "{path}");
        }
    }
}
