//! The cgroup v2 hierarchy, as the agent's mounts and its cgroup namespace show it.
//!
//! `/proc` gives every cgroup from the root of the reader's namespace, with `..` for each step above that. So an agent
//! in a container sees the host's mount as rooted at `/../..`, and is never told the names on the way down to itself.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use nix::unistd::Pid;
use procfs::{ProcResult, process::Process};

pub struct Mount {
    point: PathBuf,
    /// The cgroup at `point`, as `/proc` gives it.
    root: PathBuf,
    /// In a mount from above the agent's cgroup namespace, the way from `point` down to that namespace's root.
    to_namespace: Option<PathBuf>,
}

impl Mount {
    pub fn all() -> ProcResult<Vec<Self>> {
        let mounts = Process::myself()?.mountinfo()?.into_iter();
        let mounts = mounts.filter(|mount| mount.fs_type == "cgroup2");
        Ok(Vec::from_iter(mounts.map(|mount| Self {
            to_namespace: find_namespace(&mount.mount_point, Path::new(&mount.root)),
            point: mount.mount_point,
            root: mount.root.into(),
        })))
    }

    /// The way from this mount's root to a cgroup that `/proc` shows the agent as `shown`, if the mount holds it.
    pub fn way_to(&self, shown: &Path) -> Option<PathBuf> {
        match &self.to_namespace {
            Some(start) => follow(start, shown),
            None => follow(Path::new(""), shown.strip_prefix(&self.root).ok()?),
        }
    }

    pub fn directory(&self, shown: &Path) -> Option<PathBuf> {
        Some(self.point.join(self.way_to(shown)?))
    }

    /// How `/proc` shows that cgroup outside the agent's namespace, where this mount was made.
    pub fn shown_outside(&self, shown: &Path) -> Option<PathBuf> {
        Some(Path::new("/").join(follow(self.to_namespace.as_ref()?, shown)?))
    }

    /// The directory of a cgroup as `/proc` shows it outside the agent's namespace, where this mount was made.
    pub fn directory_from_outside(&self, shown: &Path) -> Option<PathBuf> {
        self.to_namespace.as_ref()?;
        Some(self.point.join(follow(Path::new(""), shown)?))
    }
}

/// Takes `steps` from the relative path `start`, unless they climb out of it.
fn follow(start: &Path, steps: &Path) -> Option<PathBuf> {
    let mut place = start.to_owned();
    for step in steps.components() {
        match step {
            Component::Normal(name) => place.push(name),
            Component::ParentDir if !place.pop() => return None,
            _ => {}
        }
    }
    Some(place)
}

/// Of the cgroups as many levels down as `root` has `..`, the one under which the agent finds itself.
fn find_namespace(point: &Path, root: &Path) -> Option<PathBuf> {
    let steps = || root.components().skip(1);
    if steps().next().is_none() || steps().any(|step| step != Component::ParentDir) {
        return None;
    }
    let own = Process::myself().ok()?.cgroups().ok()?.0;
    let own = own.into_iter().find(|cgroup| cgroup.hierarchy == 0)?;
    let own = follow(Path::new(""), Path::new(&own.pathname))?;
    let level = steps().fold(vec![point.to_owned()], |level, _| {
        level.iter().flat_map(|cgroup| children(cgroup)).collect()
    });
    let has_agent = |cgroup: &PathBuf| members(&cgroup.join(&own)).contains(&Pid::this());
    let found = level.into_iter().find(has_agent)?;
    Some(found.strip_prefix(point).ok()?.to_owned())
}

/// Cgroups come and go; one that cannot be read has no children, and no members.
pub fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// A process outside the agent's pid namespace is listed as 0.
pub fn members(cgroup: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    listed
        .lines()
        .filter_map(|line| line.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(root: &str, to_namespace: Option<&str>, shown: &str) -> Option<PathBuf> {
        let mount = Mount {
            point: "/mnt".into(),
            root: root.into(),
            to_namespace: to_namespace.map(PathBuf::from),
        };
        mount.directory(Path::new(shown))
    }

    #[test]
    fn a_cgroup_is_found_only_in_a_mount_that_holds_it() {
        let found = |path: &str| Some(PathBuf::from(path));
        assert_eq!(directory("/", None, "/a/b/"), found("/mnt/a/b"));
        assert_eq!(directory("/a", None, "/a/b"), found("/mnt/b"));
        assert_eq!(directory("/../a", None, "/../a/b"), found("/mnt/b"));
        assert_eq!(directory("/../..", Some("a/b"), "/../c"), found("/mnt/a/c"));
        assert_eq!(directory("/a", None, "/ab"), None);
        assert_eq!(directory("/", None, "/../a"), None);
        assert_eq!(directory("/..", Some("a"), "/../../b"), None);
    }
}
