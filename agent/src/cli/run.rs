//! `kernspan run`: trace the targets and export their kernel spans.

use std::{process::ExitCode, sync::Arc};

use crate::{
    account::Account,
    export::{self, Environment, Exporter, Metrics},
    supervisor::{self, Wiring},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    tracing: supervisor::Options,
    #[command(flatten)]
    export: export::Options,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let env = Environment::of_process();
    let account = Arc::new(Account::default());
    let exporter = Exporter::start(&args.export, &env, Arc::clone(&account))?;
    let metrics = Metrics::start(&args.export, &env, &account).await?;
    let wiring = Wiring {
        sink: exporter.sink(),
        account: Arc::clone(&account),
        otlp_peers: exporter.otlp_peers(&env).await,
        command_env: Vec::new(),
    };
    let outcome = supervisor::trace(args.tracing, wiring).await;
    exporter.finish().await;
    let status = outcome?;
    metrics.finish().await;
    log::info!("{account}");
    Ok(status)
}
