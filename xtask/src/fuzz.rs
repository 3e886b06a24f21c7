//! `cargo xtask fuzz`: a long run of the tests in `fuzz/`, with a new seed.

use std::time::UNIX_EPOCH;

use anyhow::Result;
use xshell::cmd;

use crate::build::{Build, HOST_CRATES};
use crate::host::Host;
use crate::{setup, test};

#[derive(clap::Args)]
pub struct Options {
    /// Run for about this long, on one core
    #[arg(long, value_name = "N", default_value_t = 300)]
    seconds: u32,
    /// Repeat the run that had this seed
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub fn run(host: &Host, options: &Options) -> Result<()> {
    setup::run(host)?;
    test::fixtures::pythons(host)?;
    test::fixtures::go_applications(host)?;
    // A sum that wraps is a fault too, though a release build would not stop for it.
    let checked = "--config=profile.release.package.kernspan.overflow-checks=true";
    let selection = [&HOST_CRATES[..], &["--test", "readers", checked]].concat();
    let suite = Build::release(host, &selection)?.test_suite("readers")?;

    let listed = cmd!(host.sh, "{suite} --list --format=terse").read()?;
    let each = u64::from(options.seconds) * 1000 / listed.lines().count().max(1) as u64;
    let seed = options.seed.unwrap_or(UNIX_EPOCH.elapsed()?.as_secs());
    eprintln!("xtask: fuzzing with --seed {seed}");
    cmd!(host.sh, "nice {suite} --test-threads=1 --nocapture")
        .env("KERNSPAN_CACHE", host.cache.root())
        .env("KERNSPAN_FUZZ_SEED", seed.to_string())
        .env("KERNSPAN_FUZZ_MILLISECONDS", each.to_string())
        .run()?;
    Ok(())
}
