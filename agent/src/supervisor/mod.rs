//! Starts the tracing stages, wires them together, and stops them.

mod go_probes;
mod options;
mod pump;
mod python_probes;
mod scope;
mod signals;
mod target;
mod targets;

use std::{
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::Signal,
    },
    time::ClockId,
    unistd::Pid,
};
pub use options::{Options, parse_pid};
use tokio::{
    sync::{mpsc, oneshot},
    time::{self, MissedTickBehavior},
};

pub use self::targets::MOST_WORKERS;
use self::{
    pump::{Named, Outlet, Pump},
    scope::Scope,
    signals::Signals,
    target::Shared,
    targets::Targets,
};
use crate::{
    account::Account,
    join::{self, Join, KernelSpan, Naming},
    kernel::{Kernel, Settings},
    select::{HeldCommand, RunningCommand},
};

/// How often folds are flushed. The join counts its time in these.
const SWEEP: Duration = Duration::from_millis(200);
/// The time between rescans is this many times what the last one took, within these bounds.
const RESCAN_REST: u32 = 1000;
const RESCAN_SOONEST: Duration = Duration::from_millis(900);
const RESCAN_LATEST: Duration = Duration::from_secs(4);
/// How long a command gets to end after a signal, before the agent leaves it running.
const COMMAND_GRACE: Duration = Duration::from_secs(10);

/// Takes finished spans, on the reader's thread: it must never wait.
pub type Sink = Box<dyn FnMut(Vec<KernelSpan>) + Send>;

/// How the subcommand connects the tracing stages to the rest.
pub struct Wiring {
    pub sink: Sink,
    pub account: Arc<Account>,
    /// Where spans are exported to. Calls to these peers are an SDK's own export, and make no span.
    pub otlp_peers: Vec<SocketAddr>,
    /// Variables to set (`Some`) or remove (`None`) for `-- COMMAND`.
    pub command_env: Vec<(String, Option<String>)>,
    pub reloads: Option<mpsc::Receiver<Reload>>,
}

/// Options whose targets have been found.
#[derive(Clone)]
pub struct Plan {
    options: Options,
    scope: Scope,
    host_name: String,
}

/// What to go on with, in place of the plan and the wiring so far.
pub struct Reload {
    pub plan: Plan,
    pub sink: Sink,
    pub otlp_peers: Vec<SocketAddr>,
    /// Told when the new targets are traced.
    pub applied: oneshot::Sender<()>,
}

impl Plan {
    /// Fails at once for what is the user's to correct, before anything is loaded or changed.
    pub fn check(options: Options, running: Option<&Self>) -> Result<Self> {
        let own_pid = procfs::process::Process::myself().map(|process| process.pid);
        ensure!(
            own_pid.is_ok_and(|pid| pid == Pid::this().as_raw()),
            "/proc does not show kernspan's own pid namespace; mount it, as `unshare --mount-proc` does"
        );
        if running.is_none() {
            options.command.first().map(HeldCommand::find).transpose()?;
        }
        let none = Scope::default();
        Ok(Self {
            scope: Scope::find(&options, running.map_or(&none, |plan| &plan.scope))?,
            host_name: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
            options,
        })
    }

    fn for_pump(&self, sink: Sink, otlp_peers: Vec<SocketAddr>) -> (join::Config, Outlet) {
        let config = join::Config {
            detail: self.options.detail,
            naming: Naming {
                host_name: self.host_name.clone(),
                service_name: self.options.service_name.clone(),
            },
            otlp_peers,
        };
        let filter = self.options.filter.clone();
        (config, Outlet { sink, filter })
    }
}

/// Traces until the targets end or a signal comes; every span has reached the sink on return.
pub async fn trace(plan: Plan, wiring: Wiring) -> Result<ExitCode> {
    let signals = Signals::listen()?;
    let (kernel, ring) = Kernel::load(Settings {
        ring_bytes: plan.options.ring_mib << 20,
    })?;
    kernel.follow_processes()?;
    let kernel = Arc::new(kernel);

    let (config, outlet) = plan.for_pump(wiring.sink, wiring.otlp_peers);
    let join = Join::new(config, Arc::clone(&wiring.account));
    let (names_out, names) = mpsc::unbounded_channel();
    let pump = Pump::start(ring, join, outlet, names_out)?;
    let Plan {
        options, mut scope, ..
    } = plan;
    let shared = Arc::new(Shared::new(Arc::clone(&kernel), &options, pump.notices()));

    // Forked first, so that it keeps the limit on open files that the user gave.
    let held = options
        .command
        .split_first()
        .map(|(name, arguments)| HeldCommand::fork(name, arguments, &wiring.command_env));
    let held = held.transpose()?;
    // Each Go process takes a dozen descriptors.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

    scope.replace(&Scope::default(), None, &kernel)?;
    let targets = Targets::new(Arc::clone(&shared));
    if let Some(held) = &held {
        shared.prepare(held)?;
    }
    let supervisor = Supervisor {
        kernel: &kernel,
        pump: &pump,
        account: &wiring.account,
        scope,
        targets,
        next_rescan: Instant::now(),
        held,
        command: None,
        reloading: None,
    };
    let outcome = supervisor.run(signals, names, wiring.reloads).await;

    let last_sweep = kernel
        .silence()
        .and_then(|()| kernel.sweep())
        .and_then(|()| kernel.report(&wiring.account));
    let saw_sampled_span = pump.finish()?;
    if !saw_sampled_span && !shared.has_warned() {
        log::warn!(
            "no target showed a sampled span of an OpenTelemetry SDK while it was traced; check the sampler and any filter, and see `kernspan doctor --pid`"
        );
    }
    last_sweep.and(outcome)
}

struct Supervisor<'a> {
    kernel: &'a Kernel,
    pump: &'a Pump,
    account: &'a Account,
    scope: Scope,
    targets: Targets,
    next_rescan: Instant,
    /// The command, until the other targets are traced.
    held: Option<HeldCommand>,
    command: Option<RunningCommand>,
    reloading: Option<oneshot::Sender<()>>,
}

impl Supervisor<'_> {
    async fn run(
        mut self,
        mut signals: Signals,
        mut names: mpsc::UnboundedReceiver<Named>,
        reloads: Option<mpsc::Receiver<Reload>>,
    ) -> Result<ExitCode> {
        let events = self.kernel.event_signal()?;
        let mut reloads = reloads.unwrap_or_else(|| mpsc::channel(1).1);
        let mut sweeps = time::interval(SWEEP);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stopping: Option<(Signal, Instant)> = None;
        loop {
            self.targets.attend();
            if self.targets.become_settled() {
                self.announce()?;
            }
            if let Some(status) = self.end(stopping)? {
                return Ok(status);
            }
            tokio::select! {
                ready = events.readable() => ready?.clear_ready(),
                _ = signals.child.recv() => {}
                progress = self.targets.progress() => progress?,
                Some((process, service)) = names.recv() => self.targets.name(process, service),
                _ = sweeps.tick() => self.sweep()?,
                Some(reload) = reloads.recv(), if self.targets.is_settled() => self.reload(reload),
                signal = signals.stop.recv() => {
                    let Some(command) = &self.command else {
                        return Ok(ExitCode::SUCCESS);
                    };
                    command.pass_on(signal);
                    let grace = if stopping.is_none() { COMMAND_GRACE } else { Duration::ZERO };
                    stopping = Some((signal, Instant::now() + grace));
                }
            }
        }
    }

    /// The targets that existed at the start, or at a reload, are now traced.
    fn announce(&mut self) -> Result<()> {
        if let Some(applied) = self.reloading.take() {
            let _ = applied.send(());
        } else {
            log::info!("ready");
            self.command = self.held.take().map(HeldCommand::release).transpose()?;
        }
        Ok(())
    }

    /// The agent's status, if it is time to exit.
    fn end(&mut self, stopping: Option<(Signal, Instant)>) -> Result<Option<ExitCode>> {
        let Some(command) = &mut self.command else {
            let ended = self.held.is_none() && !self.scope.is_open() && self.targets.is_empty();
            if ended {
                log::info!("every target has exited");
            }
            return Ok(ended.then_some(ExitCode::SUCCESS));
        };
        if let Some(status) = command.status()? {
            let signal = stopping.map(|(signal, _)| signal);
            return Ok(Some(RunningCommand::exit_code(status, signal).into()));
        }
        let overdue = stopping.is_some_and(|(_, deadline)| Instant::now() >= deadline);
        if overdue {
            log::warn!(
                "the command (pid {}) has not ended, and is left running",
                command.pid
            );
        }
        Ok(overdue.then_some(ExitCode::SUCCESS))
    }

    /// All periodic work shares this timer, as waking costs more than most of it.
    fn sweep(&mut self) -> Result<()> {
        self.kernel.sweep()?;
        self.scope.follow_cgroups(self.kernel)?;
        if self.next_rescan <= Instant::now() {
            let before = ClockId::CLOCK_THREAD_CPUTIME_ID.now()?;
            self.rescan()?;
            let took = Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()? - before);
            let rest = (took * RESCAN_REST).clamp(RESCAN_SOONEST, RESCAN_LATEST);
            self.next_rescan = Instant::now() + rest;
        }
        Ok(())
    }

    /// Catches what no event tells of, and events that were lost.
    fn rescan(&mut self) -> Result<()> {
        self.kernel.survey([])?;
        self.targets.compare_with_kernel();
        self.kernel.unhook_calls_if_unused()?;
        self.kernel.report(self.account)
    }

    fn reload(&mut self, reload: Reload) {
        let (config, outlet) = reload.plan.for_pump(reload.sink, reload.otlp_peers);
        self.pump.reload(config, outlet);
        self.targets.set_options(&reload.plan.options);
        let old = std::mem::replace(&mut self.scope, reload.plan.scope);
        let command = self.command.as_ref().map(|command| command.pid);
        if let Err(error) = self.scope.replace(&old, command, self.kernel) {
            log::error!("the targets are changed only in part: {error:#}");
        }
        self.targets.look_at_all();
        self.reloading = Some(reload.applied);
    }
}
