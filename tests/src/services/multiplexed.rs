//! Judges a run of a service whose requests share HTTP/2 connections. Nothing on those need be found.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use super::{
    owners::{Owner, owners},
    request::Request,
    run::{Run, Service},
    spans::{Role, ServiceSpan},
    strace::{self, SocketCall},
    verdict::assert_no_faults,
};
use crate::{Process, Program, Span};

/// More than any call moves, as a tag may be anywhere in it.
const ALL_DATA: usize = 65_536;

const PREFACE: &str = "PRI * HTTP/2.0";

impl Service {
    /// A call on a shared connection is reported only if it is one request's alone, and under that one.
    #[track_caller]
    pub fn assert_right_parent_or_silence(self) {
        let mut downstream = Process::spawn(Program::cached("go/services/h2-stock"));
        let url = downstream.wait_for("its URL", |server| {
            server.stdout().strip_suffix('\n').map(str::to_owned)
        });
        let run = self.env("APP_DOWNSTREAM", &url).run(ALL_DATA);
        drop(downstream);
        let judge = Judge {
            owners: owners(&run.calls, run.port),
            connections: Connection::all_of(&run.calls, run.port),
            run: &run,
        };
        let faults: Vec<_> = (run.spans.iter())
            .filter_map(|span| Some((judge.check(span).err()?, span)))
            .collect();
        println!("{}", run.account.line);
        assert_no_faults(&faults);

        let mut connections = judge.connections.values();
        assert!(
            connections.any(Connection::was_shared),
            "no calls overlapped"
        );
        let marks = run.spans.iter().filter_map(Span::mark).count();
        let entries = run.parents.iter().filter(|span| span.is_entry).count();
        assert!(
            marks * 100 >= entries * 95,
            "{marks} of {entries} requests had their mark found"
        );
    }
}

#[derive(Default)]
struct Connection {
    is_incoming: bool,
    /// For each request, the lines of strace's log from the first call with its tag to the last.
    streams: HashMap<Request, RangeInclusive<usize>>,
}

impl Connection {
    /// By their two ports, but for those of the test's clients, which are to `port`.
    fn all_of(calls: &[SocketCall], port: u16) -> HashMap<(u16, u16), Self> {
        let mut all: HashMap<_, Self> = HashMap::new();
        for call in calls.iter().filter(|call| call.local_port != port) {
            let connection = all.entry((call.local_port, call.peer_port)).or_default();
            connection.is_incoming |= !call.is_write() && call.text.contains(PREFACE);
            for request in Request::tagged_in(&call.text) {
                let lines = connection
                    .streams
                    .entry(request)
                    .or_insert(call.entry..=call.exit);
                *lines = *lines.start()..=call.exit;
            }
        }
        all
    }

    fn streams_during(&self, lines: RangeInclusive<usize>) -> impl Iterator<Item = Request> {
        let streams = self.streams.iter();
        streams
            .filter(move |(_, own)| own.start() <= lines.end() && lines.start() <= own.end())
            .map(|(request, _)| *request)
    }

    fn was_shared(&self) -> bool {
        let mut streams = self.streams.values();
        streams.any(|lines| self.streams_during(lines.clone()).count() > 1)
    }

    /// A call with no tag, as of headers or a ping, may be for any request that is under way.
    fn is_only_for(&self, request: Request, call: &SocketCall) -> bool {
        let mut claimants: HashSet<_> = Request::tagged_in(&call.text).collect();
        if claimants.is_empty() {
            claimants.extend(self.streams_during(call.entry..=call.exit));
        }
        self.streams.contains_key(&request) && claimants.iter().all(|&own| own == request)
    }

    /// The request that made the client may be the one to connect.
    fn is_served_by(&self, span: &ServiceSpan) -> bool {
        if self.is_incoming {
            span.role == Role::Server && !span.is_entry
        } else {
            span.role == Role::Client || span.is_entry
        }
    }
}

struct Judge<'a> {
    run: &'a Run,
    /// Holds for the calls on the connections of the test's clients.
    owners: Vec<Owner>,
    connections: HashMap<(u16, u16), Connection>,
}

impl Judge<'_> {
    fn check(&self, span: &Span) -> Result<(), String> {
        let parent = self.run.parent_of(span)?;
        let request = parent.request.ok_or("the trace is no request's")?;
        if let Some(mark) = span.mark() {
            let is_own = Request::tagged_in(mark).eq([request]) && parent.is_entry;
            return is_own
                .then_some(())
                .ok_or(format!("the mark is not of {parent:?}"));
        }
        if span.number("network.peer.port").is_none() || !strace::is_read_or_write(span) {
            return Ok(());
        }
        let index = strace::reported_by(span, &self.run.calls).ok_or("no such call was made")?;
        let call = &self.run.calls[index];
        let is_right = match self.connections.get(&(call.local_port, call.peer_port)) {
            Some(shared) => shared.is_only_for(request, call) && shared.is_served_by(parent),
            None => self.owners[index].admits(request) && parent.is_entry,
        };
        is_right.then_some(()).ok_or(format!(
            "the call is not this span's alone: {parent:?}\n  {call:?}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_one_requests_only_if_no_other_has_data_in_it_or_could_have() {
        let line = |data| format!("7 1.0 read(3<TCP:[127.0.0.1:1->127.0.0.1:2]>, {data:?}) = 1\n");
        let data = ["order-1.", "ping", "order-2.", "ping", "order-1. order-2."];
        let calls = strace::parse(&data.map(line).concat());
        let connection = &Connection::all_of(&calls, 80)[&(1, 2)];
        let owners = calls
            .iter()
            .map(|call| (1..=3).find(|&number| connection.is_only_for(Request(number), call)));
        assert!(owners.eq([Some(1), Some(1), Some(2), None, None]));
    }
}
