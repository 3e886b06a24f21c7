//! Tells the kernel which processes are targets.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use kernspan_common::scope::{MAX_CGROUPS, Order, Switches};
use nix::unistd::Pid;

use super::Options;
use crate::{
    join::Detail,
    kernel::Kernel,
    select::{self, Cgroup},
};

/// The targets that the options name, found to exist.
#[derive(Clone, Default)]
pub struct Scope {
    pids: Vec<Pid>,
    cgroups: Vec<Cgroup>,
    /// As the kernel has them.
    cgroup_ids: HashSet<u64>,
    all: bool,
    fold: bool,
}

impl Scope {
    /// Fails for what is the user's to correct. A target that `old` has may since have ended.
    pub fn find(options: &Options, old: &Self) -> Result<Self> {
        let mut new_pids = options.pids.iter().filter(|pid| !old.pids.contains(pid));
        new_pids.try_for_each(|&pid| select::check_pid(pid))?;
        ensure!(
            options.cgroups.len() <= MAX_CGROUPS as usize,
            "more than {MAX_CGROUPS} cgroups were given; give one above them"
        );
        let cgroups = options.cgroups.iter().map(|path| {
            let known = old.cgroups.iter().find(|cgroup| cgroup.was_given_as(path));
            known.cloned().map_or_else(|| Cgroup::find(path), Ok)
        });
        Ok(Self {
            pids: options.pids.clone(),
            cgroups: cgroups.collect::<Result<_>>()?,
            cgroup_ids: HashSet::new(),
            all: options.all,
            fold: options.detail == Detail::Folded,
        })
    }

    /// Whether a process can become a target other than by descent.
    pub fn is_open(&self) -> bool {
        self.all || !self.cgroups.is_empty()
    }

    /// Puts this in the place of `old`. A process that both cover is traced throughout.
    pub fn replace(&mut self, old: &Self, command: Option<Pid>, kernel: &Kernel) -> Result<()> {
        let (kept, added): (Vec<_>, Vec<_>) =
            self.pids.iter().partition(|pid| old.pids.contains(pid));
        give_order(kernel, Order::ADOPT, &added, &[])?;

        self.cgroup_ids = self.cgroups.iter().filter_map(Cgroup::id).collect();
        kernel.set_cgroups(&self.cgroup_ids)?;
        kernel.set_switches(Switches {
            fold: self.fold.into(),
            all: self.all.into(),
            cgroups: (!self.cgroups.is_empty()).into(),
        })?;

        let removed = old.pids.iter().filter(|pid| !self.pids.contains(pid));
        let spared = [kept, added, Vec::from_iter(command)].concat();
        give_order(
            kernel,
            Order::DISOWN,
            &Vec::from_iter(removed.copied()),
            &spared,
        )?;
        kernel.survey([])
    }

    /// Restarting a service removes its cgroup, and makes another of that name.
    pub fn follow_cgroups(&mut self, kernel: &Kernel) -> Result<()> {
        let ids = self.cgroups.iter().filter_map(Cgroup::id).collect();
        if ids != self.cgroup_ids {
            self.cgroup_ids = ids;
            kernel.set_cgroups(&self.cgroup_ids)?;
            kernel.survey([])?;
        }
        Ok(())
    }
}

/// Gives `order` for `roots` and their descendants, but for `spared` and theirs.
///
/// The kernel follows a target's forks. A child forked between a listing and its parent's order is in the next
/// listing; a few rounds catch all but a fork bomb's.
fn give_order(kernel: &Kernel, order: Order, roots: &[Pid], spared: &[Pid]) -> Result<()> {
    let mut done = HashSet::new();
    for _ in 0..if roots.is_empty() { 0 } else { 4 } {
        let mut pids = select::with_descendants(roots)?;
        if !spared.is_empty() {
            done.extend(select::with_descendants(spared)?);
        }
        pids.retain(|&pid| done.insert(pid));
        if pids.is_empty() {
            break;
        }
        kernel.survey(pids.into_iter().map(|pid| (pid, order)))?;
    }
    Ok(())
}
