//! The one uprobe on a Python process, on `ContextVar.set`.
//!
//! Flask, Django and aiohttp write a response after its span has ended, and only this probe can tell which span that
//! was. It costs every `set` about 2 µs, so it stays only where it explains responses.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::Result;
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

pub struct PythonProbe {
    attached: Option<Uprobe>,
    /// As they were when it was last tried, or found worth its cost, or taken off.
    judged: Option<PythonHabits>,
    paused_until: Instant,
    pause: Duration,
}

impl Default for PythonProbe {
    fn default() -> Self {
        Self {
            attached: None,
            judged: None,
            paused_until: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }
}

impl PythonProbe {
    /// Puts it on once the SDK is there, and later whenever responses go unexplained.
    pub fn adjust(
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
                if habits.explained.wrapping_sub(judged.explained) < sets / SETS_PER_RESPONSE {
                    (self.attached, self.paused_until) = (None, now + self.pause);
                    self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                    log::debug!("pid {pid} writes few responses outside spans; its probe is off");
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
