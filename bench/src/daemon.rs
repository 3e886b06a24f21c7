//! What the agent costs a host whose processes come and go, and how soon it traces a new one.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use crate::agent::Agent;
use crate::load::{Load, REPLY};
use crate::process::Process;
use crate::server::Server;
use crate::{Programs, sink};

/// The long-lived targets.
const GO_SERVERS: usize = 90;
const PYTHON_SERVERS: usize = 10;
const OTHERS: usize = 100;
/// The short processes, of which every fiftieth runs Go with the SDK.
const CHURN: &str = r#"for _ in $(seq 200); do
    "$@" > /dev/null & for _ in $(seq 49); do /bin/true; done; kill $!
done; wait"#;
/// Long enough for new processes to be given up on, and for probes to come off.
const SETTLING: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(20);
const NEWCOMERS: usize = 5;
const DEADLINE: Duration = Duration::from_secs(30);

/// A cgroup of the benchmark's own, and what runs in it.
struct Host {
    cgroup: PathBuf,
    programs: Programs,
    endpoint: String,
    directory: tempfile::TempDir,
}

pub fn run(programs: Programs) -> Result<()> {
    let host = Host::new(programs)?;
    let mut command = Command::new(&host.programs.agent);
    // Unfolded spans leave in order, so the first to arrive is the earliest.
    command
        .args(["run", "--detail", "calls", "--cgroup"])
        .arg(&host.cgroup);
    let agent = Agent::start(command.arg("--output").arg(host.output()))?;

    let mut long_lived = Vec::new();
    for (server, count) in [
        (Host::go as fn(&_) -> _, GO_SERVERS),
        (Host::python, PYTHON_SERVERS),
    ] {
        for _ in 0..count {
            long_lived.push(Server::start(server(&host), 1.0, &host.endpoint)?.process);
        }
    }
    for _ in 0..OTHERS {
        long_lived.push(Process::spawn(
            host.inside().arg("cat").stdin(Stdio::piped()),
        )?);
    }
    println!(
        "\nThe agent, with {} long-lived targets:\n",
        long_lived.len()
    );
    println!("| when | idle CPU, of one core | resident | peak resident | descriptors | threads |");
    println!("| --- |{}", " ---: |".repeat(5));
    print_idle("at first", &agent.process)?;
    ensure!(
        host.churn()?.0.wait()?.success(),
        "the short processes failed"
    );
    print_idle("after 10,000 short processes", &agent.process)?;

    println!(
        "\nFrom a new server's first span to its first traced call, the longest of {NEWCOMERS}:\n"
    );
    println!("| host | Go | Python |\n| --- | ---: | ---: |");
    for (name, churning) in [("quiet", false), ("with the short processes", true)] {
        let mut longest = [Duration::ZERO; 2];
        for _ in 0..NEWCOMERS {
            let _churn = churning.then(|| host.churn()).transpose()?;
            // Python starts slowly, so that the churn is well under way for Go.
            longest[1] = longest[1].max(host.delay(host.python())?);
            longest[0] = longest[0].max(host.delay(host.go())?);
        }
        let [go, python] = longest.map(|delay| delay.as_millis());
        println!("| {name} | {go} ms | {python} ms |");
    }
    agent.stop().map(drop)
}

fn print_idle(when: &str, agent: &Process) -> Result<()> {
    thread::sleep(SETTLING);
    let before = agent.cpu_time()?;
    thread::sleep(IDLE);
    let share = (agent.cpu_time()? - before).div_duration_f64(IDLE);
    let count = |name| fs::read_dir(format!("/proc/{}/{name}", agent.pid())).map(Iterator::count);
    println!(
        "| {when} | {:.2}% | {:.1} MB | {:.1} MB | {} | {} |",
        share * 100.0,
        agent.resident_bytes()? as f64 / 1e6,
        agent.peak_resident_bytes()? as f64 / 1e6,
        count("fd")?,
        count("task")?,
    );
    Ok(())
}

impl Host {
    fn new(programs: Programs) -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mount = mounts.lines().find(|line| line.contains(" cgroup2 "));
        let mount = mount.and_then(|line| line.split(' ').nth(1));
        let mount = PathBuf::from(mount.context("the benchmark needs cgroup v2")?);
        let host = Self {
            cgroup: mount.join(format!("kernspan-bench-{}", std::process::id())),
            programs,
            endpoint: sink::start()?,
            directory: tempfile::tempdir()?,
        };
        fs::create_dir(&host.cgroup).context("cannot make a cgroup")?;
        fs::write(host.reply(), REPLY)?;
        Ok(host)
    }

    fn output(&self) -> PathBuf {
        self.directory.path().join("spans.jsonl")
    }

    fn reply(&self) -> PathBuf {
        self.directory.path().join("reply")
    }

    /// Runs its further arguments in the cgroup.
    fn inside(&self) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#]);
        command.arg(&self.cgroup);
        command
    }

    fn go(&self) -> Command {
        let mut command = self.inside();
        command.arg(&self.programs.go_server).arg(self.reply());
        command
    }

    fn python(&self) -> Command {
        let server = concat!(env!("CARGO_MANIFEST_DIR"), "/apps/python/server.py");
        let mut command = self.inside();
        command
            .arg(&self.programs.python)
            .arg(server)
            .arg(self.reply());
        command
    }

    fn churn(&self) -> Result<Process> {
        let mut command = self.inside();
        command
            .args(["sh", "-c", CHURN, "sh"])
            .arg(&self.programs.go_server);
        Process::spawn(command.arg(self.reply()).stderr(Stdio::null()))
    }

    /// Loads a server from the moment that it listens. No other makes spans, so the next in the output are its own.
    fn delay(&self, server: Command) -> Result<Duration> {
        let mut output = File::open(self.output())?;
        output.seek(SeekFrom::End(0))?;
        let server = Server::start(server, 1.0, &self.endpoint)?;
        let (first_span, start) = (SystemTime::UNIX_EPOCH.elapsed()?, Instant::now());
        let load = Load::connect([server.address], "/file")?;
        let mut text = String::new();
        while start.elapsed() < DEADLINE {
            load.saturate(Duration::from_millis(1))?;
            thread::sleep(Duration::from_millis(2));
            output.read_to_string(&mut text)?;
            let whole_lines = &text[..text.rfind('\n').unwrap_or(0)];
            let starts = whole_lines.split(r#""startTimeUnixNano":""#).skip(1);
            let starts = starts.filter_map(|rest| rest.split('"').next()?.parse().ok());
            let delays =
                starts.filter_map(|start| Duration::from_nanos(start).checked_sub(first_span));
            if let Some(delay) = delays.min() {
                return Ok(delay);
            }
        }
        bail!("a new server was not traced in {DEADLINE:?}")
    }
}

impl Drop for Host {
    /// A churn that was cut short leaves a server behind.
    fn drop(&mut self) {
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        let start = Instant::now();
        while fs::remove_dir(&self.cgroup).is_err()
            && self.cgroup.exists()
            && start.elapsed() < DEADLINE
        {
            thread::sleep(Duration::from_millis(10));
        }
    }
}
