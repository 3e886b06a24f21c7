//! `cargo xtask test`.

pub mod fixtures;
mod musl;

use std::path::Path;

use anyhow::Result;

use crate::build::{Build, HOST_CRATES};
use crate::host::Host;
use crate::setup;

pub fn run(host: &Host, filter: Option<&str>) -> Result<()> {
    setup::run(host)?;
    fixtures::pythons(host)?;
    fixtures::go_applications(host)?;
    fixtures::services(host)?;
    fixtures::jaeger(host)?;
    let agent = Build::with_tests(host)?.program("kernspan")?;

    let runner = serde_json::to_string(&[host.workspace.join("xtask/test-runner.sh")])?;
    host.cargo()
        .args(["test", "--release", "--locked", "--no-fail-fast"])
        .args(HOST_CRATES)
        .arg(format!("--config=target.'cfg(all())'.runner={runner}"))
        .args(filter)
        .envs(environment(host, &agent))
        .run()?;
    Ok(())
}

/// Where the end-to-end tests find the agent and their fixtures.
pub fn environment<'a>(host: &'a Host, agent: &'a Path) -> [(&'static str, &'a Path); 2] {
    [
        ("KERNSPAN_BIN", agent),
        ("KERNSPAN_CACHE", host.cache.root()),
    ]
}
