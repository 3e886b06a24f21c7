//! `cargo xtask`: everything that is not a plain `cargo build`. See `docs/development.md`.

mod bench;
mod build;
mod cache;
mod demo;
mod fuzz;
mod host;
mod lint;
mod setup;
mod test;
mod tools;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::host::Host;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what `cargo build --release` needs
    Setup {
        /// Take rust-src from conda-forge, on a machine where rustup cannot download it
        #[arg(long)]
        rust_src_from_conda: bool,
    },
    /// Build everything, and show the traces of a small service under load
    Demo,
    /// Build everything and run the tests (the end-to-end ones as root)
    Test {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run the guest tests, or a command, on Linux 6.1 in QEMU
    Vm(vm::Options),
    /// Feed damaged executables to the agent's readers for some minutes
    Fuzz(fuzz::Options),
    /// Check the formatting and lints of every language
    Lint,
    /// Measure the cost to real servers, and the speed of the agent's stages
    Bench(bench::Options),
}

fn run(task: Task) -> Result<ExitCode> {
    let host = Host::new()?;
    match task {
        Task::Setup {
            rust_src_from_conda,
        } => {
            if rust_src_from_conda {
                setup::rust_src_from_conda(&host)?;
            }
            setup::run(&host)?;
        }
        Task::Demo => demo::run(&host)?,
        Task::Test { filter } => test::run(&host, filter.as_deref())?,
        Task::Vm(options) => return vm::run(&host, &options),
        Task::Fuzz(options) => fuzz::run(&host, &options)?,
        Task::Lint => lint::run(&host)?,
        Task::Bench(options) => bench::run(&host, &options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        ExitCode::FAILURE
    })
}
