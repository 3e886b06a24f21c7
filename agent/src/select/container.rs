//! The id of a process's container, from the name that its runtime gave its cgroup.

use nix::unistd::Pid;
use procfs::process::Process;

pub fn container_id(pid: Pid) -> Option<String> {
    let cgroups = Process::new(pid.as_raw()).ok()?.cgroups().ok()?;
    // The v2 hierarchy is listed last; on a hybrid host a runtime may use only the others.
    let mut paths = cgroups.0.iter().rev().map(|cgroup| &cgroup.pathname);
    paths.find_map(|path| id_in(path)).map(str::to_owned)
}

/// Runtimes use the bare id, `RUNTIME-ID.scope` or `SLICE:RUNTIME:ID`. Where containers nest, the innermost counts.
fn id_in(path: &str) -> Option<&str> {
    path.rsplit('/').find_map(|name| {
        let id = name.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        // CRI-O and Podman put a container's monitor, which runs outside it, in `RUNTIME-conmon-ID.scope`.
        let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_id && !name.contains("conmon-")).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::id_in;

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
            assert_eq!(id_in(&path), Some(ID), "{path}");
        }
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
