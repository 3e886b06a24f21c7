//! Which of the targets are traced: rules on a process's executable, service and cgroup.

use std::{
    fmt,
    path::Path,
    str::FromStr,
    sync::{LazyLock, Once},
};

use clap::ValueEnum;
use glob::Pattern;
use nix::unistd::Pid;
use procfs::process::Process;

use super::hierarchy::Mount;
use crate::text::printable;

/// Where cgroup v2 is usually mounted, on a hybrid host and on any other.
const CGROUP_MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Filter {
    /// Trace only the targets that match exe=GLOB, service=GLOB or cgroup=GLOB; one rule of each kind given must
    /// match (may be repeated)
    #[arg(long, value_name = "KIND=GLOB")]
    include: Vec<Rule>,

    /// Leave out the targets that match exe=GLOB, service=GLOB or cgroup=GLOB (may be repeated)
    #[arg(long, value_name = "KIND=GLOB")]
    exclude: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Exe,
    Cgroup,
    Service,
}

#[derive(Clone, Debug)]
pub struct Rule {
    kind: Kind,
    glob: Pattern,
    /// Where the path of an executable leads: `/proc` shows no symbolic link.
    resolved: Option<String>,
}

/// What is known of a process. No rule is held against what is not.
#[derive(Debug, Default)]
pub struct Candidate<'a> {
    pub exe: Option<&'a str>,
    /// As on the `0::` line of `/proc/PID/cgroup`.
    pub cgroup: Option<&'a str>,
    /// As the host has that, if the agent is in a cgroup namespace.
    pub hosts_cgroup: Option<&'a str>,
    pub service: Option<&'a str>,
}

/// Why a process is left out.
#[derive(Debug, thiserror::Error)]
pub enum Exclusion {
    #[error("it is excluded by {0}")]
    Excluded(Rule),
    #[error("it is excluded, as its {0} matches no include rule")]
    NotIncluded(Kind),
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// Judges a running process, or one that is about to run `executable`.
    pub fn check_process(
        &self,
        pid: Pid,
        executable: Option<&Path>,
        service: Option<&str>,
    ) -> Result<(), Exclusion> {
        if self.is_empty() {
            return Ok(());
        }
        let process = Process::new(pid.as_raw()).ok();
        let exe = match executable {
            Some(path) => path.canonicalize().ok(),
            None => process.as_ref().and_then(|process| process.exe().ok()),
        };
        let exe = exe.as_deref().map(Path::to_string_lossy);
        let cgroups = process.and_then(|process| process.cgroups().ok());
        let cgroup = cgroups.map(|cgroups| {
            let v2 = cgroups.into_iter().find(|cgroup| cgroup.hierarchy == 0);
            // The line is missing until v2 is first mounted, and all processes are in its root.
            v2.map_or("/".into(), |cgroup| cgroup.pathname)
        });
        let hosts_cgroup = cgroup
            .as_deref()
            .and_then(|cgroup| self.as_the_host_shows(cgroup));
        self.check(&Candidate {
            hosts_cgroup: hosts_cgroup.as_deref(),
            exe: exe.as_deref().map(|exe| exe.trim_end_matches(" (deleted)")),
            cgroup: cgroup.as_deref(),
            service,
        })
    }

    fn as_the_host_shows(&self, cgroup: &str) -> Option<String> {
        static MOUNTS: LazyLock<Vec<Mount>> = LazyLock::new(|| Mount::all().unwrap_or_default());
        static WARNING: Once = Once::new();
        let mut rules = self.include.iter().chain(&self.exclude);
        rules.find(|rule| rule.kind == Kind::Cgroup)?;
        let shown = MOUNTS
            .iter()
            .find_map(|mount| mount.shown_outside(Path::new(cgroup)));
        if shown.is_none() && cgroup.starts_with("/..") {
            WARNING.call_once(|| log::warn!("cgroup rules see only part of the names outside kernspan's cgroup namespace; mount the host's /sys/fs/cgroup where kernspan runs"));
        }
        Some(shown?.to_string_lossy().into_owned())
    }

    pub fn check(&self, candidate: &Candidate) -> Result<(), Exclusion> {
        let matches = |rule: &Rule| rule.matches(candidate);
        if let Some(rule) = self.exclude.iter().find(|rule| matches(rule) == Some(true)) {
            return Err(Exclusion::Excluded(rule.clone()));
        }
        Kind::value_variants().iter().try_for_each(|&kind| {
            let rules = self.include.iter().filter(|rule| rule.kind == kind);
            match rules.filter_map(matches).max() {
                Some(false) => Err(Exclusion::NotIncluded(kind)),
                Some(true) | None => Ok(()),
            }
        })
    }
}

impl Rule {
    /// A glob that starts with a slash is for a whole path. Any other may also match its last parts.
    fn matches(&self, candidate: &Candidate) -> Option<bool> {
        let fits = |path: &str| {
            let tails = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
            let mut forms = tails.chain([path]);
            // `*` crosses slashes, so `*sh*` would find a directory `share` in a longer tail.
            if self.glob.as_str().contains('/') {
                forms.any(|form| self.glob.matches(form))
            } else {
                self.glob.matches(path.rsplit('/').next().unwrap_or(path))
            }
        };
        Some(match self.kind {
            Kind::Exe => fits(candidate.exe?) || self.resolved.as_deref() == candidate.exe,
            Kind::Cgroup => {
                let names = [candidate.cgroup?]
                    .into_iter()
                    .chain(candidate.hosts_cgroup);
                // `/../pay` is beside the namespace's root, not below it.
                let above = |name| {
                    Path::new(name)
                        .ancestors()
                        .take_while(|above| !above.ends_with(".."))
                };
                names.flat_map(above).filter_map(Path::to_str).any(fits)
            }
            Kind::Service => self.glob.matches(candidate.service?),
        })
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "write exe=GLOB, service=GLOB or cgroup=GLOB";
        let (kind, glob) = text.split_once('=').ok_or(FORMS)?;
        let kind = Kind::from_str(kind.trim(), true).map_err(|_| FORMS)?;
        let glob = match (kind, glob.trim()) {
            (_, "") => return Err(format!("the glob is empty; {FORMS}")),
            (_, glob) if glob.contains(char::is_control) || is_list(glob) => {
                return Err(format!(
                    "these are several rules; give each by itself, and {FORMS}"
                ));
            }
            (_, glob) if glob.starts_with(['"', '\'']) => {
                return Err(format!("the quotes would be part of the glob; {FORMS}"));
            }
            (Kind::Cgroup, glob) => as_proc_shows_it(glob),
            (Kind::Exe, glob) => glob.trim_end_matches('/'),
            (Kind::Service, glob) => glob,
        };
        let path = Some(Path::new(glob)).filter(|path| kind == Kind::Exe && path.is_absolute());
        let resolved = path.and_then(|path| Some(path.canonicalize().ok()?.to_str()?.to_owned()));
        let glob = Pattern::new(glob)
            .map_err(|error| format!("{}; a glob has *, ? and [...]", error.msg))?;
        Ok(Self {
            kind,
            glob,
            resolved,
        })
    }
}

fn is_list(glob: &str) -> bool {
    let mut later = glob
        .split([',', ' ', ';'])
        .skip(1)
        .filter_map(|part| part.split_once('='));
    later.any(|(kind, _)| Kind::from_str(kind, true).is_ok())
}

fn as_proc_shows_it(cgroup: &str) -> &str {
    let cgroup = cgroup.strip_prefix("0::").unwrap_or(cgroup);
    let mut below_mounts = CGROUP_MOUNTS
        .iter()
        .filter_map(|mount| cgroup.strip_prefix(mount));
    let below = below_mounts.find(|rest| rest.is_empty() || rest.starts_with('/'));
    match below.unwrap_or(cgroup).trim_end_matches('/') {
        "" => "/",
        path => path,
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.kind, printable(self.glob.as_str()))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exe => "exe",
            Self::Cgroup => "cgroup",
            Self::Service => "service",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ORDERS: Candidate = Candidate {
        exe: Some("/usr/share/shop/bin/orders"),
        cgroup: Some(r"/system.slice/shop\x2dorders.service/workers"),
        hosts_cgroup: None,
        service: Some("shop/orders"),
    };

    fn filter(include: &[&str], exclude: &[&str]) -> Filter {
        let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Filter {
            include: parse(include),
            exclude: parse(exclude),
        }
    }

    #[test]
    fn a_rule_matches_a_name_a_path_or_a_cgroup_above() {
        for (rule, matches) in [
            ("exe=orders", true),
            (" EXE = ord?r[a-z] ", true),
            ("exe=/usr/*/orders", true),
            ("exe=bin/*", true),
            ("exe=orders/", true),
            ("exe=order", false),
            ("exe=*sh*", false),
            ("exe=/orders", false),
            ("service=shop*", true),
            ("service=orders", false),
            ("cgroup=/system.slice/", true),
            ("cgroup=0::/system.slice", true),
            ("cgroup=/sys/fs/cgroup/system.slice", true),
            ("cgroup=/sys/fs/cgroup/unified/", true),
            (r"cgroup=shop\x2dorders.service", true),
            ("cgroup=*.service", true),
            ("cgroup=/system", false),
            ("cgroup=/workers", false),
        ] {
            let admits = |filter: Filter| filter.check(&ORDERS).is_ok();
            assert_eq!(admits(filter(&[rule], &[])), matches, "{rule}");
            assert_eq!(admits(filter(&[], &[rule])), !matches, "{rule}");
        }
    }

    #[test]
    fn a_cgroup_beside_the_agents_namespace_goes_by_the_hosts_name_too() {
        let beside = Candidate {
            cgroup: Some("/../pay"),
            hosts_cgroup: Some("/shop/pay"),
            ..ORDERS
        };
        for (rule, matches) in [
            ("cgroup=/shop", true),
            ("cgroup=/../pay", true),
            ("cgroup=/pay", false),
        ] {
            assert_eq!(
                filter(&[rule], &[]).check(&beside).is_ok(),
                matches,
                "{rule}"
            );
        }
    }

    #[test]
    fn a_link_stands_for_the_executable_that_it_leads_to() {
        let own = std::env::current_exe().unwrap();
        let candidate = Candidate {
            exe: own.to_str(),
            ..ORDERS
        };
        assert!(
            filter(&[], &["exe=/proc/self/exe"])
                .check(&candidate)
                .is_err()
        );
        assert!(filter(&[], &["exe=/proc/self/exe"]).check(&ORDERS).is_ok());
    }

    #[test]
    fn one_include_of_each_kind_must_match_and_an_exclude_wins() {
        let why = |include, exclude| {
            let verdict = filter(include, exclude).check(&ORDERS);
            verdict.err().map(|why| why.to_string())
        };
        assert_eq!(why(&["exe=cart", "exe=orders", "service=*"], &[]), None);
        assert_eq!(
            why(&["exe=orders", "service=cart"], &[]).unwrap(),
            "it is excluded, as its service matches no include rule"
        );
        assert_eq!(
            why(&["exe=orders"], &["service=shop/*"]).unwrap(),
            "it is excluded by service=shop/*"
        );
    }

    #[test]
    fn a_process_is_traced_until_its_service_is_known() {
        let unnamed = Candidate {
            service: None,
            ..ORDERS
        };
        let filter = filter(&["service=cart"], &["service=*"]);
        assert!(filter.check(&unnamed).is_ok());
    }

    #[test]
    fn a_malformed_rule_says_how_to_write_one() {
        for rule in [
            "orders",
            "name=orders",
            "exe=",
            "exe=[a",
            "exe=a,EXE=b",
            "exe=a\nexe=b",
            "service=\"a\"",
        ] {
            let error = rule.parse::<Rule>().unwrap_err();
            assert!(error.to_lowercase().contains("glob"), "{rule}: {error}");
        }
    }
}
