//! Release builds. Cargo says where it put each executable, wherever its target directory is.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::host::Host;

/// Every crate that builds for the host; the agent's build script builds the probes.
pub const HOST_CRATES: [&str; 3] = ["--workspace", "--exclude", "kernspan-probes"];

/// What one `cargo build` reported.
pub struct Build {
    messages: Vec<Value>,
}

impl Build {
    pub fn release(host: &Host, selection: &[&str]) -> Result<Self> {
        eprintln!("$ cargo build --release {}", selection.join(" "));
        let report = host
            .cargo()
            .args(["build", "--release", "--locked"])
            .arg("--message-format=json-render-diagnostics")
            .args(selection)
            .read()?;
        let messages = report.lines().map(serde_json::from_str);
        Ok(Self {
            messages: messages.flatten().collect(),
        })
    }

    /// The agent and all tests, in one build, so that they share every dependency.
    pub fn with_tests(host: &Host) -> Result<Self> {
        Self::release(host, &[&HOST_CRATES[..], &["--bins", "--tests"]].concat())
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, false)
    }

    pub fn test_suite(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, true)
    }

    fn executable(&self, name: &str, is_test: bool) -> Result<PathBuf> {
        self.messages
            .iter()
            .filter(|built| built["target"]["name"] == name && built["profile"]["test"] == is_test)
            .find_map(|built| Some(Path::new(built["executable"].as_str()?).to_owned()))
            .with_context(|| format!("cargo built no executable named {name}"))
    }
}
