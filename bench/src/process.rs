//! Child processes, and the cores that they run on.

use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// A child that dies when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let child = command.spawn();
        Ok(Self(
            child.with_context(|| format!("cannot run {program}"))?,
        ))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }

    /// User and system time, of all threads. Kernel programs run in the latter.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.pid())?.now()?.into())
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, label: &str) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"))
            .context("the process has ended")?;
        Ok(kibibytes.trim().parse::<u64>()? * 1024)
    }

    pub fn terminate(&mut self) -> Result<ExitStatus> {
        kill(self.pid(), Signal::SIGTERM)?;
        Ok(self.0.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// One core that the servers share, and the rest for the load, the agent and the sink.
pub struct Cores {
    servers: CpuSet,
    others: CpuSet,
}

const THIS_THREAD: Pid = Pid::from_raw(0);

impl Cores {
    /// Moves this thread, and so all that it starts, off the servers' core.
    pub fn divide() -> Result<Self> {
        let mut others = sched_getaffinity(THIS_THREAD)?;
        let allowed: Vec<_> = (0..CpuSet::count())
            .filter(|&core| others.is_set(core) == Ok(true))
            .collect();
        ensure!(allowed.len() >= 2, "the benchmark needs two cores");
        let last = allowed[allowed.len() - 1];
        let mut servers = CpuSet::new();
        servers.set(last)?;
        others.unset(last)?;
        sched_setaffinity(THIS_THREAD, &others)?;
        Ok(Self { servers, others })
    }

    /// A process that `work` starts stays on the servers' core.
    pub fn on_servers_core<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        sched_setaffinity(THIS_THREAD, &self.servers)?;
        let result = work();
        sched_setaffinity(THIS_THREAD, &self.others)?;
        Ok(result)
    }
}
