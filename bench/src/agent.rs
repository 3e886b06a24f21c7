//! `kernspan run`, and its account.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use crate::process::Process;

const START_DEADLINE: Duration = Duration::from_secs(60);

pub struct Agent {
    pub process: Process,
    log: Receiver<String>,
}

/// From the agent's last line.
#[derive(Debug, PartialEq)]
pub struct Account {
    pub sent: u64,
    pub lost: u64,
}

impl Agent {
    /// Returns once `target` is traced.
    pub fn attach(program: &Path, target: Pid, endpoint: &str) -> Result<Self> {
        Self::start(
            Command::new(program)
                .args(["run", "--pid", &target.to_string()])
                .args(["--endpoint", endpoint, "--protocol", "http/protobuf"]),
        )
    }

    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(command.env_clear().stderr(Stdio::piped()))?;
        let stderr = BufReader::new(process.0.stderr.take().context("no pipe")?);
        let (sender, log) = mpsc::channel();
        thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                eprintln!("  {line}");
                let _ = sender.send(line);
            }
        });
        let next_line = || log.recv_timeout(START_DEADLINE);
        while next_line().context("the agent did not get ready")? != "kernspan: ready" {}
        Ok(Self { process, log })
    }

    pub fn stop(mut self) -> Result<Account> {
        let status = self.process.terminate()?;
        ensure!(status.success(), "the agent failed: {status}");
        let accounts = self.log.iter().filter_map(|line| Account::parse(&line));
        accounts.last().context("the agent gave no account")
    }
}

impl Account {
    fn parse(line: &str) -> Option<Self> {
        let number_before = |label| line.split_once(label)?.0.rsplit(' ').next()?.parse().ok();
        Some(Self {
            sent: number_before(" spans sent")?,
            lost: number_before(" lost")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use kernspan::account::{self, Class, Reason};

    use super::*;

    #[test]
    fn the_agents_own_summary_is_understood() {
        let summary = account::Account::default();
        let reason = Reason {
            class: Class::Lost,
            stage: "kernel",
            name: "ring_full",
            advice: "",
        };
        summary.add_sent(1200);
        summary.add_folded(5);
        summary.add_missing(reason, 7);
        let account = Account::parse(&format!("kernspan: {summary}"));
        assert_eq!(
            account,
            Some(Account {
                sent: 1200,
                lost: 7
            })
        );
        assert_eq!(Account::parse("kernspan: ready"), None);
    }
}
