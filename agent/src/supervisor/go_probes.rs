//! The uprobes on one Go process.
//!
//! Probes on recording spans cost only sampled requests. Those on every start and end cost them all, and are needed
//! only where unsampled work runs under a sampled span: a consumer's batch, a span around a loop. So they come off
//! in a process that looks like a plain server, and go back on for good if it turns out to be more.

use std::{
    num::NonZeroU32,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::Zeroable;
use kernspan_common::{
    context::go::Arming,
    process::{Facts, ProcessId, Reader, Runtime},
};

use crate::{
    kernel::{Kernel, Probe, Uprobe},
    runtime::GoProgram,
};

/// How long a process must show server roots alone; longer if it has had others, as at its start.
const PROBATION: Duration = Duration::from_secs(1);
const PROBATION_AFTER_OTHERS: Duration = Duration::from_secs(10);

static NEXT_SET: AtomicU32 = AtomicU32::new(1);

#[derive(Clone, Copy)]
enum EveryStart {
    /// Until it has a server root, the probation has not begun.
    OnProbation {
        since: Option<Instant>,
    },
    Off,
    ForGood,
}

pub struct GoProbes {
    program: GoProgram,
    pid: NonZeroU32,
    set: u32,
    /// The key of the reader.
    serves: ProcessId,
    every_start: EveryStart,
    arming: Arming,
    other_spans: u32,
    on_recording: Vec<Uprobe>,
    on_every_start: Vec<Uprobe>,
}

impl GoProbes {
    /// Works before the process has exec'd the program, too. The probes do nothing until their reader is set, which
    /// is last: no span is seen by some and not by others.
    pub fn attach(
        kernel: &Kernel,
        program: GoProgram,
        pid: NonZeroU32,
        for_good: bool,
    ) -> Result<Self> {
        let sites = program.binary.sites.clone();
        let set = NEXT_SET.fetch_add(1, Relaxed);
        let mut probes = Self {
            program,
            pid,
            set,
            serves: ProcessId::of_probes(set),
            every_start: if for_good {
                EveryStart::ForGood
            } else {
                EveryStart::OnProbation { since: None }
            },
            arming: Arming::OFF,
            other_spans: 0,
            on_recording: Vec::new(),
            on_every_start: Vec::new(),
        };
        let round_trips = sites
            .round_trips
            .iter()
            .map(|&site| (Probe::RoundTrip, site));
        let taken = sites
            .connection_taken
            .map(|site| (Probe::ConnectionTaken, site));
        let spans = [
            (Probe::SpanStarted, sites.span_started),
            (Probe::SpanEnded, sites.span_ended),
        ];
        probes.on_recording = probes.attach_all(kernel, round_trips.chain(taken).chain(spans))?;
        probes.arm(kernel, Arming(1))?;
        Ok(probes)
    }

    pub fn program(&self) -> &GoProgram {
        &self.program
    }

    pub fn are_for(&self, pid: NonZeroU32, program: &GoProgram) -> bool {
        self.pid == pid && self.program.identity == program.identity
    }

    pub fn shortfalls(&self) -> &[String] {
        &self.program.binary.shortfalls
    }

    /// Ties the probes to the process that is now known to run their program.
    pub fn serve(&mut self, kernel: &Kernel, process: ProcessId) -> Result<()> {
        self.serves = process;
        let outcome = self.set_reader(kernel);
        kernel.remove_reader(ProcessId::of_probes(self.set));
        outcome
    }

    /// Takes the probes on every start off, or puts them back, as the process's spans so far call for.
    pub fn adjust(&mut self, kernel: &Kernel, facts: &Facts) -> Result<()> {
        let habits = facts.habits.go;
        let more_than_a_server =
            habits.mixes_sampling != 0 || habits.other_spans != self.other_spans;
        self.other_spans = habits.other_spans;
        let now = Instant::now();
        match self.every_start {
            EveryStart::OnProbation { since } if more_than_a_server || since.is_none() => {
                self.every_start = EveryStart::OnProbation {
                    since: (habits.server_root != 0).then_some(now),
                };
            }
            EveryStart::OnProbation { .. } if self.next_adjustment() <= Some(now) => {
                (self.every_start, self.arming) = (EveryStart::Off, Arming::OFF);
                self.set_reader(kernel)?;
                self.on_every_start = Vec::new();
                log::debug!(
                    "pid {} has server spans alone as roots; unsampled spans now cost it nothing",
                    self.pid
                );
            }
            EveryStart::Off if more_than_a_server => {
                self.every_start = EveryStart::ForGood;
                self.arm(kernel, Arming(2))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// When the probation ends, if the facts stay as they are.
    pub fn next_adjustment(&self) -> Option<Instant> {
        match self.every_start {
            EveryStart::OnProbation { since } if self.other_spans == 0 => Some(since? + PROBATION),
            EveryStart::OnProbation { since } => Some(since? + PROBATION_AFTER_OTHERS),
            EveryStart::Off | EveryStart::ForGood => None,
        }
    }

    fn arm(&mut self, kernel: &Kernel, arming: Arming) -> Result<()> {
        let sites = &self.program.binary.sites;
        let ends = sites
            .unsampled_ended
            .map(|site| (Probe::UnsampledEnded, site));
        self.on_every_start = self.attach_all(
            kernel,
            ends.into_iter().chain([(Probe::AnyStart, sites.any_start)]),
        )?;
        self.arming = arming;
        self.set_reader(kernel)
    }

    fn attach_all(
        &self,
        kernel: &Kernel,
        sites: impl Iterator<Item = (Probe, u64)>,
    ) -> Result<Vec<Uprobe>> {
        let attached = sites.map(|(probe, site)| {
            kernel.attach_probe(probe, (&self.program.file, site), (self.pid, self.set))
        });
        attached.collect()
    }

    fn set_reader(&self, kernel: &Kernel) -> Result<()> {
        let reader = Reader {
            runtime: Runtime::GO,
            arming: self.arming,
            probes: self.set,
            go: self.program.binary.layout,
            ..Reader::zeroed()
        };
        kernel.set_reader(self.serves, reader)
    }
}
