//! The uprobes on one Python process, each about 2 µs a run. They serve writes that are made outside their span.
//!
//! Flask, Django and aiohttp write a response after its span has ended, and only a probe on `ContextVar.set` can tell
//! which span that was. It stays only where it explains responses. uvloop before 0.23 queues all writes for the end of
//! the loop's turn, so its `write` is probed.

use std::{
    mem,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use kernspan_common::process::PythonHabits;

use crate::{
    kernel::{Kernel, Probe, Uprobe},
    runtime::python::Interpreter,
};

/// The most runs of the probe that one response is worth.
const SETS_PER_RESPONSE: u32 = 64;
/// How long it stays off, at first and at most.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub struct PythonProbes {
    variable_set: VariableSet,
    queued_writes: Vec<Uprobe>,
    /// The loops that it had made when uvloop was last looked for, and whether it was a server.
    searched: Option<(u32, bool)>,
}

struct VariableSet {
    attached: Option<Uprobe>,
    /// As they were when it was last tried, or found worth its cost, or taken off.
    judged: Option<PythonHabits>,
    paused_until: Instant,
    pause: Duration,
}

impl PythonProbes {
    /// A process that was there before the agent may be a server already; any other has yet to show that it is.
    pub fn new(may_be_server: bool) -> Self {
        Self {
            variable_set: VariableSet {
                attached: None,
                judged: (!may_be_server).then(PythonHabits::zeroed),
                paused_until: Instant::now(),
                pause: FIRST_PAUSE,
            },
            queued_writes: Vec::new(),
            searched: None,
        }
    }

    pub fn adjust(
        &mut self,
        kernel: &Kernel,
        process: (NonZeroU32, &Interpreter),
        habits: PythonHabits,
    ) -> Result<()> {
        let (pid, interpreter) = process;
        let stage = Some((habits.loops, habits.unexplained != 0));
        if self.queued_writes.is_empty() && mem::replace(&mut self.searched, stage) != stage {
            let attach = |(file, site)| {
                kernel.attach_probe(Probe::PythonWriteQueued, (&file, site), (pid, 0))
            };
            self.queued_writes = interpreter
                .queued_writes()?
                .into_iter()
                .map(attach)
                .collect::<Result<_>>()?;
            if !self.queued_writes.is_empty() {
                log::debug!("pid {pid} is probed for the writes that uvloop queues");
            }
        }
        self.variable_set.adjust(kernel, process, habits)
    }
}

impl VariableSet {
    /// Puts it on once the SDK is there, and later whenever responses go unexplained.
    fn adjust(
        &mut self,
        kernel: &Kernel,
        (pid, interpreter): (NonZeroU32, &Interpreter),
        habits: PythonHabits,
    ) -> Result<()> {
        let now = Instant::now();
        match self.judged {
            Some(judged) if self.attached.is_some() => {
                let sets = habits.sets.wrapping_sub(judged.sets);
                if sets < PythonHabits::SETS_PER_REVIEW {
                    return Ok(());
                }
                self.judged = Some(habits);
                let explained = habits.explained.wrapping_sub(judged.explained);
                if explained < sets / SETS_PER_RESPONSE {
                    (self.attached, self.paused_until) = (None, now + self.pause);
                    self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                    log::debug!("pid {pid} writes few responses outside spans; its probe is off");
                    ensure!(
                        explained == 0,
                        "responses written after their span are not followed for a while, as it sets over {SETS_PER_RESPONSE} context variables for each"
                    );
                }
            }
            Some(judged) if habits.unexplained == judged.unexplained || now < self.paused_until => {
            }
            _ => {
                self.judged = Some(habits);
                if interpreter.sdk_version().is_ok() {
                    let (file, site) = interpreter.variable_set()?;
                    self.attached = Some(kernel.attach_probe(
                        Probe::PythonVariableSet,
                        (&file, site),
                        (pid, 0),
                    )?);
                    log::debug!("pid {pid} is probed for responses written outside spans");
                }
            }
        }
        Ok(())
    }
}
