//! A cgroup v2 directory, and the processes in or below it.

use std::{
    collections::HashSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use nix::{
    sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs},
    unistd::Pid,
};

use super::hierarchy::{self, Mount};
use crate::text::printable;

const OUTSIDER: Pid = Pid::from_raw(0);

#[derive(Clone)]
pub struct Cgroup {
    given: PathBuf,
    path: PathBuf,
}

impl Cgroup {
    /// Takes a full path, or a cgroup as `/proc/PID/cgroup` shows it, with or without its `0::`.
    pub fn find(given: &Path) -> Result<Self> {
        let text = given.to_string_lossy();
        let text = text.trim();
        let shown = printable(text);
        let named = Path::new(text.strip_prefix("0::").unwrap_or(text));
        let mounts = Mount::all()?;
        let rooted = Path::new("/").join(named);
        let mounted = mounts.iter().filter_map(|mount| mount.directory(&rooted));
        let from_outside =
            (mounts.iter()).filter_map(|mount| mount.directory_from_outside(&rooted));
        let kind = |path: &Path| statfs(path).ok().map(|found| found.filesystem_type());

        let mut candidates = std::iter::once(named.to_owned())
            .chain(mounted)
            .chain(from_outside);
        match candidates.find(|path| kind(path) == Some(CGROUP2_SUPER_MAGIC) && path.is_dir()) {
            _ if named.as_os_str().is_empty() => {
                bail!("the cgroup's path is empty; give a directory under the cgroup v2 mount")
            }
            Some(path) => {
                let cgroup = Self {
                    given: given.into(),
                    path,
                };
                if cgroup.members().contains(&OUTSIDER) {
                    log::warn!(
                        "cgroup {shown} has processes outside kernspan's pid namespace, which cannot be traced; run kernspan in the host's"
                    );
                }
                Ok(cgroup)
            }
            None if kind(named) == Some(CGROUP_SUPER_MAGIC) => {
                bail!(
                    "{shown} is a cgroup v1 directory; give the path on the `0::` line of /proc/PID/cgroup"
                )
            }
            None if mounts.is_empty() => bail!(
                "cannot find cgroup {shown}: cgroup v2 is not mounted; mount it, or use --pid"
            ),
            None if rooted.starts_with("/..") => bail!(
                "cannot find cgroup {shown}, which is outside kernspan's cgroup namespace; check the name, and mount the host's /sys/fs/cgroup where kernspan runs"
            ),
            None => bail!(
                "no such cgroup: {shown}; give a cgroup v2 directory, or the path on the `0::` line of /proc/PID/cgroup"
            ),
        }
    }

    pub fn was_given_as(&self, path: &Path) -> bool {
        self.given == path
    }

    /// The kernel's id for the cgroup that now has this name, which is the number of its directory.
    pub fn id(&self) -> Option<u64> {
        Some(self.path.metadata().ok()?.ino())
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> + use<> {
        self.members().into_iter().filter(|&pid| pid != OUTSIDER)
    }

    fn members(&self) -> HashSet<Pid> {
        let (mut members, mut directories) = (HashSet::new(), vec![self.path.clone()]);
        while let Some(directory) = directories.pop() {
            members.extend(hierarchy::members(&directory));
            directories.extend(hierarchy::children(&directory));
        }
        members
    }
}
