//! Loads the kernel programs, attaches them, and speaks to them through their maps.

mod btf;
mod calls;
mod clock;
mod counters;
pub mod host;
mod load;
mod plain;
mod ring;
mod shapes;
mod uprobe;

use std::{
    fs::File,
    io,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, RawTracePointRunOptions, TestRun,
    maps::{Array, CgroupArray, HashMap, MapData, ProgramArray, RingBuf},
    programs::{
        BtfTracePoint, Iter, Program, ProgramError, RawTracePoint, tp_btf::BtfTracePointLink,
    },
};
use aya_log::EbpfLogger;
pub use calls::{Errno, Syscall};
pub use clock::{Clock, KernelTime, WallTime};
use kernspan_common::process::{Facts, Process, ProcessId, Reader};
pub use load::Settings;
use nix::unistd::Pid;
use parking_lot::Mutex;
pub use ring::Ring;
use tokio::io::{Interest, unix::AsyncFd};

pub use self::uprobe::Uprobe;
use self::{counters::Counters, plain::Plain, uprobe::Detacher};
use crate::account::Account;

/// The loaded programs. Dropping this, or the agent's death, detaches them all: nothing is pinned.
pub struct Kernel {
    /// Never held while waiting for a traced process or its files.
    loaded: Mutex<Loaded>,
    detacher: Detacher,
}

struct Loaded {
    programs: Ebpf,
    processes: HashMap<MapData, u32, Plain<Process>>,
    readers: HashMap<MapData, u64, Plain<Reader>>,
    wanted: HashMap<MapData, u32, u8>,
    cgroups: CgroupArray<MapData>,
    wall_offset: Array<MapData, u64>,
    events: RingBuf<MapData>,
    counters: Counters,
    logger: EbpfLogger<&'static dyn log::Log>,
    call_hooks: Vec<BtfTracePointLink>,
    /// Attached with the system-call programs; none if this kernel's io_uring cannot be followed.
    uring_programs: Vec<&'static str>,
    /// Whether the agent is stopping, so that a late look must start nothing.
    silenced: bool,
    /// The kernel empties this array when its last descriptor is closed.
    _handed_over: ProgramArray<MapData>,
}

/// The programs that can be put on a function.
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    SpanStarted,
    SpanEnded,
    AnyStart,
    UnsampledEnded,
    RoundTrip,
    ConnectionTaken,
    PythonVariableSet,
}

impl Probe {
    const PROGRAMS: [&str; 7] = [
        "go_span_started",
        "go_span_ended",
        "go_any_start",
        "go_unsampled_ended",
        "go_round_trip",
        "go_connection_taken",
        "python_variable_set",
    ];
}

impl Kernel {
    /// Any process that execs in this cgroup becomes a target.
    pub fn set_cgroup(&self, index: u32, cgroup: &File) -> Result<()> {
        self.loaded
            .lock()
            .cgroups
            .set(index, cgroup.as_fd(), 0)
            .context("cannot hand a cgroup to the kernel")
    }

    pub fn follows_uring(&self) -> bool {
        !self.loaded.lock().uring_programs.is_empty()
    }

    /// Starts following fork, exec and exit.
    pub fn follow_processes(&self) -> Result<()> {
        // With no process to adopt, this only shows the programs which pid namespace is the agent's.
        self.adopt(&[], false)?;
        for hook in load::PROCESS_HOOKS {
            program::<BtfTracePoint>(&mut self.loaded.lock().programs, hook)?
                .attach()
                .with_context(|| format!("cannot attach to {hook}"))?;
        }
        Ok(())
    }

    pub fn unhook_calls_if_unused(&self) -> Result<()> {
        let mut loaded = self.loaded.lock();
        let used = loaded.readers.keys().next().is_some();
        loaded.hook_calls(used)
    }

    /// Stops all writing to the ring, but for sweeps.
    pub fn silence(&self) -> Result<()> {
        for process in self.processes() {
            self.release(&process);
        }
        let mut loaded = self.loaded.lock();
        loaded.silenced = true;
        loaded.hook_calls(false)
    }

    /// Makes targets of these processes. The kernel alone knows their global ids, so a program looks them up.
    pub fn adopt(&self, pids: &[Pid], by_descent: bool) -> Result<()> {
        let loaded = &mut *self.loaded.lock();
        let pids = pids.iter().map(|pid| pid.as_raw().cast_unsigned());
        for pid in pids.clone() {
            loaded
                .wanted
                .insert(pid, u8::from(by_descent), 0)
                .context("there are too many targets; name fewer")?;
        }
        let iterator = program::<Iter>(&mut loaded.programs, "adopt")?;
        let link = iterator.attach()?;
        let mut tasks = iterator.take_link(link)?.into_file()?;
        // The program writes nothing, and the kernel breaks off a long silent read.
        while let Err(error) = io::copy(&mut tasks, &mut io::sink()) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error).context("cannot list the kernel's tasks");
            }
        }
        pids.for_each(|pid| _ = loaded.wanted.remove(&pid));
        Ok(())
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
        let process = self
            .loaded
            .lock()
            .processes
            .get(&facts.global_pid, 0)
            .ok()?;
        Some(process.0.facts).filter(|current| current.id == facts.id)
    }

    /// The present targets. One may be listed twice if another exits meanwhile.
    pub fn processes(&self) -> Vec<Facts> {
        self.loaded
            .lock()
            .processes
            .iter()
            .flatten()
            .map(|(_, process)| process.0.facts)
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

    pub fn set_reader(&self, process: ProcessId, reader: Reader) -> Result<()> {
        let mut loaded = self.loaded.lock();
        loaded.hook_calls(true)?;
        loaded
            .readers
            .insert(process.bits(), Plain(reader), 0)
            .context("the kernel's table of readers is full")
    }

    pub fn has_reader(&self, process: ProcessId) -> bool {
        self.loaded.lock().readers.get(&process.bits(), 0).is_ok()
    }

    pub fn remove_reader(&self, process: ProcessId) {
        // The kernel has removed it already if the process has exited.
        let _ = self.loaded.lock().readers.remove(&process.bits());
    }

    /// Probes `offset` of `executable`, in process `pid` alone, as one of the probes numbered `set`.
    pub fn attach_probe(
        &self,
        probe: Probe,
        (executable, offset): (&File, u64),
        (pid, set): (NonZeroU32, u32),
    ) -> Result<Uprobe> {
        self.attach_uprobe(
            Probe::PROGRAMS[probe as usize],
            (executable, offset),
            (pid, set),
        )
    }

    /// Writes the open folds and a mark to the ring, updates the clock, and collects counters and log lines.
    pub fn sweep(&self, account: &Account) -> Result<()> {
        let loaded = &mut *self.loaded.lock();
        loaded.wall_offset.set(0, Clock::now().wall_offset(), 0)?;
        program::<RawTracePoint>(&mut loaded.programs, "sweep")?
            .test_run(RawTracePointRunOptions::default())
            .context("cannot run the sweep program")?;
        loaded.logger.flush();
        loaded.counters.report(&loaded.programs, account)
    }
}

impl Loaded {
    /// Attaches or detaches the system-call programs, which tax every process on the host.
    fn hook_calls(&mut self, wanted: bool) -> Result<()> {
        if !wanted || self.silenced {
            self.call_hooks.clear();
        } else if self.call_hooks.is_empty() {
            let hooks = self.uring_programs.iter().chain(&["sys_exit", "sys_enter"]);
            let links = hooks.map(|hook| {
                let program = program::<BtfTracePoint>(&mut self.programs, hook)?;
                let link = program
                    .attach()
                    .with_context(|| format!("cannot attach to {hook}"))?;
                Ok(program.take_link(link)?)
            });
            self.call_hooks = links.collect::<Result<_>>()?;
        }
        Ok(())
    }
}

fn program<'a, P>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(programs
        .program_mut(name)
        .with_context(|| format!("no program {name}"))?
        .try_into()?)
}
