//! Measures what kernspan costs real HTTP servers. `docs/benchmarks.md` explains the method.

mod agent;
mod case;
mod daemon;
mod load;
mod process;
mod report;
mod server;
mod sink;
mod tax;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::case::{Case, Rig, Route, Runtime};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench --")]
struct Options {
    /// The servers to measure
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        default_value = "go,python"
    )]
    runtime: Vec<Runtime>,
    /// What each request does inside its span
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        default_value = "reply,file"
    )]
    route: Vec<Route>,
    /// The shares of requests that the SDK samples, as fractions or percentages
    #[arg(long, value_delimiter = ',', value_parser = ratio, default_value = "0.1%,10%,100%")]
    ratio: Vec<f64>,
    /// Rounds for each row, of about 3 seconds each
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure the agent among many processes, in place of the servers
    #[arg(long, hide = true)]
    daemon: bool,
    #[command(flatten)]
    programs: Programs,
}

/// What `cargo xtask bench` built.
#[derive(clap::Args)]
struct Programs {
    #[arg(long, hide = true)]
    agent: PathBuf,
    #[arg(long, hide = true)]
    go_server: PathBuf,
    #[arg(long, hide = true)]
    python: PathBuf,
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |n| (n, 100.0));
    (number.trim().parse::<f64>().ok())
        .map(|number| number / whole)
        .filter(|ratio| (0.0..=1.0).contains(ratio))
        .ok_or("give a fraction from 0 to 1, or a percentage such as 10%")
}

fn run(options: Options) -> Result<()> {
    if options.daemon {
        return daemon::run(options.programs);
    }
    let rig = Rig::new(options.programs)?;
    let mut rows = Vec::new();
    for &runtime in &options.runtime {
        for &route in &options.route {
            for &ratio in &options.ratio {
                let case = Case {
                    runtime,
                    route,
                    ratio,
                };
                eprintln!("bench: {case}");
                rows.push(rig.measure(case, options.rounds)?);
            }
        }
    }
    report::print(&rows);
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run(Options::parse()) {
        eprintln!("bench: error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_a_fraction_or_a_percentage() {
        assert_eq!(ratio("0.1"), Ok(0.1));
        assert_eq!(ratio(" 10 %"), Ok(0.1));
        for wrong in ["10", "-1%", "NaN", ""] {
            assert!(ratio(wrong).is_err(), "{wrong}");
        }
    }
}
