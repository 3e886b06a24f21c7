//! `kernspan run`: trace the targets and export their kernel spans.

use std::{pin::pin, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, ensure};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot},
    task::{self, JoinSet},
};

use crate::{
    account::Account,
    config::{Config, Sources},
    export::{Exporter, Metrics},
    supervisor::{self, Plan, Reload, Wiring},
};

pub const NO_TARGET: &str = "there is no target; give --pid N, --cgroup PATH, --all or -- COMMAND, or their keys in --config";

pub async fn main(sources: Sources, config: Config) -> Result<ExitCode> {
    // With no file to read again, the loss of its terminal ends the agent.
    let hangups = sources.has_file().then(|| signal(SignalKind::hangup()));
    let hangups = hangups.transpose().context("cannot listen for signals")?;
    let account = Arc::new(Account::default());
    let exporter = Exporter::start(&config.options.export, &config.env, Arc::clone(&account))?;
    let metrics = Metrics::start(&config.options.export, &config.env, &account).await?;
    let plan = Plan::check(config.options.tracing.clone(), None)?;
    let (reloads, reloads_in) = mpsc::channel(1);
    let wiring = Wiring {
        sink: exporter.sink(),
        account: Arc::clone(&account),
        otlp_peers: exporter.otlp_peers(&config.env).await,
        command_env: Vec::new(),
        reloads: Some(reloads_in),
    };
    let mut running = Running {
        sources,
        at_start: config,
        plan: plan.clone(),
        exporter,
        metrics,
        retired: JoinSet::new(),
        reloads,
        account,
    };
    let outcome = {
        let mut tracing = pin!(supervisor::trace(plan, wiring));
        tokio::select! {
            outcome = &mut tracing => outcome,
            () = running.reload_on(hangups) => tracing.await,
        }
    };
    running.exporter.finish().await;
    running.retired.join_all().await;
    let status = outcome?;
    running.metrics.finish().await;
    log::info!("{}", running.account);
    Ok(status)
}

/// What a reload replaces.
struct Running {
    sources: Sources,
    at_start: Config,
    plan: Plan,
    exporter: Exporter,
    metrics: Metrics,
    /// Earlier exporters, delivering what they were given.
    retired: JoinSet<()>,
    reloads: mpsc::Sender<Reload>,
    account: Arc<Account>,
}

impl Running {
    async fn reload_on(&mut self, hangups: Option<Signal>) {
        let Some(mut hangups) = hangups else { return };
        while hangups.recv().await.is_some() {
            match self.reload().await {
                Ok(()) => log::info!("reloaded"),
                Err(error) => log::error!("not reloaded, so the old settings stay: {error:#}"),
            }
            while self.retired.try_join_next().is_some() {}
        }
    }

    /// Changes nothing until all is found sound. The exporter is made anew each time, which opens the output
    /// file and reads the certificates again.
    async fn reload(&mut self) -> Result<()> {
        let (sources, old) = (self.sources.clone(), self.plan.clone());
        let account = Arc::clone(&self.account);
        // Any of these files may be slow to open, and the sweeps must go on.
        let opening = task::spawn_blocking(move || {
            let config = sources.load()?;
            ensure!(config.options.tracing.has_target(), NO_TARGET);
            let plan = Plan::check(config.options.tracing.clone(), Some(&old))?;
            let exporter = Exporter::start(&config.options.export, &config.env, account)?;
            Ok((config, plan, exporter))
        });
        let (config, plan, exporter) = opening.await??;
        let otlp_peers = exporter.otlp_peers(&config.env).await;
        self.metrics
            .redirect(&config.options.export, &config.env)
            .await?;

        let (applied, on_applied) = oneshot::channel();
        let reload = Reload {
            plan: plan.clone(),
            sink: exporter.sink(),
            otlp_peers,
            applied,
        };
        self.plan = plan;
        let old = std::mem::replace(&mut self.exporter, exporter);
        self.retired.spawn(old.finish_after_sinks());
        // These fail only as the agent ends.
        let _ = self.reloads.send(reload).await;
        let _ = on_applied.await;

        let fixed = config.needing_restart(&self.at_start);
        if !fixed.is_empty() {
            log::warn!("restart kernspan to change {}", fixed.join(" and "));
        }
        Ok(())
    }
}
