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
    kernel::{GoProbe, Kernel, Uprobe},
    runtime::GoProgram,
};

/// How long a process must show server roots alone; longer if it has had others, as at its start.
const PROBATION: Duration = Duration::from_secs(1);
const PROBATION_AFTER_OTHERS: Duration = Duration::from_secs(10);

static NEXT_SET: AtomicU32 = AtomicU32::new(1);

#[derive(Clone, Copy)]
enum EveryStart {
    OnProbation { since: Instant },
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
    on_recording: Attached,
    on_every_start: Attached,
}

/// Detaches on another thread, as each uprobe takes tens of milliseconds to go.
#[derive(Default)]
struct Attached(Vec<Uprobe>);

impl Drop for Attached {
    fn drop(&mut self) {
        for probe in self.0.drain(..) {
            tokio::task::spawn_blocking(move || drop(probe));
        }
    }
}

impl GoProbes {
    /// Works before the process has exec'd the program, too. The probes do nothing until their reader is set, which
    /// is last: no span is seen by some and not by others.
    pub fn attach(
        kernel: &mut Kernel,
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
                EveryStart::OnProbation {
                    since: Instant::now(),
                }
            },
            arming: Arming::OFF,
            other_spans: 0,
            on_recording: Attached::default(),
            on_every_start: Attached::default(),
        };
        let round_trips = sites
            .round_trips
            .iter()
            .map(|&site| (GoProbe::RoundTrip, site));
        let spans = [
            (GoProbe::SpanStarted, sites.span_started),
            (GoProbe::SpanEnded, sites.span_ended),
        ];
        probes.on_recording = probes.attach_all(kernel, round_trips.chain(spans))?;
        probes.arm(kernel, Arming(1))?;
        Ok(probes)
    }

    pub fn are_for(&self, pid: NonZeroU32, program: &GoProgram) -> bool {
        self.pid == pid && self.program.identity == program.identity
    }

    /// Ties the probes to the process that is now known to run their program.
    pub fn serve(&mut self, kernel: &mut Kernel, process: ProcessId) -> Result<()> {
        self.serves = process;
        let outcome = self.set_reader(kernel);
        kernel.remove_reader(ProcessId::of_probes(self.set));
        outcome
    }

    /// Takes the probes on every start off, or puts them back, as the process's spans so far call for.
    pub fn adjust(&mut self, kernel: &mut Kernel, facts: &Facts) -> Result<()> {
        let habits = facts.go;
        let more_than_a_server =
            habits.mixes_sampling != 0 || habits.other_spans != self.other_spans;
        self.other_spans = habits.other_spans;
        let probation = if habits.other_spans == 0 {
            PROBATION
        } else {
            PROBATION_AFTER_OTHERS
        };
        match self.every_start {
            EveryStart::OnProbation { .. } if more_than_a_server || habits.server_root == 0 => {
                self.every_start = EveryStart::OnProbation {
                    since: Instant::now(),
                };
            }
            EveryStart::OnProbation { since } if since.elapsed() >= probation => {
                (self.every_start, self.arming) = (EveryStart::Off, Arming::OFF);
                self.set_reader(kernel)?;
                self.on_every_start = Attached::default();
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

    fn arm(&mut self, kernel: &mut Kernel, arming: Arming) -> Result<()> {
        let sites = &self.program.binary.sites;
        let ends = sites
            .unsampled_ended
            .map(|site| (GoProbe::UnsampledEnded, site));
        self.on_every_start = self.attach_all(
            kernel,
            ends.into_iter()
                .chain([(GoProbe::AnyStart, sites.any_start)]),
        )?;
        self.arming = arming;
        self.set_reader(kernel)
    }

    fn attach_all(
        &self,
        kernel: &mut Kernel,
        sites: impl Iterator<Item = (GoProbe, u64)>,
    ) -> Result<Attached> {
        let attached = sites.map(|(probe, site)| {
            kernel.attach_go_probe(probe, (&self.program.file, site), (self.pid, self.set))
        });
        Ok(Attached(attached.collect::<Result<_>>()?))
    }

    fn set_reader(&self, kernel: &mut Kernel) -> Result<()> {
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
