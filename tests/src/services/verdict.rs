//! Judges a run of a service that calls a downstream service and a database.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use super::{
    owners::{Owner, owners},
    postgres::Postgres,
    run::{Run, Service},
    spans::{Role, ServiceSpan},
    strace::{self, SocketCall},
    traffic::Downstream,
};
use crate::Span;

const REQUIRED_PERCENT: i64 = 95;

/// A tag is within this many bytes of the start of a message.
const TAG_REACH: usize = 256;

impl Service {
    /// No call is under a wrong span, and nearly all the socket reads and writes that a sampled request
    /// makes once its server span has started are found.
    #[track_caller]
    pub fn assert_requests_own_their_calls(self) {
        let (database, downstream) = (Postgres::start(), Downstream::start());
        let run = self
            .env("APP_DATABASE", &database.url())
            .env(
                "APP_DOWNSTREAM",
                &format!("http://127.0.0.1:{}", downstream.port()),
            )
            .run(TAG_REACH);
        let judge = Judge {
            owners: owners(&run.calls, run.port),
            run: &run,
            downstream_port: downstream.port(),
            database_port: database.port,
        };
        // Its log would only bury a failure.
        drop(database);

        let mut found = HashSet::new();
        let faults: Vec<_> = (run.spans.iter())
            .filter_map(|span| Some((judge.check(span, &mut found).err()?, span)))
            .collect();
        let (mut table, mut total) = (String::new(), Tally::default());
        let tallies = judge.tally(&found);
        for ((leg, direction), tally) in &tallies {
            table += &format!("{:>18}: {tally}\n", format!("{leg:?} {direction}"));
            total.add(tally);
        }
        println!("{table}{:>18}: {total}\n{}", "all", run.account.line);

        assert_no_faults(&faults);
        let legs: HashSet<_> = tallies.keys().map(|(leg, _)| leg).collect();
        assert_eq!(legs.len(), 3, "strace saw calls on each leg");
        assert!(total.is_enough(), "too few were found: {total}");
    }
}

#[track_caller]
pub fn assert_no_faults(faults: &[(String, &Span)]) {
    let examples = faults.iter().take(5);
    let examples = examples.map(|(fault, span)| format!("\n{fault}\n  {span:?}"));
    assert!(
        faults.is_empty(),
        "{} spans are wrong, such as:{}",
        faults.len(),
        examples.collect::<String>()
    );
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Leg {
    Incoming,
    Downstream,
    Database,
}

impl Leg {
    fn is_served_by(self, role: Role) -> bool {
        match self {
            Self::Incoming => matches!(role, Role::Server | Role::Message),
            Self::Downstream => role == Role::Client,
            Self::Database => role == Role::Database,
        }
    }
}

struct Judge<'a> {
    run: &'a Run,
    owners: Vec<Owner>,
    downstream_port: u16,
    database_port: u16,
}

impl Judge<'_> {
    fn leg(&self, call: &SocketCall) -> Option<Leg> {
        match call.peer_port {
            _ if call.local_port == self.run.port => Some(Leg::Incoming),
            port if port == self.downstream_port => Some(Leg::Downstream),
            port if port == self.database_port => Some(Leg::Database),
            _ => None,
        }
    }

    /// Adds the index of the call that `span` reports to `found`.
    fn check(&self, span: &Span, found: &mut HashSet<usize>) -> Result<(), String> {
        let parent = self.run.parent_of(span)?;
        let Some(peer_port) = span.number("network.peer.port") else {
            return Ok(());
        };
        let request = parent.request.ok_or("the trace is no request's")?;
        if !strace::is_read_or_write(span) {
            let mut calls = self.run.calls.iter().zip(&self.owners);
            let is_its_peer = calls.any(|(call, &owner)| {
                i64::from(call.peer_port) == peer_port && owner == Owner::Request(request)
            });
            return (is_its_peer.then_some(())).ok_or("the peer is another request's".into());
        }

        let index = strace::reported_by(span, &self.run.calls).ok_or("no such call was made")?;
        let (call, owner) = (&self.run.calls[index], self.owners[index]);
        let leg = self.leg(call).ok_or("the call is the SDK's export")?;
        let fault = if !owner.admits(request) {
            "another request's"
        } else if !leg.is_served_by(parent.role) || self.was_succeeded(parent, span) {
            "another span's"
        } else if !found.insert(index) {
            "reported twice"
        } else {
            return Ok(());
        };
        Err(format!(
            "the call is {fault}: {leg:?}, {owner:?}\n  {call:?}\n  under {parent:?}"
        ))
    }

    /// Whether the parent had ended, and the request had gone on to its next query.
    fn was_succeeded(&self, parent: &ServiceSpan, span: &Span) -> bool {
        parent.ended_before(span.start)
            && self.run.parents.iter().any(|other| {
                (other.request, other.role) == (parent.request, parent.role)
                    && (parent.end..span.start).contains(&other.start)
            })
    }

    fn tally(&self, found: &HashSet<usize>) -> BTreeMap<(Leg, &'static str), Tally> {
        let entries: Vec<_> = self.run.parents.iter().filter(|s| s.is_entry).collect();
        let mut tallies: BTreeMap<_, Tally> = BTreeMap::new();
        for (index, (call, &owner)) in self.run.calls.iter().zip(&self.owners).enumerate() {
            let is_required = entries.iter().any(|entry| {
                entry.request.map(Owner::Request) == Some(owner) && entry.start <= call.time
            });
            if let Some(leg) = self.leg(call).filter(|_| is_required) {
                let direction = if call.is_write() { "writes" } else { "reads" };
                let was_found = i64::from(found.contains(&index));
                tallies.entry((leg, direction)).or_default().add(&Tally {
                    calls_made: 1,
                    calls_found: was_found,
                    bytes_made: call.bytes,
                    bytes_found: was_found * call.bytes,
                });
            }
        }
        tallies
    }
}

#[derive(Default)]
struct Tally {
    calls_made: i64,
    calls_found: i64,
    bytes_made: i64,
    bytes_found: i64,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.calls_made += other.calls_made;
        self.calls_found += other.calls_found;
        self.bytes_made += other.bytes_made;
        self.bytes_found += other.bytes_found;
    }

    fn is_enough(&self) -> bool {
        self.calls_found * 100 >= self.calls_made * REQUIRED_PERCENT
            && self.bytes_found * 100 >= self.bytes_made * REQUIRED_PERCENT
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} of {} calls, {} of {} bytes",
            self.calls_found, self.calls_made, self.bytes_found, self.bytes_made
        )
    }
}
