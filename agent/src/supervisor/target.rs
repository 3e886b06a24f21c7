//! One target: finds its runtime, and keeps its reader and probes as its facts call for.
//!
//! All of this may wait, for a file or for the process's memory, so it runs on a worker's thread.

use std::{
    collections::HashSet,
    fs::File,
    num::NonZeroU32,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use kernspan_common::{
    process::{Facts, Reader, Runtime},
    scope::Order,
};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::{Options, go_probes::GoProbes, pump::Notices, python_probes::PythonProbes};
use crate::{
    join::{Notice, Surroundings},
    kernel::Kernel,
    runtime::{Found, Inspector, Refusal, python},
    select::{self, Exclusion, HeldCommand},
};

/// A process that cannot be read is looked at again, less and less often: the loader may be about to map a runtime.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// The longest between looks at a process that only waits its turn.
const LAST_RETRY_IN_LINE: Duration = Duration::from_millis(100);
/// How long a new process gets to show an SDK before a warning. Most helpers have exited by then.
const SDK_GRACE: Duration = Duration::from_secs(2);
/// Probes go on far faster than they come off. With this many waiting to, a process must outlive [`SHORT_LIFE`]
/// to get any; with `DETACH_LIMIT`, none does.
const DETACH_BACKLOG: usize = 48;
const DETACH_LIMIT: usize = 512;
const SHORT_LIFE: Duration = Duration::from_millis(300);
/// The most distinct warnings that are given.
const WARNING_LIMIT: usize = 256;

/// What the looks at all targets share.
pub struct Shared {
    pub kernel: Arc<Kernel>,
    pub notices: Notices,
    inspector: Inspector,
    /// Probes for the programs that the command may exec.
    prepared: Mutex<Vec<GoProbes>>,
    warned: Mutex<HashSet<String>>,
    /// As it was at the start.
    go_every_span: bool,
    options: Mutex<Arc<Options>>,
}

enum State {
    Unread {
        retry: Duration,
    },
    Go(GoProbes),
    Python(python::Interpreter, PythonProbes),
    Refused,
    /// It has no reader and no probes, and is only followed.
    Excluded,
}

pub struct Target {
    facts: Facts,
    state: State,
    first_seen: Instant,
    at_start: bool,
    /// When to say that it shows no SDK, until that time has come.
    warn_at: Option<Instant>,
    in_line: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the probes of too many exited processes are still being detached; exclude short programs")]
struct DetachBacklog;

impl Target {
    /// A process that was there before the agent gets no time to show an SDK.
    pub fn new(facts: Facts, at_start: bool) -> Self {
        let now = Instant::now();
        Self {
            facts,
            state: State::Unread { retry: FIRST_RETRY },
            first_seen: now,
            at_start,
            warn_at: Some(if at_start { now } else { now + SDK_GRACE }),
            in_line: false,
        }
    }

    /// Whether its last look had to give way to others', and so decided nothing.
    pub fn is_in_line(&self) -> bool {
        self.in_line
    }

    /// Whether dropping it may close a file, which can wait for the file system.
    pub fn holds_files(&self) -> bool {
        !matches!(
            self.state,
            State::Unread { .. } | State::Refused | State::Excluded
        )
    }

    /// Called at each change of the facts, the service or the options, and at the time that it gives.
    pub fn look(
        &mut self,
        facts: Facts,
        service: Option<&str>,
        shared: &Shared,
    ) -> Option<Instant> {
        (self.facts, self.in_line) = (facts, false);
        self.apply_filter(service, shared);
        if let State::Unread { retry } = self.state {
            let Some(pid) = NonZeroU32::new(facts.pid) else {
                self.refuse(
                    shared,
                    "is outside kernspan's pid namespace; run kernspan in the host's",
                );
                return None;
            };
            match self.start_reading(pid, shared) {
                Ok(state) => self.state = state,
                Err(error) if error.downcast_ref().is_none_or(Refusal::may_pass) => {
                    return self.retry_later(retry, &error, shared);
                }
                Err(refusal) => self.refuse(shared, &format!("cannot be traced: {refusal}")),
            }
        }
        self.adjust(shared).unwrap_or_else(|error| {
            shared.warn(&facts, &format!("some spans will get no calls: {error:#}"));
            None
        })
    }

    fn apply_filter(&mut self, service: Option<&str>, shared: &Shared) {
        let (facts, kernel) = (&self.facts, &shared.kernel);
        let verdict = shared.check(pid_of(facts), None, service);
        let was_excluded = matches!(self.state, State::Excluded);
        let needs_new_identity = match &verdict {
            // Spans have ended unseen meanwhile, so nothing noted under this one can be trusted.
            Ok(()) => was_excluded,
            // That ends a loan. A span of an included process keeps the subprocesses that no rule names.
            Err(exclusion) => {
                facts.borrows_span != 0 && matches!(exclusion, Exclusion::Excluded(_))
            }
        };
        if let (Err(exclusion), false) = (verdict, was_excluded) {
            kernel.remove_reader(facts.id);
            self.state = State::Excluded;
            log::debug!("pid {} is not traced: {exclusion}", facts.pid);
        }
        if needs_new_identity && let Err(error) = kernel.survey([(pid_of(facts), Order::RENEW)]) {
            shared.warn(facts, &format!("is not as the filter has it: {error:#}"));
        }
    }

    /// Keeps a traced process's probes in step with its facts, and says when that is next needed if they stay.
    fn adjust(&mut self, shared: &Shared) -> Result<Option<Instant>> {
        let expects_sdk = self.expects_sdk(shared);
        match &mut self.state {
            State::Go(probes) => {
                probes.adjust(&shared.kernel, &self.facts)?;
                Ok(probes.next_adjustment())
            }
            State::Python(interpreter, probes) => {
                if let Some(pid) = NonZeroU32::new(self.facts.pid) {
                    probes.adjust(&shared.kernel, (pid, interpreter), self.facts.habits.python)?;
                }
                let now = Instant::now();
                let grace_is_over = self.warn_at.take_if(|time| *time <= now).is_some();
                if grace_is_over
                    && expects_sdk
                    && let Err(refusal) = interpreter.sdk_version()
                {
                    let problem = format!("is watched, but not traced yet: {refusal}");
                    shared.warn(&self.facts, &problem);
                }
                Ok(self.warn_at)
            }
            State::Unread { .. } | State::Refused | State::Excluded => Ok(None),
        }
    }

    /// Whether the lack of an SDK deserves a warning.
    fn expects_sdk(&self, shared: &Shared) -> bool {
        !shared.options.lock().all && self.facts.borrows_span == 0
    }

    fn refuse(&mut self, shared: &Shared, problem: &str) {
        shared.warn(&self.facts, problem);
        self.state = State::Refused;
    }

    /// Sets the next look at a process that cannot be read yet, and warns once its grace is over.
    fn retry_later(
        &mut self,
        retry: Duration,
        error: &anyhow::Error,
        shared: &Shared,
    ) -> Option<Instant> {
        let now = Instant::now();
        let refusal = error.downcast_ref::<Refusal>();
        self.in_line = matches!(refusal, Some(Refusal::Busy)) || error.is::<DetachBacklog>();
        let (longest, warn_at) = if self.in_line {
            (LAST_RETRY_IN_LINE, Some(self.first_seen + SDK_GRACE))
        } else {
            (LAST_RETRY, self.warn_at)
        };
        let is_no_sdk = refusal.is_some_and(Refusal::is_no_sdk);
        let warn_at = warn_at.filter(|&time| now < time);
        if warn_at.is_none() && (self.expects_sdk(shared) || !is_no_sdk) {
            let problem = format!("is watched, but not traced yet: {error:#}");
            shared.warn(&self.facts, &problem);
        }
        self.state = State::Unread {
            retry: (retry * 2).min(longest),
        };
        // From here on, a change in its facts shows that it has mapped more code.
        let is_over = is_no_sdk && warn_at.is_none();
        warn_at
            .into_iter()
            .chain((!is_over).then_some(now + retry))
            .min()
    }

    fn start_reading(&self, pid: NonZeroU32, shared: &Shared) -> Result<State> {
        let (facts, kernel) = (&self.facts, &*shared.kernel);
        let found = shared.inspector.process(pid_of(facts))?;
        shared.notices.send(Notice::Started(
            facts.id,
            Surroundings {
                default_service: select::service_from_environment(pid_of(facts)),
                container_id: select::container_id(pid_of(facts)),
            },
        ));
        // The pid may have passed to a process that is no target, while its binary was read.
        ensure!(kernel.is_current(facts), Refusal::Gone);
        let state = match found {
            Found::Go(program) => {
                let is_its_own = |probes: &mut GoProbes| probes.are_for(pid, &program);
                let prepared = shared.prepared.lock().extract_if(.., is_its_own).next();
                let mut probes = match prepared {
                    Some(probes) => probes,
                    None => {
                        self.check_room_for_probes(kernel)?;
                        GoProbes::attach(kernel, program, pid, shared.go_every_span)?
                    }
                };
                probes.program().check_probes_reach(pid_of(facts))?;
                probes.serve(kernel, facts.id)?;
                probes.shortfalls().iter().for_each(|shortfall| {
                    shared.warn(facts, &format!("is traced, but {shortfall}"))
                });
                State::Go(probes)
            }
            Found::Python(interpreter) => {
                let reader = Reader {
                    runtime: Runtime::PYTHON,
                    python: interpreter.layout(),
                    ..Reader::zeroed()
                };
                kernel.set_reader(facts.id, reader)?;
                State::Python(interpreter, PythonProbes::new(self.at_start))
            }
        };
        log::debug!("tracing pid {pid}");
        Ok(state)
    }

    fn check_room_for_probes(&self, kernel: &Kernel) -> Result<(), DetachBacklog> {
        let limit = if self.first_seen.elapsed() < SHORT_LIFE {
            DETACH_BACKLOG
        } else {
            DETACH_LIMIT
        };
        (kernel.detaches_pending() < limit)
            .then_some(())
            .ok_or(DetachBacklog)
    }
}

impl Shared {
    pub fn new(kernel: Arc<Kernel>, options: &Options, notices: Notices) -> Self {
        Self {
            kernel,
            notices,
            inspector: Inspector::default(),
            prepared: Mutex::default(),
            warned: Mutex::default(),
            go_every_span: options.go_every_span,
            options: Mutex::new(options.clone().into()),
        }
    }

    pub fn set_options(&self, options: &Options) {
        *self.options.lock() = options.clone().into();
    }

    /// `service` is the process's own, for which the options may have another.
    fn check(
        &self,
        pid: Pid,
        program: Option<&Path>,
        service: Option<&str>,
    ) -> Result<(), Exclusion> {
        let options = Arc::clone(&self.options.lock());
        let service = options.service_name.as_deref().or(service);
        options.filter.check_process(pid, program, service)
    }

    /// Adopts the command. A Go program can make a span and exit within a millisecond, so its probes go on now;
    /// the kernel applies them when it maps the file.
    pub fn prepare(&self, command: &HeldCommand) -> Result<()> {
        self.kernel.survey([(command.pid, Order::ADOPT)])?;
        let pid = NonZeroU32::try_from(command.pid.as_raw().cast_unsigned())?;
        let files = command
            .programs
            .iter()
            .filter(|path| self.check(command.pid, Some(path), None).is_ok())
            .filter_map(|path| File::open(path).ok());
        let mut prepared = Vec::<GoProbes>::new();
        for program in files.filter_map(|file| self.inspector.go_program(file)) {
            if !prepared.iter().any(|probes| probes.are_for(pid, &program)) {
                let probes = GoProbes::attach(&self.kernel, program, pid, self.go_every_span)?;
                prepared.push(probes);
            }
        }
        *self.prepared.lock() = prepared;
        Ok(())
    }

    pub fn has_warned(&self) -> bool {
        !self.warned.lock().is_empty()
    }

    /// Warns once for each executable and problem, and not of a process that has gone meanwhile.
    pub fn warn(&self, facts: &Facts, problem: &str) {
        let executable = select::describe(pid_of(facts));
        let message = format!("({executable}) {}", crate::text::printable(problem));
        let mut warned = self.warned.lock();
        if warned.len() < WARNING_LIMIT
            && self.kernel.is_current(facts)
            && warned.insert(message.clone())
        {
            log::warn!("pid {} {message}", facts.pid);
        }
    }
}

pub fn pid_of(facts: &Facts) -> Pid {
    Pid::from_raw(facts.pid.cast_signed())
}
