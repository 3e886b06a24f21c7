//! One row of the report: three equal servers on one core, one of them traced.

use std::fmt;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::agent::{Account, Agent};
use crate::load::{Load, REPLY};
use crate::process::Cores;
use crate::server::Server;
use crate::{Programs, sink, tax};

/// Outlasts the probe on every span start, which the agent drops once it knows a Go server.
const WARM_UP: Duration = Duration::from_secs(3);
const THROUGHPUT_ROUND: Duration = Duration::from_secs(2);
const LATENCY_ROUND: Duration = Duration::from_millis(600);

/// Where each server stands in an array of three.
pub const ALONE: usize = 0;
/// The same as `ALONE`: how the two differ is the noise.
pub const CONTROL: usize = 1;
pub const TRACED: usize = 2;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Runtime {
    Go,
    Python,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Route {
    /// Nothing
    Reply,
    /// Reads a small file
    File,
}

impl Route {
    fn path(self) -> &'static str {
        match self {
            Self::Reply => "/reply",
            Self::File => "/file",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub runtime: Runtime,
    pub route: Route,
    pub ratio: f64,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (self.ratio * 100.0) as f32;
        write!(f, "{:?} {}, {percent}%", self.runtime, self.route.path())
    }
}

pub struct Row {
    pub case: Case,
    /// For each round, each server's CPU time per request.
    pub cpu_per_request: Vec<[Duration; 3]>,
    pub latencies: [Vec<Duration>; 3],
    pub tax_per_call: Duration,
    pub calls_per_request: f64,
    /// Of one core, while the servers were saturated.
    pub agent_cpu_share: f64,
    pub agent_peak_bytes: u64,
    pub account: Account,
}

/// What all cases share.
pub struct Rig {
    programs: Programs,
    cores: Cores,
    endpoint: String,
    served_file: NamedTempFile,
}

impl Rig {
    pub fn new(programs: Programs) -> Result<Self> {
        let cores = Cores::divide()?;
        let mut served_file = NamedTempFile::new()?;
        served_file.write_all(REPLY)?;
        Ok(Self {
            programs,
            cores,
            endpoint: sink::start()?,
            served_file,
        })
    }

    pub fn measure(&self, case: Case, rounds: u16) -> Result<Row> {
        let servers = [self.serve(case)?, self.serve(case)?, self.serve(case)?];
        let path = case.route.path();
        let load = Load::connect(servers.each_ref().map(|server| server.address), path)?;

        let bare_call = tax::system_call_time();
        let target = servers[TRACED].process.pid();
        let agent = Agent::attach(&self.programs.agent, target, &self.endpoint)?;
        let hooked_call = tax::system_call_time();
        let mut traced_requests = load.saturate(WARM_UP)?[TRACED];

        let mut cpu_per_request = Vec::new();
        let mut latencies = [const { Vec::new() }; 3];
        let (mut agent_cpu, mut saturated) = (Duration::ZERO, Duration::ZERO);
        for _ in 0..rounds {
            let (start, agent_before) = (Instant::now(), agent.process.cpu_time()?);
            let before = cpu_times(&servers)?;
            let replies = load.saturate(THROUGHPUT_ROUND)?;
            let after = cpu_times(&servers)?;
            agent_cpu += agent.process.cpu_time()? - agent_before;
            saturated += start.elapsed();
            traced_requests += replies[TRACED];
            cpu_per_request.push(std::array::from_fn(|n| (after[n] - before[n]) / replies[n]));

            for (all, round) in latencies.iter_mut().zip(load.time(LATENCY_ROUND)?) {
                all.extend(round);
            }
        }
        // The machine's speed drifts, so each time is taken twice, and the better one counts.
        let hooked_call = hooked_call.min(tax::system_call_time());
        let agent_peak_bytes = agent.process.peak_resident_bytes().context("the agent")?;
        let account = agent.stop()?;
        let bare_call = bare_call.min(tax::system_call_time());

        // An agent that sees nothing is cheap, and proves nothing.
        let must_send = case.route == Route::File && f64::from(traced_requests) * case.ratio > 20.0;
        ensure!(account.sent > 0 || !must_send, "{case}: no span was sent");
        Ok(Row {
            case,
            cpu_per_request,
            latencies,
            tax_per_call: hooked_call.saturating_sub(bare_call),
            calls_per_request: tax::calls_per_request(&servers[CONTROL], path)?,
            agent_cpu_share: agent_cpu.div_duration_f64(saturated),
            agent_peak_bytes,
            account,
        })
    }

    fn serve(&self, case: Case) -> Result<Server> {
        let (program, script) = match case.runtime {
            Runtime::Go => (&self.programs.go_server, None),
            Runtime::Python => (&self.programs.python, Some("bench/apps/python/server.py")),
        };
        let mut command = Command::new(program);
        command.args(script).arg(self.served_file.path());
        (self.cores).on_servers_core(|| Server::start(command, case.ratio, &self.endpoint))?
    }
}

fn cpu_times(servers: &[Server; 3]) -> Result<[Duration; 3]> {
    let [first, second, third] = servers.each_ref().map(|server| server.process.cpu_time());
    Ok([first?, second?, third?])
}
