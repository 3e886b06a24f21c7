//! What the agent's hooks cost a process that is no target. The untraced servers pay it too, so
//! comparing with them would hide it.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::getppid;

use crate::load::Load;
use crate::process::Process;
use crate::server::Server;

/// The time of a trivial system call, from the fastest of many short loops: noise only adds.
pub fn system_call_time() -> Duration {
    const LOOPS: u32 = 1000;
    const CALLS: u32 = 200;
    let time_loop = |_| {
        let start = Instant::now();
        for _ in 0..CALLS {
            black_box(getppid());
        }
        start.elapsed() / CALLS
    };
    (0..LOOPS).map(time_loop).min().unwrap_or_default()
}

/// Counts all of a server's system calls under load.
pub fn calls_per_request(server: &Server, path: &str) -> Result<f64> {
    let load = Load::connect([server.address], path)?;
    let summary = tempfile::NamedTempFile::new()?;
    let pid = server.process.pid();
    let mut strace = Process::spawn(
        Command::new("strace")
            .args(["--quiet=all", "--follow-forks", "--summary-only"])
            .args(["--summary-columns=calls", "--output"])
            .arg(summary.path())
            .arg(format!("--attach={pid}")),
    )?;
    let status = format!("/proc/{pid}/status");
    while std::fs::read_to_string(&status)?.contains("TracerPid:\t0") {
        if let Some(exit) = strace.0.try_wait()? {
            anyhow::bail!("strace cannot attach to the server: {exit}");
        }
        std::thread::yield_now();
    }
    let [requests] = load.saturate(Duration::from_millis(500))?;
    strace.terminate()?;

    let summary = std::fs::read_to_string(summary.path())?;
    let total = summary.lines().find_map(|line| line.strip_suffix("total"));
    let calls: f64 = total.context("strace gave no total")?.trim().parse()?;
    Ok(calls / f64::from(requests))
}
