//! `cargo xtask vm`: proof that nothing rests on a kernel newer than the oldest supported one.

mod guest;
mod kernel;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use xshell::cmd;

use self::guest::Job;
use self::kernel::Kernel;
use crate::build::Build;
use crate::host::{Host, variable};
use crate::{setup, test};

/// The end-to-end tests that are light enough for an emulated processor.
const GUEST_TESTS: &str = "guest::";

#[derive(clap::Args)]
pub struct Options {
    /// Boot this kernel: DIR/boot/vmlinuz-RELEASE, with its modules in DIR/lib/modules/RELEASE
    #[arg(long, value_name = "IMAGE")]
    kernel: Option<PathBuf>,
    /// Fail if the guest runs for longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    timeout: u32,
    /// Run this instead of the tests, and build nothing
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(host: &Host, options: &Options) -> Result<ExitCode> {
    ensure!(
        env::consts::ARCH == "x86_64",
        "the guest is x86-64 and runs the host's programs, so the host must be x86-64 too"
    );
    let kernel = match &options.kernel {
        Some(image) => Kernel::from_image(image)?,
        None => Kernel::oldest_supported(host)?,
    };
    if options.command.is_empty() {
        return run_tests(host, &kernel, options.timeout);
    }
    let agent = variable("KERNSPAN_BIN").unwrap_or_default();
    let job = Job {
        command: options.command.clone(),
        folder: env::current_dir()?,
        variables: &test::environment(host, &agent),
    };
    guest::run(host, &kernel, &job, options.timeout)
}

fn run_tests(host: &Host, kernel: &Kernel, timeout: u32) -> Result<ExitCode> {
    setup::run(host)?;
    test::fixtures::pythons(host)?;
    test::fixtures::go_applications(host)?;
    let build = Build::with_tests(host)?;
    let (agent, suite) = (build.program("kernspan")?, build.test_suite("e2e")?);

    // A filter that matches nothing passes.
    let listed = cmd!(host.sh, "{suite} --list {GUEST_TESTS}").read()?;
    ensure!(
        listed.lines().any(|line| line.ends_with(": test")),
        "no test's name contains {GUEST_TESTS}"
    );

    let command = [&*suite.to_string_lossy(), GUEST_TESTS, "--test-threads=1"].map(str::to_owned);
    let job = Job {
        command: command.to_vec(),
        folder: host.workspace.join("tests"),
        variables: &test::environment(host, &agent),
    };
    guest::run(host, kernel, &job, timeout)
}
