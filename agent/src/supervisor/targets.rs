//! Follows the kernel's table of targets, and gives each process a reader once its runtime is known.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::Zeroable;
use kernspan_common::process::{Facts, ProcessId, Reader, Runtime};
use nix::unistd::Pid;

use super::{Options, go_probes::GoProbes, pump::Notices};
use crate::{
    join::{Notice, Surroundings},
    kernel::Kernel,
    runtime::{Found, Inspector, Refusal, python},
    select::{self, Cgroup, HeldCommand},
};

/// A process with no runtime is looked at again, less and less often: the loader may be about to map one.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LAST_RETRY: Duration = Duration::from_secs(4);
/// How long a new process gets to show an SDK before a warning. Most helpers have exited by then.
const SDK_GRACE: Duration = Duration::from_secs(2);
/// With `--all`, exec and fork find the processes; a listing this often catches any that they missed. It is also the
/// longest between looks, as most of a host's processes will never have a runtime.
const LISTING: Duration = Duration::from_secs(30);
/// A forked process that has not inherited a reader is most likely about to exec.
const FORK_DELAY: Duration = Duration::from_millis(50);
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
    /// Probes for the programs that the command may exec.
    prepared: Vec<GoProbes>,
    go_every_span: bool,
    /// With `--all`, when the processes are next listed.
    next_listing: Option<Instant>,
    warned: HashSet<String>,
}

impl Targets {
    pub fn new(kernel: Kernel, cgroups: Vec<Cgroup>, options: &Options, notices: Notices) -> Self {
        Self {
            kernel,
            cgroups,
            notices,
            inspector: Inspector::default(),
            known: HashMap::new(),
            prepared: Vec::new(),
            go_every_span: options.go_every_span,
            next_listing: options.all.then(Instant::now),
            warned: HashSet::new(),
        }
    }

    /// Adopts the command. A Go program can make a span and exit within a millisecond, so its probes go on now;
    /// the kernel applies them when it maps the file.
    pub fn prepare(&mut self, command: &HeldCommand) -> Result<()> {
        self.kernel.adopt(&[command.pid], true)?;
        let pid = NonZeroU32::try_from(command.pid.as_raw().cast_unsigned())?;
        for file in command
            .programs
            .iter()
            .filter_map(|path| File::open(path).ok())
        {
            if let Some(program) = self.inspector.go_program(file)
                && !self
                    .prepared
                    .iter()
                    .any(|probes| probes.are_for(pid, &program))
            {
                self.prepared.push(GoProbes::attach(
                    &mut self.kernel,
                    program,
                    pid,
                    self.go_every_span,
                )?);
            }
        }
        Ok(())
    }

    /// Takes the kernel's events, looks at the processes that are due, and says when the next one is. At the
    /// start, a process gets no time to show an SDK.
    pub fn attend(&mut self, at_start: bool) -> Instant {
        while let Some(facts) = self.kernel.next_event() {
            self.update(facts);
        }
        let now = Instant::now();
        let due = self
            .known
            .iter()
            .filter(|(_, target)| target.next_look.is_some_and(|time| at_start || time <= now));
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
        if let Some(next) = self
            .next_listing
            .as_mut()
            .filter(|next| **next <= Instant::now())
        {
            *next = Instant::now() + LISTING;
            self.kernel.adopt(&select::all_pids()?, true)?;
        }
        let mut members = HashSet::new();
        // Listed first, so that a process born in a cgroup meanwhile is not taken to have left it.
        let before = self.kernel.processes();
        for (index, cgroup) in (0..).zip(&self.cgroups) {
            if let Some(directory) = cgroup.directory() {
                // It can be removed again at any moment.
                let _ = self.kernel.set_cgroup(index, &directory);
            }
            cgroup.add_members(&mut members);
        }
        members.remove(&Pid::this());
        for facts in before.iter().filter(|facts| facts.pid != 0) {
            let member = members.remove(&pid_of(facts));
            if !member && (facts.by_descent == 0 || !select::exists(pid_of(facts))) {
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
            if !self.kernel.is_current(&facts) {
                self.update(Facts { gone: 1, ..facts });
            }
        }
        present.into_values().for_each(|facts| self.update(facts));
        self.kernel.unhook_calls_if_unused()
    }

    /// Whether nothing is left to trace, nor can come.
    pub fn all_ended(&self) -> bool {
        !self.tracing_all()
            && self.known.is_empty()
            && self.cgroups.is_empty()
            && self.kernel.processes().is_empty()
    }

    fn tracing_all(&self) -> bool {
        self.next_listing.is_some()
    }

    pub fn has_warned(&self) -> bool {
        !self.warned.is_empty()
    }

    fn update(&mut self, facts: Facts) {
        if facts.gone != 0 {
            self.known.remove(&facts.id);
            self.kernel.remove_reader(facts.id);
            return self.notices.send(Notice::Ended(facts.id));
        }
        let target = self.known.entry(facts.id).or_insert_with(|| {
            let now = Instant::now();
            Target {
                facts,
                state: State::Unread { retry: FIRST_RETRY },
                next_look: Some(if facts.forked == 0 || self.kernel.has_reader(facts.id) {
                    now
                } else {
                    now + FORK_DELAY
                }),
                warn_at: now + SDK_GRACE,
            }
        });
        target.facts = facts;
        if let State::Go(probes) = &mut target.state
            && let Err(error) = probes.adjust(&mut self.kernel, &facts)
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
            let found = self
                .inspector
                .process(pid_of(&facts))
                .map_err(anyhow::Error::from);
            target.state = match found.and_then(|found| self.start_reading(found, pid, &facts)) {
                Ok(state) => state,
                Err(error) if error.downcast_ref().is_none_or(Refusal::may_pass) => {
                    self.retry_later(target, retry, now, &error)
                }
                Err(refusal) => {
                    self.warn(&facts, &format!("cannot be traced: {refusal}"));
                    State::Refused
                }
            };
        }
        if let State::Python(interpreter) = &target.state
            && !self.tracing_all()
        {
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

    /// Sets the next look at a process that cannot be read yet, and warns once its grace is over.
    fn retry_later(
        &mut self,
        target: &mut Target,
        retry: Duration,
        now: Instant,
        error: &anyhow::Error,
    ) -> State {
        let all = self.tracing_all();
        let expected = all && error.downcast_ref().is_some_and(Refusal::is_no_sdk);
        let mut next = now + retry;
        if now < target.warn_at {
            next = next.min(target.warn_at);
        } else if !expected {
            self.warn(
                &target.facts,
                &format!("is watched, but not traced yet: {error:#}"),
            );
        }
        target.next_look = Some(next);
        let longest = if all { LISTING } else { LAST_RETRY };
        State::Unread {
            retry: (retry * 2).min(longest),
        }
    }

    fn start_reading(&mut self, found: Found, pid: NonZeroU32, facts: &Facts) -> Result<State> {
        self.notices.send(Notice::Started(
            facts.id,
            Surroundings {
                default_service: select::service_from_environment(pid_of(facts)),
                container_id: select::container_id(pid_of(facts)),
            },
        ));
        let state = match found {
            Found::Go(program) => {
                let mut probes = match self
                    .prepared
                    .iter()
                    .position(|probes| probes.are_for(pid, &program))
                {
                    Some(index) => self.prepared.swap_remove(index),
                    None => GoProbes::attach(&mut self.kernel, program, pid, self.go_every_span)?,
                };
                probes.serve(&mut self.kernel, facts.id)?;
                State::Go(probes)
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
        if self.warned.len() >= WARNING_LIMIT || !self.kernel.is_current(facts) {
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
