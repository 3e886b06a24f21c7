//! Starts the tracing stages, wires them together, and stops them.

mod go_probes;
mod options;
mod pump;
mod python_probe;
mod scope;
mod target;
mod targets;

use std::{
    collections::HashSet,
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kernspan_common::process::MAX_CGROUPS;
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::Signal,
    },
    unistd::Pid,
};
pub use options::{Options, parse_pid};
use tokio::{
    signal::unix::{self, SignalKind, signal},
    time::{self, MissedTickBehavior},
};

pub use self::targets::MOST_WORKERS;
use self::{pump::Pump, scope::Scope, target::Shared, targets::Targets};
use crate::{
    account::Account,
    join::{self, Detail, Join, KernelSpan, Naming},
    kernel::{Kernel, Settings},
    select::{self, Cgroup, HeldCommand, RunningCommand},
};

/// How often folds are flushed. The join counts its time in these.
const SWEEP: Duration = Duration::from_millis(200);
/// How often the targets are checked against the kernel's table and the cgroups.
const RESCAN: Duration = Duration::from_millis(500);
/// How long a command gets to end after a signal, before the agent leaves it running.
const COMMAND_GRACE: Duration = Duration::from_secs(10);

/// How the subcommand connects the tracing stages to the rest.
pub struct Wiring {
    /// Takes finished spans, on the reader's thread: it must never wait.
    pub sink: Box<dyn FnMut(Vec<KernelSpan>) + Send>,
    pub account: Arc<Account>,
    /// Where spans are exported to. Calls to these peers are an SDK's own export, and make no span.
    pub otlp_peers: Vec<SocketAddr>,
    /// Variables to set (`Some`) or remove (`None`) for `-- COMMAND`.
    pub command_env: Vec<(String, Option<String>)>,
}

/// Traces until the targets end or a signal comes; every span has reached the sink on return.
pub async fn trace(options: Options, wiring: Wiring) -> Result<ExitCode> {
    let cgroups = check_targets(&options)?;
    let mut signals = Signals::listen()?;
    let (kernel, ring) = Kernel::load(Settings {
        fold: options.detail == Detail::Folded,
        ring_bytes: options.ring_mib << 20,
        cgroups: cgroups.len() as u32,
        all: options.all,
    })?;
    kernel.follow_processes()?;

    let naming = Naming {
        host_name: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        service_name: options.service_name.clone(),
    };
    let config = join::Config {
        detail: options.detail,
        naming,
        otlp_peers: wiring.otlp_peers,
    };
    let pump = Pump::start(
        ring,
        Join::new(config, Arc::clone(&wiring.account)),
        wiring.sink,
    )?;
    let kernel = Arc::new(kernel);
    let shared = Arc::new(Shared::new(Arc::clone(&kernel), &options, pump.notices()));
    let mut scope = Scope::new(cgroups, options.all);

    // Forked first, so that it keeps the limit on open files that the user gave.
    let held = options
        .command
        .split_first()
        .map(|(name, arguments)| HeldCommand::fork(name, arguments, &wiring.command_env));
    let held = held.transpose()?;
    // Each Go process takes a dozen descriptors.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

    adopt_with_descendants(&kernel, &options.pids)?;
    scope.rescan(&kernel)?;
    let mut targets = Targets::new(Arc::clone(&shared));
    if let Some(held) = &held {
        shared.prepare(held)?;
    }

    let outcome = supervise(
        &kernel,
        scope,
        &mut targets,
        held,
        &mut signals,
        &wiring.account,
    )
    .await;
    let last_sweep = kernel
        .silence()
        .and_then(|()| kernel.sweep(&wiring.account));
    let saw_sampled_span = pump.finish()?;
    if !saw_sampled_span && !shared.has_warned() {
        log::warn!(
            "no target showed a sampled span of an OpenTelemetry SDK while it was traced; check the sampler, and see `kernspan doctor --pid`"
        );
    }
    last_sweep.and(outcome)
}

/// Fails at once for what is the user's to correct, before anything is loaded.
fn check_targets(options: &Options) -> Result<Vec<Cgroup>> {
    let own_pid = procfs::process::Process::myself().map(|process| process.pid);
    ensure!(
        own_pid.is_ok_and(|pid| pid == Pid::this().as_raw()),
        "/proc does not show kernspan's own pid namespace; mount it, as `unshare --mount-proc` does"
    );
    options
        .pids
        .iter()
        .try_for_each(|&pid| select::check_pid(pid))?;
    options.command.first().map(HeldCommand::find).transpose()?;
    ensure!(
        options.cgroups.len() <= MAX_CGROUPS as usize,
        "more than {MAX_CGROUPS} cgroups were given; give one above them"
    );
    options
        .cgroups
        .iter()
        .map(|path| Cgroup::find(path))
        .collect()
}

/// The kernel follows a target's forks. A child forked between a listing and its parent's adoption is in the next
/// listing; a few rounds catch all but a fork bomb's.
fn adopt_with_descendants(kernel: &Kernel, pids: &[Pid]) -> Result<()> {
    let mut adopted = HashSet::new();
    for _ in 0..if pids.is_empty() { 0 } else { 4 } {
        let new: Vec<_> = select::with_descendants(pids)?
            .into_iter()
            .filter(|&pid| adopted.insert(pid))
            .collect();
        if new.is_empty() {
            break;
        }
        kernel.adopt(&new, true)?;
    }
    Ok(())
}

async fn supervise(
    kernel: &Kernel,
    mut scope: Scope,
    targets: &mut Targets,
    mut held: Option<HeldCommand>,
    signals: &mut Signals,
    account: &Account,
) -> Result<ExitCode> {
    let events = kernel.event_signal()?;
    let mut sweeps = time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut rescans = time::interval(RESCAN);
    rescans.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut stopping: Option<(Signal, Instant)> = None;
    let mut command = None;
    loop {
        targets.attend();
        if targets.become_ready() {
            log::info!("ready");
            command = held.take().map(HeldCommand::release).transpose()?;
        }
        if let Some(command) = &mut command {
            if let Some(status) = command.status()? {
                return Ok(
                    RunningCommand::exit_code(status, stopping.map(|(signal, _)| signal)).into(),
                );
            }
            if stopping.is_some_and(|(_, deadline)| Instant::now() >= deadline) {
                log::warn!(
                    "the command (pid {}) has not ended, and is left running",
                    command.pid
                );
                return Ok(ExitCode::SUCCESS);
            }
        } else if held.is_none() && !scope.is_open() && targets.is_empty() {
            log::info!("every target has exited");
            return Ok(ExitCode::SUCCESS);
        }
        tokio::select! {
            ready = events.readable() => ready?.clear_ready(),
            _ = signals.child.recv() => {}
            progress = targets.progress() => progress?,
            _ = sweeps.tick() => kernel.sweep(account)?,
            _ = rescans.tick() => {
                scope.rescan(kernel)?;
                targets.compare_with_kernel();
                kernel.unhook_calls_if_unused()?;
            }
            signal = signals.stop.recv() => {
                let Some(command) = &command else {
                    return Ok(ExitCode::SUCCESS);
                };
                command.pass_on(signal);
                let grace = if stopping.is_none() { COMMAND_GRACE } else { Duration::ZERO };
                stopping = Some((signal, Instant::now() + grace));
            }
        }
    }
}

struct Signals {
    stop: StopSignals,
    child: unix::Signal,
}

struct StopSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Signals {
    fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let stop = StopSignals {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
        };
        Ok(Self {
            stop,
            child: listen(SignalKind::child())?,
        })
    }
}

impl StopSignals {
    async fn recv(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::SIGTERM,
            _ = self.interrupt.recv() => Signal::SIGINT,
        }
    }
}
