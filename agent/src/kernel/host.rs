//! What this host, and the agent's place on it, allow. Cheap, and loads no program.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::KernelVersion;
use procfs::process::Process;

use self::Verdict::{Failure, Warning};
use super::btf::BTF_PATH;
use crate::text::printable;

const LOCKDOWN: &str = "/sys/kernel/security/lockdown";
const UPROBE_SOURCE: &str = "/sys/bus/event_source/devices/uprobe/type";
const OLDEST_TESTED: (u8, u8) = (6, 1);
/// The kernel's `PROC_USER_INIT_INO`.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

// Bits of a capability set, from `linux/capability.h`.
const CAP_SYS_PTRACE: u64 = 1 << 19;
const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Ok,
    /// Some targets or options will not work, or may not.
    Warning,
    /// Nothing can be traced.
    Failure,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub name: &'static str,
    pub verdict: Verdict,
    /// What was found and, for a problem, the mend.
    pub detail: String,
}

pub fn checks() -> Vec<Check> {
    Host::observe().judge()
}

type Finding = (Verdict, String);

struct Host {
    machine: String,
    release: String,
    sys_mounted: bool,
    btf: bool,
    /// The effective set; `None` without `/proc`.
    capabilities: Option<u64>,
    initial_user_namespace: bool,
    /// Every mode, with the one in force in brackets.
    lockdown: Option<String>,
    uprobes: bool,
    cgroup2: Option<PathBuf>,
}

impl Host {
    fn observe() -> Self {
        let uname = nix::sys::utsname::uname().ok();
        let [machine, release] = uname
            .map(|uname| [uname.machine(), uname.release()].map(|s| s.display().to_string()))
            .unwrap_or_default();
        let agent = Process::myself().ok();
        let status = agent.as_ref().and_then(|agent| agent.status().ok());
        let mounts = agent.and_then(|agent| agent.mountinfo().ok());
        let mut mounts = mounts.into_iter().flatten();
        // A kernel without user namespaces has no such file.
        let namespace = fs::metadata("/proc/self/ns/user").ok();
        Self {
            machine,
            release,
            sys_mounted: Path::new("/sys/kernel").exists(),
            btf: Path::new(BTF_PATH).exists(),
            capabilities: status.map(|status| status.capeff),
            initial_user_namespace: namespace.is_none_or(|ns| ns.ino() == INITIAL_USER_NAMESPACE),
            lockdown: fs::read_to_string(LOCKDOWN).ok(),
            uprobes: Path::new(UPROBE_SOURCE).exists(),
            cgroup2: mounts.find_map(|m| (m.fs_type == "cgroup2").then_some(m.mount_point)),
        }
    }

    fn judge(&self) -> Vec<Check> {
        let findings = [
            ("architecture", self.architecture()),
            ("kernel", self.kernel()),
            ("BTF", self.btf()),
            ("privileges", self.privileges()),
            ("lockdown", self.lockdown()),
            ("uprobes", self.uprobes()),
            ("cgroup v2", self.cgroup2()),
        ];
        let checks = findings.map(|(name, (verdict, detail))| Check {
            name,
            verdict,
            detail: printable(&detail),
        });
        checks.into()
    }

    fn architecture(&self) -> Finding {
        match self.machine.as_str() {
            "x86_64" => (Verdict::Ok, "x86-64".into()),
            other => (Failure, format!("{other}; run kernspan on an x86-64 host")),
        }
    }

    /// Never a failure: vendors backport, so only loading the programs can tell.
    fn kernel(&self) -> Finding {
        let (release, (major, minor)) = (&self.release, OLDEST_TESTED);
        match release.parse::<KernelVersion>() {
            Ok(version) if (version.major, version.minor) < OLDEST_TESTED => (
                Warning,
                format!(
                    "Linux {release} is older than {major}.{minor}, the oldest tested; \
                     upgrade it if the programs fail to load"
                ),
            ),
            _ => (Verdict::Ok, format!("Linux {release}")),
        }
    }

    fn btf(&self) -> Finding {
        match self.btf {
            true => (Verdict::Ok, BTF_PATH.into()),
            false => (Failure, self.absent(BTF_PATH, "CONFIG_DEBUG_INFO_BTF")),
        }
    }

    fn privileges(&self) -> Finding {
        let Some(held) = self.capabilities else {
            let detail = "/proc/self/status cannot be read; mount this pid namespace's /proc";
            return (Failure, detail.into());
        };
        if !self.initial_user_namespace {
            let detail = "in a user namespace, whose capabilities do not count for BPF; \
                          run as the host's root, not in a rootless or remapped container";
            return (Failure, detail.into());
        }
        let lacks = |capabilities| held & capabilities != capabilities;
        let mend = "run as root, or grant CAP_SYS_ADMIN and CAP_SYS_PTRACE";
        if lacks(CAP_SYS_ADMIN) && lacks(CAP_BPF | CAP_PERFMON) {
            let cause = "loading BPF programs needs CAP_SYS_ADMIN, or CAP_BPF and CAP_PERFMON";
            return (Failure, format!("{cause}; {mend}"));
        }
        let limits = [
            (CAP_SYS_ADMIN, "no CAP_SYS_ADMIN, which Go's uprobes need"),
            (
                CAP_SYS_PTRACE,
                "no CAP_SYS_PTRACE, which other users' processes need",
            ),
        ];
        let limits: Vec<_> = limits
            .into_iter()
            .filter_map(|(capability, limit)| lacks(capability).then_some(limit))
            .collect();
        match limits.is_empty() {
            true => (Verdict::Ok, "CAP_SYS_ADMIN and CAP_SYS_PTRACE".into()),
            false => (Warning, format!("{}; {mend}", limits.join("; "))),
        }
    }

    /// Of BPF, `integrity` forbids only writing to user memory; `confidentiality` also withholds
    /// `bpf_probe_read_kernel`. See `enum lockdown_reason` in `linux/security.h`.
    fn lockdown(&self) -> Finding {
        let modes = self.lockdown.as_deref().unwrap_or_default();
        match modes.split(['[', ']']).nth(1) {
            Some("confidentiality") => {
                let detail = "confidentiality, which forbids BPF to read kernel memory; \
                              boot with lockdown=integrity";
                (Failure, detail.into())
            }
            Some(mode) => (Verdict::Ok, mode.into()),
            None => (Verdict::Ok, format!("none shown: no {LOCKDOWN}")),
        }
    }

    fn uprobes(&self) -> Finding {
        if self.uprobes {
            return (Verdict::Ok, "available".into());
        }
        let absent = self.absent(UPROBE_SOURCE, "CONFIG_UPROBE_EVENTS");
        (Warning, format!("Go cannot be traced: {absent}"))
    }

    fn cgroup2(&self) -> Finding {
        match &self.cgroup2 {
            Some(root) => (Verdict::Ok, root.display().to_string()),
            None => {
                let detail = "not mounted, so --cgroup cannot work; `mount -t cgroup2 none DIR`";
                (Warning, detail.into())
            }
        }
    }

    /// Why `path` under `/sys` is not there, given the kernel option that makes it.
    fn absent(&self, path: &str, option: &str) -> String {
        match self.sys_mounted {
            true => format!("no {path}; use a kernel built with {option}=y"),
            false => format!("no {path}; mount sysfs at /sys"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asserts that `change` gives a sound host one problem, `verdict`, which `says` something.
    #[track_caller]
    fn assert_problem(change: impl FnOnce(&mut Host), verdict: Verdict, says: &str) {
        let found = problems(change);
        let [problem] = &found[..] else {
            panic!("not one problem: {found:?}");
        };
        assert_eq!(problem.verdict, verdict);
        assert!(problem.detail.contains(says), "{problem:?}");
    }

    fn problems(change: impl FnOnce(&mut Host)) -> Vec<Check> {
        let mut host = Host {
            machine: "x86_64".into(),
            release: "6.1.0-59-amd64".into(),
            sys_mounted: true,
            btf: true,
            capabilities: Some(CAP_SYS_ADMIN | CAP_SYS_PTRACE),
            initial_user_namespace: true,
            lockdown: None,
            uprobes: true,
            cgroup2: Some("/sys/fs/cgroup".into()),
        };
        change(&mut host);
        let mut checks = host.judge();
        checks.retain(|check| check.verdict != Verdict::Ok);
        checks
    }

    #[test]
    fn another_architecture_fails() {
        assert_problem(|host| host.machine = "aarch64".into(), Failure, "x86-64");
    }

    #[test]
    fn an_old_kernel_only_warns_and_releases_compare_as_numbers() {
        let rhel = "5.14.0-503.el9.x86_64";
        assert_problem(|host| host.release = rhel.into(), Warning, "older than 6.1");
        for release in ["6.12.3+", "7.0.0-rc1", "10.0.1"] {
            assert_eq!(problems(|host| host.release = release.into()), []);
        }
    }

    #[test]
    fn missing_btf_blames_the_kernel_only_if_sysfs_is_there() {
        assert_problem(|host| host.btf = false, Failure, "CONFIG_DEBUG_INFO_BTF");
        let no_sysfs = |host: &mut Host| (host.btf, host.sys_mounted) = (false, false);
        assert_problem(no_sysfs, Failure, "mount sysfs");
    }

    #[test]
    fn each_missing_capability_says_what_it_costs() {
        for (held, verdict, says) in [
            (0, Failure, "run as root"),
            (CAP_BPF | CAP_SYS_PTRACE, Failure, "CAP_PERFMON"),
            (CAP_BPF | CAP_PERFMON | CAP_SYS_PTRACE, Warning, "uprobes"),
            (CAP_SYS_ADMIN, Warning, "other users"),
        ] {
            assert_problem(|host| host.capabilities = Some(held), verdict, says);
        }
        assert_problem(|host| host.capabilities = None, Failure, "/proc");
    }

    #[test]
    fn root_in_a_user_namespace_fails() {
        let rootless = |host: &mut Host| host.initial_user_namespace = false;
        assert_problem(rootless, Failure, "user namespace");
    }

    #[test]
    fn only_confidentiality_lockdown_fails() {
        let mode = |modes: &'static str| move |host: &mut Host| host.lockdown = Some(modes.into());
        assert_eq!(problems(mode("[none] integrity confidentiality\n")), []);
        assert_eq!(problems(mode("none [integrity] confidentiality\n")), []);
        let strictest = mode("none integrity [confidentiality]\n");
        assert_problem(strictest, Failure, "lockdown=integrity");
    }

    #[test]
    fn what_only_some_targets_need_is_a_warning() {
        assert_problem(|host| host.uprobes = false, Warning, "CONFIG_UPROBE_EVENTS");
        assert_problem(|host| host.cgroup2 = None, Warning, "--cgroup");
    }
}
