//! Loads the kernel programs, attaches them, and speaks to them through their maps.

mod btf;
mod calls;
mod clock;
mod counters;
pub mod host;
mod load;
mod plain;
mod processes;
mod ring;
mod shapes;
mod uprobe;

use std::{fs::File, num::NonZeroU32};

use anyhow::{Context, Result};
use aya::{
    Ebpf, RawTracePointRunOptions, TestRun,
    maps::{Array, HashMap, MapData, ProgramArray, RingBuf},
    programs::{BtfTracePoint, Program, ProgramError, RawTracePoint, tp_btf::BtfTracePointLink},
};
use aya_log::EbpfLogger;
pub use calls::{Errno, Syscall};
pub use clock::{Clock, KernelTime, WallTime};
use kernspan_common::{
    process::{Process, ProcessId, Reader},
    scope::{Order, Switches},
};
pub use load::Settings;
use parking_lot::Mutex;
pub use ring::Ring;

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
    orders: HashMap<MapData, u32, Plain<Order>>,
    cgroups: HashMap<MapData, u64, u8>,
    switches: Array<MapData, Plain<Switches>>,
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
    PythonWriteQueued,
}

impl Probe {
    const PROGRAMS: [&str; 8] = [
        "go_span_started",
        "go_span_ended",
        "go_any_start",
        "go_unsampled_ended",
        "go_round_trip",
        "go_connection_taken",
        "python_variable_set",
        "python_write_queued",
    ];
}

impl Kernel {
    pub fn follows_uring(&self) -> bool {
        !self.loaded.lock().uring_programs.is_empty()
    }

    pub fn unhook_calls_if_unused(&self) -> Result<()> {
        let mut loaded = self.loaded.lock();
        let used = loaded.readers.keys().next().is_some();
        loaded.hook_calls(used)
    }

    /// Stops all writing to the ring, but for sweeps.
    pub fn silence(&self) -> Result<()> {
        self.set_switches(bytemuck::zeroed())?;
        for process in self.processes() {
            self.release(&process);
        }
        let mut loaded = self.loaded.lock();
        loaded.silenced = true;
        loaded.hook_calls(false)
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

    /// Writes the open folds and a mark to the ring, and updates the clock.
    pub fn sweep(&self) -> Result<()> {
        let loaded = &mut *self.loaded.lock();
        loaded.wall_offset.set(0, Clock::now().wall_offset(), 0)?;
        program::<RawTracePoint>(&mut loaded.programs, "sweep")?
            .test_run(RawTracePointRunOptions::default())
            .context("cannot run the sweep program")?;
        Ok(())
    }

    /// Collects the programs' counters and log lines.
    pub fn report(&self, account: &Account) -> Result<()> {
        let loaded = &mut *self.loaded.lock();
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
