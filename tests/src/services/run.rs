//! Runs a service under load in a cgroup, with the agent and strace both watching.

use std::{collections::HashSet, fs};

use nix::sys::signal::Signal;

use super::{
    request::Request,
    spans::ServiceSpan,
    strace::{self, SocketCall},
    traffic,
};
use crate::{Account, Agent, Cgroup, EVERY_CALL, Process, Program, Sink, Span, wait_for};

const LOG: &str = "strace.log";

/// A server that logs its URL, and whose workers each print `ready`.
pub struct Service {
    program: Program,
    workers: usize,
    requests_per_client: usize,
}

impl Service {
    /// Python with these arguments, which can name the modules in `apps/services/python`.
    pub fn python(arguments: &str, workers: usize) -> Self {
        let modules = concat!(env!("CARGO_MANIFEST_DIR"), "/apps/services/python");
        let program = Program::cached("services/bin/python")
            .args(arguments.split_whitespace())
            .env("PYTHONPATH", modules)
            .env("PYTHONDONTWRITEBYTECODE", "1");
        Self {
            program,
            workers,
            requests_per_client: 10,
        }
    }

    /// A command in `apps/services/go`, with its arguments.
    pub fn go(command: &str) -> Self {
        let mut words = command.split(' ');
        Self {
            program: Program::cached(&format!("go/services/{}", words.next().unwrap())).args(words),
            workers: 1,
            requests_per_client: 30,
        }
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        Self {
            program: self.program.env(name, value),
            ..self
        }
    }

    /// strace logs the first `data_length` bytes of each call.
    pub(super) fn run(self, data_length: usize) -> Run {
        let sink = Sink::start();
        let cgroup = Cgroup::create();
        let enter = Program::shell(r#"echo $$ > "$CGROUP/cgroup.procs" && exec "$@""#);
        let program = strace::program(LOG, data_length)
            .wrapping(enter.wrapping(self.program))
            .env("CGROUP", cgroup.path())
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &sink.url())
            .env("OTEL_BSP_SCHEDULE_DELAY", "100");
        let mut service = Witnessed {
            strace: Process::spawn(program),
            cgroup,
        };
        let port = service.strace.wait_for("the workers to start", |process| {
            let ready = process.stdout().matches("ready\n").count() == self.workers;
            logged_port(&process.stderr()).filter(|_| ready)
        });
        let target = ["--cgroup", service.cgroup.path()];
        let mut agent = Agent::start(Agent::program(EVERY_CALL).args(target));

        let requests = traffic::send_orders(port, self.requests_per_client);
        let parents = wait_for("the service's spans", || {
            let spans = ServiceSpan::received_by(&sink);
            are_complete(&spans, &requests).then_some(spans)
        });
        let report = agent.stop(Signal::SIGTERM);
        service.end();
        Run {
            port,
            parents,
            calls: strace::parse(&fs::read_to_string(service.strace.path(LOG)).unwrap()),
            spans: report.spans,
            account: report.account,
        }
    }
}

/// The three accounts of one run.
pub struct Run {
    pub port: u16,
    pub parents: Vec<ServiceSpan>,
    pub calls: Vec<SocketCall>,
    pub spans: Vec<Span>,
    pub account: Account,
}

impl Run {
    /// The span's parent, or what is wrong with it.
    pub fn parent_of(&self, span: &Span) -> Result<&ServiceSpan, String> {
        let parent = (self.parents.iter())
            .find(|parent| parent.id == span.parent_span_id && parent.trace == span.trace_id)
            .ok_or("the parent is no sampled span of the service")?;
        if parent.could_hold(span) {
            Ok(parent)
        } else {
            Err(format!("the call lies outside the time of {parent:?}"))
        }
    }
}

/// A service in its cgroup, and strace outside it.
struct Witnessed {
    strace: Process,
    cgroup: Cgroup,
}

impl Witnessed {
    /// strace completes its log, and exits, when the last worker is gone.
    fn end(&mut self) {
        fs::write(format!("{}/cgroup.kill", self.cgroup.path()), "1").unwrap();
        self.strace.wait();
    }
}

impl Drop for Witnessed {
    fn drop(&mut self) {
        self.end();
    }
}

fn logged_port(log: &str) -> Option<u16> {
    let (_, rest) = log.split_once("http://127.0.0.1:")?;
    rest.split_once([' ', '\n'])?.0.parse().ok()
}

/// A request's entry span ends last, and an SDK exports in that order.
fn are_complete(spans: &[ServiceSpan], requests: &[Request]) -> bool {
    let ended: HashSet<_> = (spans.iter())
        .filter(|span| span.is_entry)
        .filter_map(|span| span.request)
        .collect();
    let mut sampled = requests.iter().filter(|request| request.is_sampled());
    sampled.all(|request| ended.contains(request))
}
