//! A running `kernspan run`, and what it reported.

use std::{fs, path::Path};

use nix::sys::signal::Signal;

use crate::{Exit, Process, Program, Runtime, Span, now, wait_until};

/// The options that turn folding off.
pub const EVERY_CALL: &[&str] = &["--detail", "calls"];

const OUTPUT: &str = "spans.jsonl";

pub struct Agent {
    /// With `-- COMMAND`, this also stands for the command, which shares its streams and directory.
    pub process: Process,
}

impl Agent {
    /// `kernspan run` with an output file, so that nothing goes to the network.
    pub fn program(options: &[&str]) -> Program {
        Program::kernspan()
            .args(["run", "--output", OUTPUT])
            .args(options)
    }

    pub fn program_for_command(options: &[&str], command: Program) -> Program {
        Self::program(options).args(["--"]).wrapping(command)
    }

    pub fn spawn(program: Program) -> Self {
        Self {
            process: Process::spawn(program),
        }
    }

    /// Starts the agent, and waits until it traces its targets.
    pub fn start(program: Program) -> Self {
        let mut agent = Self::spawn(program);
        agent.wait_for_message("kernspan: ready");
        agent
    }

    pub fn attach(target: &Process, options: &[&str]) -> Self {
        Self::start(Self::program(options).args(["--pid", &target.pid().to_string()]))
    }

    pub fn wait_for_message(&mut self, text: &str) {
        let said = |process: &Process| process.stderr().contains(text).then_some(());
        self.process
            .wait_for(&format!("the agent to say {text:?}"), said);
    }

    /// Has `app` make calls until one of them is reported.
    pub fn wait_until_tracing(&mut self, app: &mut Process, runtime: Runtime) {
        probe_until_reported(&self.process.path(OUTPUT), app, runtime, || {
            self.process.is_running()
        });
    }

    pub fn wait_until_tracing_command(&mut self, runtime: Runtime) {
        probe_until_reported(
            &self.process.path(OUTPUT),
            &mut self.process,
            runtime,
            || true,
        );
    }

    /// Waits for the agent to end by itself.
    pub fn wait(&mut self) -> Report {
        let exit = self.process.wait();
        let output = self.process.path(OUTPUT);
        Report {
            account: Account::parse(&exit.stderr),
            spans: read_spans(&output),
            exit,
        }
    }

    pub fn stop(&mut self, signal: Signal) -> Report {
        self.process.signal(signal);
        let report = self.wait();
        report.exit.assert_success();
        report
    }

    /// The spans written so far.
    pub fn spans(&self) -> Vec<Span> {
        read_spans(&self.process.path(OUTPUT))
    }

    /// The output file as it is.
    pub fn output(&self) -> String {
        fs::read_to_string(self.process.path(OUTPUT)).unwrap()
    }
}

fn probe_until_reported(
    output: &Path,
    app: &mut Process,
    runtime: Runtime,
    mut agent_runs: impl FnMut() -> bool,
) {
    let since = now();
    wait_until("a span of the application", || {
        assert!(agent_runs(), "the agent ended");
        app.run(runtime.probe());
        read_spans(output)
            .iter()
            .any(|span| span.start > since && span.mark().is_some())
    });
}

/// Leaves out a last line that is still being written.
fn read_spans(path: &Path) -> Vec<Span> {
    let output = fs::read(path).unwrap_or_default();
    let lines = output.split_inclusive(|&byte| byte == b'\n');
    lines
        .filter(|line| line.ends_with(b"\n"))
        .flat_map(Span::parse_request)
        .collect()
}

pub struct Report {
    pub exit: Exit,
    pub account: Account,
    pub spans: Vec<Span>,
}

/// The agent's last line: `12 spans sent, 3 calls folded, 2 lost (ring_full 2), 0 withheld`.
#[derive(Debug)]
pub struct Account {
    pub sent: u64,
    pub folded: u64,
    pub lost: u64,
    pub line: String,
}

impl Account {
    pub fn parse(stderr: &str) -> Self {
        let line = stderr.lines().last().unwrap_or_default();
        let number_before = |label| {
            let number = line
                .split_once(label)
                .and_then(|(before, _)| before.rsplit(' ').next());
            number
                .and_then(|number| number.parse().ok())
                .unwrap_or_else(|| panic!("the agent's last line is no account: {line:?}"))
        };
        Self {
            sent: number_before(" spans sent"),
            folded: number_before(" calls folded"),
            lost: number_before(" lost"),
            line: line.to_owned(),
        }
    }
}
