//! One of the servers under `apps/`.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::process::Process;

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
}

impl Server {
    /// Starts a server whose SDK samples `ratio` of the requests and exports to `endpoint`.
    pub fn start(mut command: Command, ratio: f64, endpoint: &str) -> Result<Self> {
        command
            .env_clear()
            .env("OTEL_SERVICE_NAME", "bench")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
            .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
            .env("OTEL_TRACES_SAMPLER_ARG", ratio.to_string())
            // Otherwise each Python has dictionaries, and so a speed, of its own.
            .env("PYTHONHASHSEED", "0")
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .stdout(Stdio::piped());
        let mut process = Process::spawn(&mut command)?;
        let mut port = String::new();
        BufReader::new(process.0.stdout.take().context("no pipe")?).read_line(&mut port)?;
        let port = port.trim().parse().context("a server did not start")?;
        Ok(Self {
            process,
            address: (Ipv4Addr::LOCALHOST, port).into(),
        })
    }
}
