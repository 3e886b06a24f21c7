//! The command line: a file for each subcommand.

mod doctor;
mod ps;
mod run;
mod watch;

use std::{io::Write, process::ExitCode};

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};
use log::Level;

use crate::{
    config::{self, Sources},
    export::Environment,
};

/// Adds the kernel's side to the OpenTelemetry traces that your applications already send
#[derive(Debug, Parser)]
#[command(
    name = "kernspan",
    version,
    after_help = "Set KERNSPAN_LOG=debug to see more of what the agent does."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Trace processes, and send their system calls as child spans to an OTLP backend or a file
    #[command(
        override_usage = "kernspan run [--pid N]... [--cgroup PATH]... [--all] [OPTIONS] [-- COMMAND [ARG]...]"
    )]
    Run(config::Options),
    /// Trace processes, receive their own spans too, and draw whole traces in the terminal
    #[command(
        override_usage = "kernspan watch [--pid N]... [--cgroup PATH]... [--all] [OPTIONS] [-- COMMAND [ARG]...]"
    )]
    Watch(watch::Args),
    /// List processes with their runtime, SDK and service, and say why any cannot be traced
    Ps(ps::Args),
    /// Say what this host and a process support, and how to mend the rest
    Doctor(doctor::Args),
}

pub fn main() -> ExitCode {
    start_logging();
    execute().unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn execute() -> anyhow::Result<ExitCode> {
    let mut cli = Cli::command();
    let matches = cli.get_matches_mut();
    let (name, flags) = matches.subcommand().context("give a subcommand")?;
    let subcommand = cli.find_subcommand_mut(name).context("give a subcommand")?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(crate::supervisor::MOST_WORKERS + 16)
        .enable_all()
        .build()?;
    let outcome = match Cli::from_arg_matches(&matches)?.command {
        Command::Run(_) => {
            let sources = Sources::new(subcommand, flags, Environment::of_process())?;
            let config = sources.load()?;
            if !config.options.tracing.has_target() {
                subcommand
                    .error(ErrorKind::MissingRequiredArgument, run::NO_TARGET)
                    .exit();
            }
            runtime.block_on(run::main(sources, config))
        }
        Command::Watch(args) => runtime.block_on(watch::main(args)),
        Command::Ps(args) => {
            let config = Sources::new(subcommand, flags, Environment::of_process())?.load()?;
            ps::main(&args, &config.options.tracing)
        }
        Command::Doctor(args) => doctor::main(&args),
    };
    // What still blocks is a name look-up or a look at a process, which the exit ends too.
    runtime.shutdown_background();
    outcome
}

/// `KERNSPAN_LOG` sets the level of the agent and its kernel programs. The libraries stay quiet: they may log headers.
fn start_logging() {
    let level = std::env::var("KERNSPAN_LOG")
        .ok()
        .and_then(|level| level.trim().parse().ok());
    env_logger::Builder::new()
        .filter_module("kernspan", level.unwrap_or(log::LevelFilter::Info))
        .format(|out, record| match record.level() {
            Level::Error => writeln!(out, "kernspan: error: {}", record.args()),
            Level::Warn => writeln!(out, "kernspan: warning: {}", record.args()),
            _ => writeln!(out, "kernspan: {}", record.args()),
        })
        .init();
}
