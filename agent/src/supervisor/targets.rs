//! Follows the kernel's table of targets, and gives each process a reader once its runtime is known.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use kernspan_common::process::{Facts, ProcessId, Reader, Runtime};
use nix::unistd::Pid;

use super::{go_probes::GoProbes, pump::Notices};
use crate::{
    account::Account,
    join::Notice,
    kernel::Kernel,
    runtime::{FileIdentity, Found, Inspector, Refusal, go, python},
    select::{self, Cgroup, HeldCommand},
};

/// A process with no runtime is looked at again, less and less often: the loader may be about to map one.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LAST_RETRY: Duration = Duration::from_secs(4);
/// How long a new process gets to show an SDK before a warning. Most helpers have exited by then.
const SDK_GRACE: Duration = Duration::from_secs(2);
/// The most distinct warnings that are given.
const WARNING_LIMIT: usize = 256;

enum State {
    Unread { retry: Duration },
    Go(GoProbes),
    Python(python::Interpreter),
    Refused,
}

struct Target {
    facts: Facts,
    state: State,
    next_look: Option<Instant>,
    warn_at: Instant,
}

pub struct Targets {
    pub kernel: Kernel,
    cgroups: Vec<Cgroup>,
    notices: Notices,
    inspector: Inspector,
    known: HashMap<ProcessId, Target>,
    /// The probes for the program that the command is about to exec.
    prepared: Option<(ProcessId, GoProbes)>,
    warned: HashSet<String>,
}

impl Targets {
    pub fn new(kernel: Kernel, cgroups: Vec<Cgroup>, notices: Notices) -> Self {
        Self {
            kernel,
            cgroups,
            notices,
            inspector: Inspector::default(),
            known: HashMap::new(),
            prepared: None,
            warned: HashSet::new(),
        }
    }

    /// Adopts the command. A Go program can make a span and exit within a millisecond, so its probes go on now;
    /// the kernel applies them when it maps the file.
    pub fn prepare(&mut self, command: &HeldCommand) -> Result<()> {
        self.kernel.adopt(&[command.pid], true)?;
        let facts = self
            .kernel
            .processes()
            .into_iter()
            .find(|facts| pid_of(facts) == command.pid);
        let facts = facts.context("the command was killed before it started")?;
        let process = facts.id.after_exec();
        let program = File::open(&command.executable)
            .ok()
            .and_then(|file| self.inspector.go_program(file));
        if let (Some(program), Some(pid)) = (program, NonZeroU32::new(facts.pid)) {
            self.prepared = Some((
                process,
                GoProbes::attach(&mut self.kernel, program, pid, process)?,
            ));
        }
        Ok(())
    }

    /// Takes the kernel's events, looks at the processes that are due, and says when the next one is. At the
    /// start, a process gets no time to show an SDK.
    pub fn attend(&mut self, at_start: bool) -> Instant {
        while let Some(facts) = self.kernel.next_event() {
            self.update(facts, false);
        }
        let now = Instant::now();
        let due = self
            .known
            .iter()
            .filter(|(_, target)| target.next_look.is_some_and(|time| time <= now));
        for process in due.map(|(&process, _)| process).collect::<Vec<_>>() {
            if let Some(mut target) = self.known.remove(&process) {
                if at_start {
                    target.warn_at = now;
                }
                self.look(&mut target);
                self.known.insert(process, target);
            }
        }
        self.known
            .values()
            .filter_map(|target| target.next_look)
            .min()
            .unwrap_or(now + LAST_RETRY)
    }

    /// Catches what no event tells of: moves between cgroups, and events that were lost.
    pub fn rescan(&mut self) -> Result<()> {
        let mut members = HashSet::new();
        // Listed first, so that a process born in a cgroup meanwhile is not taken to have left it.
        let before = self.kernel.processes();
        self.cgroups
            .iter()
            .for_each(|cgroup| cgroup.add_members(&mut members));
        members.remove(&Pid::this());
        for facts in before.iter().filter(|facts| facts.pid != 0) {
            let member = members.remove(&pid_of(facts));
            if !member && (facts.by_descent == 0 || !select::lives(pid_of(facts))) {
                self.kernel.release(facts);
            }
        }
        if !members.is_empty() {
            self.kernel.adopt(&Vec::from_iter(members), false)?;
        }

        let present: HashMap<_, _> = self
            .kernel
            .processes()
            .into_iter()
            .map(|facts| (facts.id, facts))
            .collect();
        let absent = self
            .known
            .values()
            .map(|target| target.facts)
            .filter(|facts| !present.contains_key(&facts.id));
        for facts in absent.collect::<Vec<_>>() {
            if self
                .kernel
                .process(facts.global_pid)
                .is_none_or(|now| now.id != facts.id)
            {
                self.update(Facts { gone: 1, ..facts }, true);
            }
        }
        present
            .into_values()
            .for_each(|facts| self.update(facts, true));
        let reading = self
            .known
            .values()
            .any(|target| matches!(target.state, State::Go(_) | State::Python(_)));
        self.kernel.hook_calls(reading || self.prepared.is_some())
    }

    /// Whether nothing is left to trace, nor can come.
    pub fn all_ended(&self) -> bool {
        self.known.is_empty() && self.cgroups.is_empty() && self.kernel.processes().is_empty()
    }

    /// Stops all writing to the ring, and flushes the folds.
    pub fn stop(mut self, account: &Account) -> Result<()> {
        let prepared = self.prepared.iter().map(|(process, _)| process);
        self.known
            .keys()
            .chain(prepared)
            .for_each(|&process| self.kernel.remove_reader(process));
        self.kernel.hook_calls(false)?;
        self.kernel.sweep(account)
    }

    fn update(&mut self, facts: Facts, rescan: bool) {
        if facts.gone != 0 {
            self.known.remove(&facts.id);
            self.prepared.take_if(|(process, _)| *process == facts.id);
            self.kernel.remove_reader(facts.id);
            return self.notices.send(Notice::Ended(facts.id));
        }
        let target = self.known.entry(facts.id).or_insert_with(|| {
            let now = Instant::now();
            Target {
                facts,
                state: State::Unread { retry: FIRST_RETRY },
                next_look: Some(now),
                warn_at: now + SDK_GRACE,
            }
        });
        target.facts = facts;
        if let State::Go(probes) = &mut target.state
            && let Err(error) = probes.adjust(&mut self.kernel, &facts, rescan)
        {
            self.warn(&facts, &format!("some spans will get no calls: {error:#}"));
        }
    }

    fn look(&mut self, target: &mut Target) {
        let (facts, now) = (target.facts, Instant::now());
        target.next_look = None;
        if let State::Unread { retry } = target.state {
            let Some(pid) = NonZeroU32::new(facts.pid) else {
                return self.warn(
                    &facts,
                    "is outside kernspan's pid namespace; run kernspan in the host's",
                );
            };
            target.state = match self.inspector.process(pid_of(&facts)) {
                Ok(found) => self
                    .start_reading(found, pid, &facts)
                    .unwrap_or_else(|error| {
                        self.warn(&facts, &format!("cannot be traced: {error:#}"));
                        State::Refused
                    }),
                Err(
                    refusal @ (Refusal::NoRuntime
                    | Refusal::Gone
                    | Refusal::Go(go::Refusal::NoSdk { .. })),
                ) => {
                    if now >= target.warn_at {
                        self.warn(
                            &facts,
                            &format!("is watched, but not traced yet: {refusal}"),
                        );
                    }
                    let next = now + retry;
                    target.next_look = Some(if now < target.warn_at {
                        next.min(target.warn_at)
                    } else {
                        next
                    });
                    State::Unread {
                        retry: (retry * 2).min(LAST_RETRY),
                    }
                }
                Err(refusal) => {
                    self.warn(&facts, &format!("cannot be traced: {refusal}"));
                    State::Refused
                }
            };
        }
        if let State::Python(interpreter) = &target.state {
            if now < target.warn_at {
                target.next_look = Some(target.warn_at);
            } else if let Err(refusal) = interpreter.sdk_version() {
                self.warn(
                    &facts,
                    &format!("is watched, but not traced yet: {refusal}"),
                );
            }
        }
    }

    fn start_reading(&mut self, found: Found, pid: NonZeroU32, facts: &Facts) -> Result<State> {
        self.notices.send(Notice::Started(
            facts.id,
            select::service_from_environment(pid_of(facts)),
        ));
        let state = match found {
            Found::Go(program) => {
                let prepared = self
                    .prepared
                    .take_if(|(process, _)| *process == facts.id)
                    .map(|(_, probes)| probes);
                let file = FileIdentity::of(&program.file)?;
                State::Go(
                    match prepared.filter(|probes| {
                        FileIdentity::of(&probes.program.file).is_ok_and(|it| it == file)
                    }) {
                        Some(probes) => probes,
                        None => GoProbes::attach(&mut self.kernel, program, pid, facts.id)?,
                    },
                )
            }
            Found::Python(interpreter) => {
                let reader = Reader {
                    runtime: Runtime::PYTHON,
                    python: interpreter.layout(),
                    ..Reader::zeroed()
                };
                self.kernel.set_reader(facts.id, reader)?;
                State::Python(interpreter)
            }
        };
        log::debug!("tracing pid {pid}");
        Ok(state)
    }

    /// Warns once for each executable and problem, and not of a process that has gone meanwhile.
    fn warn(&mut self, facts: &Facts, problem: &str) {
        if self.warned.len() >= WARNING_LIMIT
            || self
                .kernel
                .process(facts.global_pid)
                .is_none_or(|now| now.id != facts.id)
        {
            return;
        }
        let message = format!(
            "({}) {}",
            select::describe(pid_of(facts)),
            crate::text::printable(problem)
        );
        if self.warned.insert(message.clone()) {
            log::warn!("pid {} {message}", facts.pid);
        }
    }
}

fn pid_of(facts: &Facts) -> Pid {
    Pid::from_raw(facts.pid.cast_signed())
}
