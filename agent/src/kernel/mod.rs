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

use std::{
    fs::File,
    io,
    num::NonZeroU32,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, RawTracePointRunOptions, TestRun,
    maps::{Array, CgroupArray, HashMap, MapData, ProgramArray, RingBuf},
    programs::{
        BtfTracePoint, Iter, Program, ProgramError, RawTracePoint, UProbe,
        tp_btf::BtfTracePointLink,
        uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope},
    },
};
use aya_log::EbpfLogger;
pub use calls::{Errno, Syscall};
pub use clock::{Clock, KernelTime, WallTime};
use kernspan_common::process::{Facts, Process, ProcessId, Reader};
pub use load::Settings;
use nix::unistd::Pid;
pub use ring::Ring;
use tokio::io::{Interest, unix::AsyncFd};

use self::{counters::Counters, plain::Plain};
use crate::account::Account;

/// The loaded programs. Dropping this, or the agent's death, detaches them all: nothing is pinned.
pub struct Kernel {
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
    /// The kernel empties this array when its last descriptor is closed.
    _handed_over: ProgramArray<MapData>,
}

/// The programs that can be put on a Go function.
#[derive(Clone, Copy, Debug)]
pub enum GoProbe {
    SpanStarted,
    SpanEnded,
    AnyStart,
    UnsampledEnded,
    RoundTrip,
}

impl GoProbe {
    const PROGRAMS: [&str; 5] = [
        "go_span_started",
        "go_span_ended",
        "go_any_start",
        "go_unsampled_ended",
        "go_round_trip",
    ];
}

/// An attached uprobe. Dropping it restores the process's code, and waits some tens of milliseconds for that.
pub type Uprobe = UProbeLink;

impl Kernel {
    /// Any process that execs in this cgroup becomes a target.
    pub fn set_cgroup(&mut self, index: u32, cgroup: &File) -> Result<()> {
        self.cgroups
            .set(index, cgroup.as_fd(), 0)
            .context("cannot hand a cgroup to the kernel")
    }

    /// Starts following fork, exec and exit.
    pub fn follow_processes(&mut self) -> Result<()> {
        // With no process to adopt, this only shows the programs which pid namespace is the agent's.
        self.adopt(&[], false)?;
        for hook in load::PROCESS_HOOKS {
            program::<BtfTracePoint>(&mut self.programs, hook)?
                .attach()
                .with_context(|| format!("cannot attach to {hook}"))?;
        }
        Ok(())
    }

    /// Attaches or detaches the system-call programs, which tax every process on the host.
    fn hook_calls(&mut self, wanted: bool) -> Result<()> {
        if !wanted {
            self.call_hooks.clear();
        } else if self.call_hooks.is_empty() {
            let links = ["sys_exit", "sys_enter"].map(|hook| {
                let program = program::<BtfTracePoint>(&mut self.programs, hook)?;
                let link = program
                    .attach()
                    .with_context(|| format!("cannot attach to {hook}"))?;
                Ok(program.take_link(link)?)
            });
            self.call_hooks = links.into_iter().collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub fn unhook_calls_if_unused(&mut self) -> Result<()> {
        self.hook_calls(self.readers.keys().next().is_some())
    }

    /// Stops all writing to the ring, but for sweeps.
    pub fn silence(&mut self) -> Result<()> {
        for process in self.processes() {
            self.release(&process);
        }
        self.hook_calls(false)
    }

    /// Makes targets of these processes. The kernel alone knows their global ids, so a program looks them up.
    pub fn adopt(&mut self, pids: &[Pid], by_descent: bool) -> Result<()> {
        let pids = pids.iter().map(|pid| pid.as_raw().cast_unsigned());
        for pid in pids.clone() {
            self.wanted
                .insert(pid, u8::from(by_descent), 0)
                .context("there are too many targets; name fewer")?;
        }
        let iterator = program::<Iter>(&mut self.programs, "adopt")?;
        let link = iterator.attach()?;
        let mut tasks = iterator.take_link(link)?.into_file()?;
        // The program writes nothing, and the kernel breaks off a long silent read.
        while let Err(error) = io::copy(&mut tasks, &mut io::sink()) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error).context("cannot list the kernel's tasks");
            }
        }
        pids.for_each(|pid| _ = self.wanted.remove(&pid));
        Ok(())
    }

    /// Stops tracing a process, unless it has been replaced since `facts`.
    pub fn release(&mut self, facts: &Facts) {
        if self.is_current(facts) {
            let _ = self.processes.remove(&facts.global_pid);
        }
        self.remove_reader(facts.id);
    }

    /// Whether the process is still a target, and has not exec'd.
    pub fn is_current(&self, facts: &Facts) -> bool {
        self.processes
            .get(&facts.global_pid, 0)
            .is_ok_and(|process| process.0.facts.id == facts.id)
    }

    /// The present targets. One may be listed twice if another exits meanwhile.
    pub fn processes(&self) -> Vec<Facts> {
        self.processes
            .iter()
            .flatten()
            .map(|(_, process)| process.0.facts)
            .collect()
    }

    /// Readable when [`Self::next_event`] has something.
    #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
    pub fn event_signal(&self) -> io::Result<AsyncFd<OwnedFd>> {
        let descriptor = self.events.as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same.
        Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
    }

    pub fn next_event(&mut self) -> Option<Facts> {
        bytemuck::try_pod_read_unaligned(&self.events.next()?).ok()
    }

    pub fn set_reader(&mut self, process: ProcessId, reader: Reader) -> Result<()> {
        self.hook_calls(true)?;
        self.readers
            .insert(process.bits(), Plain(reader), 0)
            .context("the kernel's table of readers is full")
    }

    pub fn has_reader(&self, process: ProcessId) -> bool {
        self.readers.get(&process.bits(), 0).is_ok()
    }

    pub fn remove_reader(&mut self, process: ProcessId) {
        // The kernel has removed it already if the process has exited.
        let _ = self.readers.remove(&process.bits());
    }

    /// Probes `offset` of `executable`, in process `pid` alone, as one of the probes numbered `set`.
    pub fn attach_go_probe(
        &mut self,
        probe: GoProbe,
        (executable, offset): (&File, u64),
        (pid, set): (NonZeroU32, u32),
    ) -> Result<Uprobe> {
        let program = program::<UProbe>(&mut self.programs, GoProbe::PROGRAMS[probe as usize])?;
        // The file that was inspected, whatever has become of its name.
        let path = format!("/proc/self/fd/{}", executable.as_raw_fd());
        let point = UProbeAttachPoint {
            location: offset.into(),
            cookie: Some(set.into()),
        };
        let link = program
            .attach(point, path, UProbeScope::OneProcess(pid))
            .context("cannot attach a uprobe; that needs CAP_SYS_ADMIN and a kernel with CONFIG_UPROBE_EVENTS")?;
        Ok(program.take_link(link)?)
    }

    /// Writes the open folds and a mark to the ring, updates the clock, and collects counters and log lines.
    pub fn sweep(&mut self, account: &Account) -> Result<()> {
        self.wall_offset.set(0, Clock::now().wall_offset(), 0)?;
        program::<RawTracePoint>(&mut self.programs, "sweep")?
            .test_run(RawTracePointRunOptions::default())
            .context("cannot run the sweep program")?;
        self.logger.flush();
        self.counters.report(&self.programs, account)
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
