//! The uprobes on one Go process.
//!
//! Probes on recording spans cost only sampled requests. Those on every start and end cost them all, and are needed
//! only where unsampled work can run under a sampled span: a consumer's batch, a span around a loop. So they come
//! off in a process whose sampled roots are all server spans, and go back on at the first other root.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::Zeroable;
use kernspan_common::process::{Facts, ProcessId, Reader, Runtime};

use crate::{
    kernel::{GoProbe, Kernel, Uprobe},
    runtime::GoProgram,
};

/// How long a process must show server roots alone.
const PROBATION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum EveryStart {
    On {
        server_roots_since: Option<Instant>,
    },
    /// The kernel no longer relies on the probes; a root that did has yet to be announced.
    Leaving,
    Off,
}

pub struct GoProbes {
    pub program: GoProgram,
    target: (NonZeroU32, ProcessId),
    every_start: EveryStart,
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
    /// The probes do nothing until the reader is set, which is last: no span is seen by some and not by others.
    pub fn attach(
        kernel: &mut Kernel,
        program: GoProgram,
        pid: NonZeroU32,
        process: ProcessId,
    ) -> Result<Self> {
        let sites = program.binary.sites.clone();
        let mut probes = Self {
            program,
            target: (pid, process),
            every_start: EveryStart::Off,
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
        probes.watch_every_start(kernel)?;
        Ok(probes)
    }

    /// `rescan` marks the periodic call, whose `facts` are fresh from the kernel's table.
    pub fn adjust(&mut self, kernel: &mut Kernel, facts: &Facts, rescan: bool) -> Result<()> {
        match (self.every_start, facts.other_root != 0) {
            (EveryStart::Off | EveryStart::Leaving, true) => self.watch_every_start(kernel)?,
            (
                EveryStart::On {
                    server_roots_since: None,
                },
                false,
            ) if facts.server_root != 0 => {
                self.every_start = EveryStart::On {
                    server_roots_since: Some(Instant::now()),
                };
            }
            (
                EveryStart::On {
                    server_roots_since: Some(since),
                },
                false,
            ) if rescan && since.elapsed() >= PROBATION => {
                self.set_reader(kernel, false)?;
                self.every_start = EveryStart::Leaving;
            }
            (EveryStart::Leaving, false) if rescan => {
                self.on_every_start = Attached::default();
                self.every_start = EveryStart::Off;
                log::debug!(
                    "pid {} has server spans alone as roots; unsampled spans now cost it nothing",
                    self.target.0
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn watch_every_start(&mut self, kernel: &mut Kernel) -> Result<()> {
        if self.on_every_start.0.is_empty() {
            let sites = &self.program.binary.sites;
            let ends = sites
                .unsampled_ended
                .map(|site| (GoProbe::UnsampledEnded, site));
            self.on_every_start = self.attach_all(
                kernel,
                ends.into_iter()
                    .chain([(GoProbe::AnyStart, sites.any_start)]),
            )?;
        }
        self.every_start = EveryStart::On {
            server_roots_since: None,
        };
        self.set_reader(kernel, true)
    }

    fn attach_all(
        &self,
        kernel: &mut Kernel,
        sites: impl Iterator<Item = (GoProbe, u64)>,
    ) -> Result<Attached> {
        let attached = sites.map(|(probe, site)| {
            kernel.attach_go_probe(probe, (&self.program.file, site), self.target)
        });
        Ok(Attached(attached.collect::<Result<_>>()?))
    }

    fn set_reader(&self, kernel: &mut Kernel, every_start_seen: bool) -> Result<()> {
        let reader = Reader {
            runtime: Runtime::GO,
            every_start_seen: every_start_seen.into(),
            go: self.program.binary.layout,
            ..Reader::zeroed()
        };
        kernel.set_reader(self.target.1, reader)
    }
}
