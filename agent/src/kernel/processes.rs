//! The kernel's table of targets: what goes into it, and what is in it.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::programs::{BtfTracePoint, Iter};
use kernspan_common::{
    process::Facts,
    scope::{Order, Switches},
};
use nix::unistd::Pid;
use tokio::io::{Interest, unix::AsyncFd};

use super::{Kernel, Plain, load, program};

impl Kernel {
    /// Starts following fork, exec, exit and moves between cgroups.
    pub fn follow_processes(&self) -> Result<()> {
        // With no switch on, this only shows the programs which process is the agent.
        self.survey([])?;
        for hook in load::PROCESS_HOOKS {
            program::<BtfTracePoint>(&mut self.loaded.lock().programs, hook)?
                .attach()
                .with_context(|| format!("cannot attach to {hook}"))?;
        }
        Ok(())
    }

    /// For the processes that exist, this takes effect at the next survey.
    pub fn set_switches(&self, switches: Switches) -> Result<()> {
        Ok(self.loaded.lock().switches.set(0, Plain(switches), 0)?)
    }

    /// Sets the ids of the target cgroups. One that stays is a target throughout.
    pub fn set_cgroups(&self, ids: &HashSet<u64>) -> Result<()> {
        let cgroups = &mut self.loaded.lock().cgroups;
        let old: HashSet<u64> = cgroups.keys().collect::<Result<_, _>>()?;
        ids.difference(&old)
            .try_for_each(|id| cgroups.insert(id, 1, 0))
            .and_then(|()| old.difference(ids).try_for_each(|id| cgroups.remove(id)))
            .context("cannot hand a cgroup to the kernel")
    }

    /// Has a program go through every task, to carry out `orders` and bring the table up to date.
    pub fn survey(&self, orders: impl IntoIterator<Item = (Pid, Order)>) -> Result<()> {
        let loaded = &mut *self.loaded.lock();
        let mut given = Vec::new();
        let outcome = (|| {
            for (pid, order) in orders {
                given.push(pid.as_raw().cast_unsigned());
                loaded
                    .orders
                    .insert(pid.as_raw().cast_unsigned(), Plain(order), 0)
                    .context("there are too many targets; name fewer")?;
            }
            run_over_tasks(program(&mut loaded.programs, "survey")?)
        })();
        given.iter().for_each(|pid| _ = loaded.orders.remove(pid));
        outcome
    }

    /// Stops tracing a process, unless it has been replaced since `facts`.
    pub fn release(&self, facts: &Facts) {
        if self.is_current(facts) {
            let _ = self.loaded.lock().processes.remove(&facts.global_pid);
        }
        self.remove_reader(facts.id);
    }

    /// Whether the process is still a target, and has not exec'd.
    pub fn is_current(&self, facts: &Facts) -> bool {
        self.current(facts).is_some()
    }

    /// The process's facts as they are now, if it is still current.
    pub fn current(&self, facts: &Facts) -> Option<Facts> {
        let process = self.loaded.lock().processes.get(&facts.global_pid, 0);
        Some(process.ok()?.0.facts).filter(|current| current.id == facts.id)
    }

    /// The present targets. One may be listed twice if another exits meanwhile.
    pub fn processes(&self) -> Vec<Facts> {
        let loaded = self.loaded.lock();
        let all = loaded.processes.iter().flatten();
        // An entry gets its id last.
        all.map(|(_, process)| process.0.facts)
            .filter(|facts| facts.id.bits() != 0)
            .collect()
    }

    /// Readable when [`Self::next_event`] has something.
    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
    pub fn event_signal(&self) -> io::Result<AsyncFd<OwnedFd>> {
        let descriptor = self.loaded.lock().events.as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same.
        Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
    }

    pub fn next_event(&self) -> Option<Facts> {
        bytemuck::try_pod_read_unaligned(&self.loaded.lock().events.next()?).ok()
    }
}

fn run_over_tasks(iterator: &mut Iter) -> Result<()> {
    let link = iterator.attach()?;
    let mut tasks = iterator.take_link(link)?.into_file()?;
    // The program writes nothing, and the kernel breaks off a long silent read.
    while let Err(error) = io::copy(&mut tasks, &mut io::sink()) {
        if error.kind() != io::ErrorKind::WouldBlock {
            return Err(error).context("cannot list the kernel's tasks");
        }
    }
    Ok(())
}
