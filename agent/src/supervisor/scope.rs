//! Tells the kernel which processes are targets.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::unistd::Pid;

use super::target::pid_of;
use crate::{
    kernel::Kernel,
    select::{self, Cgroup},
};

/// With `--all`, exec and fork find the processes; a listing this often catches any that they missed.
const LISTING: Duration = Duration::from_secs(30);

pub struct Scope {
    cgroups: Vec<Cgroup>,
    /// With `--all`, when the processes are next listed.
    next_listing: Option<Instant>,
}

impl Scope {
    pub fn new(cgroups: Vec<Cgroup>, all: bool) -> Self {
        Self {
            cgroups,
            next_listing: all.then(Instant::now),
        }
    }

    /// Whether a process can become a target other than by descent.
    pub fn is_open(&self) -> bool {
        self.next_listing.is_some() || !self.cgroups.is_empty()
    }

    /// Catches what no event tells of: moves between cgroups.
    pub fn rescan(&mut self, kernel: &Kernel) -> Result<()> {
        if let Some(next) = self
            .next_listing
            .as_mut()
            .filter(|next| **next <= Instant::now())
        {
            *next = Instant::now() + LISTING;
            kernel.adopt(&select::all_pids()?, true)?;
        }
        let mut members = HashSet::new();
        // Listed first, so that a process born in a cgroup meanwhile is not taken to have left it.
        let before = kernel.processes();
        for (index, cgroup) in (0..).zip(&self.cgroups) {
            if let Some(directory) = cgroup.directory() {
                // It can be removed again at any moment.
                let _ = kernel.set_cgroup(index, &directory);
            }
            cgroup.add_members(&mut members);
        }
        members.remove(&Pid::this());
        for facts in before.iter().filter(|facts| facts.pid != 0) {
            let member = members.remove(&pid_of(facts));
            if !member && (facts.by_descent == 0 || !select::exists(pid_of(facts))) {
                kernel.release(facts);
            }
        }
        if !members.is_empty() {
            kernel.adopt(&Vec::from_iter(members), false)?;
        }
        Ok(())
    }
}
