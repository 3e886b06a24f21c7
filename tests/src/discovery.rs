//! For tests of which processes are traced, and when.

use std::{fs, ops::Range};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Agent, Process, Program, Report, Runtime, Span, now};

/// The path of a file in `apps/discovery/`.
pub fn helper(name: &str) -> String {
    format!("{}/apps/discovery/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// One call in a sampled span. Trials never overlap, so its time tells it from others.
pub struct Trial(Range<i64>);

impl Trial {
    pub fn run(app: &mut Process, runtime: Runtime) -> Self {
        let start = now();
        app.run(runtime.probe());
        Self(start..now())
    }

    pub fn span<'a>(&self, spans: &'a [Span]) -> Option<&'a Span> {
        let mut marks = spans.iter().filter(|span| span.mark().is_some());
        marks.find(|span| self.0.contains(&span.start))
    }

    pub fn is_in(&self, spans: &[Span]) -> bool {
        self.span(spans).is_some()
    }
}

/// A pid namespace of a test's own. Its processes die with it.
pub struct PidNamespace(Process);

impl PidNamespace {
    pub fn create() -> Self {
        let unshare = Program::new("unshare").args(["--pid", "--fork", "--kill-child"]);
        let keeper = Program::shell("echo ready; read -r _");
        Self(Process::start(unshare.wrapping(keeper)))
    }

    /// Runs `program` in the namespace, as the child of the process that is started.
    pub fn enter(&self, program: Program) -> Program {
        let namespace = format!("--pid=/proc/{}/ns/pid_for_children", self.0.pid());
        Program::new("nsenter")
            .args([&namespace, "unshare", "--mount-proc"])
            .wrapping(program)
    }

    /// Signals an agent that has entered a namespace.
    pub fn signal(agent: &Agent, signal: Signal) {
        let children = format!("/proc/{0}/task/{0}/children", agent.process.pid());
        let pid = fs::read_to_string(children).unwrap().trim().parse();
        kill(Pid::from_raw(pid.unwrap()), signal).unwrap();
    }

    pub fn stop(agent: &mut Agent) -> Report {
        Self::signal(agent, Signal::SIGTERM);
        let report = agent.wait();
        report.exit.assert_success();
        report
    }
}

/// What an agent holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    pub descriptors: u32,
    pub links: u32,
    pub map_entries: u32,
}

impl Census {
    pub fn of(agent: &Agent) -> Self {
        let arguments = [helper("census.py"), agent.process.pid().to_string()];
        let exit = Process::complete(Program::python("3.13").args(arguments));
        let numbers = exit.assert_success().stdout.split_whitespace();
        let mut numbers = numbers.map(|number| number.parse().unwrap());
        Self {
            descriptors: numbers.next().unwrap(),
            links: numbers.next().unwrap(),
            map_entries: numbers.next().unwrap(),
        }
    }
}
