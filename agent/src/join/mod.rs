//! Turns records into spans. It does no I/O and reads no clock: its time is the sweeps that the records mark.

mod decode;
mod held;
mod hold;
mod paths;
mod recent;
mod services;
mod span;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, num::NonZeroU32, sync::Arc};

pub use decode::{Record, decode};
use kernspan_common::{
    context::Attribution,
    process::ProcessId,
    record::{Call, Subprocess},
};
pub use services::{Naming, Surroundings, attribute, names_service, service_name};
pub use span::{KernelSpan, Resource, Subject};

use self::{
    held::{Calls, Totals, What},
    hold::{Hold, ParentKey},
    paths::Paths,
    recent::Recent,
    services::Services,
};
use crate::{
    account::{Account, Class, Reason},
    kernel::{Clock, Errno, KernelTime, Syscall},
};

const fn reason(class: Class, name: &'static str, advice: &'static str) -> Reason {
    Reason {
        class,
        stage: "join",
        name,
        advice,
    }
}

const BAD_RECORD: Reason = reason(
    Class::Lost,
    "bad_record",
    "a record from the kernel made no sense; please report this",
);
const PATH_UNKNOWN: Reason = reason(
    Class::Lost,
    "path_unknown",
    "spans went out without their path, which had not arrived; raise --ring-mib",
);
const SERVICE_UNKNOWN: Reason = reason(
    Class::Lost,
    "service_unknown",
    "calls were dropped, as the name of their service had not arrived; raise --ring-mib",
);
const OWN_EXPORT: Reason = reason(
    Class::Withheld,
    "sdk_export",
    "calls to the OTLP endpoint were left out",
);

/// How many spans a parent gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Detail {
    /// Repeats of one call on one file or peer become one span; slow calls stay single
    Folded,
    /// A span for each system call
    Calls,
}

pub struct Config {
    pub detail: Detail,
    pub naming: Naming,
    pub otlp_peers: Vec<SocketAddr>,
}

/// What the join must know of processes, and no record says.
pub enum Notice {
    Started(ProcessId, Surroundings),
    Ended(ProcessId),
}

pub struct Join {
    paths: Paths,
    services: Services,
    hold: Hold,
    /// By lender, its resource's address, and borrower.
    borrowed: Recent<(ProcessId, u64, Subprocess), Arc<Resource>, { 1 << 18 }>,
    otlp_peers: Vec<SocketAddr>,
    account: Arc<Account>,
    /// Processes that have ended, and the sweeps left until their last records are in.
    ended: Vec<(ProcessId, u8)>,
    released: Vec<(ParentKey, Calls)>,
}

impl Join {
    pub fn new(config: Config, account: Arc<Account>) -> Self {
        Self {
            paths: Paths::default(),
            services: Services::new(config.naming),
            hold: Hold::new(config.detail, Arc::clone(&account)),
            borrowed: Recent::default(),
            otlp_peers: config.otlp_peers,
            account,
            ended: Vec::new(),
            released: Vec::new(),
        }
    }

    /// Calls that are held already go out as they were folded.
    pub fn reload(&mut self, config: Config) {
        self.services.rename(config.naming);
        self.hold.set_detail(config.detail);
        self.otlp_peers = config.otlp_peers;
    }

    /// The first service of each process that has shown one since the last call.
    pub fn take_names(&mut self) -> impl Iterator<Item = (ProcessId, String)> {
        self.services.take_names()
    }

    pub fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Started(process, surroundings) => {
                self.services.set_surroundings(process, surroundings)
            }
            Notice::Ended(process) => self.ended.push((process, hold::SETTLING_SWEEPS as u8 + 1)),
        }
    }

    /// Takes one record, and adds to `spans` those that it completes.
    pub fn accept(&mut self, bytes: &[u8], clock: Clock, spans: &mut Vec<KernelSpan>) {
        match decode(bytes) {
            Some(Record::Call(call, tail)) => self.call(call, tail, clock),
            Some(Record::Name(name, text)) => self.paths.learn(name, text),
            Some(Record::Resource(resource)) => self.services.learn(resource),
            Some(Record::Verdict(verdict)) => {
                let parent = ParentKey {
                    process: verdict.process,
                    trace_id: verdict.trace_id,
                    span_id: verdict.span_id,
                    proviso: verdict.proviso,
                    batch: verdict.batch,
                };
                let next =
                    (verdict.confirmed != 0).then_some((verdict.next_proviso, verdict.next_batch));
                self.hold.judge(parent, next, &mut self.released);
            }
            Some(Record::Swept) => {
                self.hold.sweep(&mut self.released);
                self.forget_ended(spans);
            }
            None => self.account.add_missing(BAD_RECORD, 1),
        }
        self.emit(spans);
    }

    /// Gives up all that is held.
    pub fn finish(mut self, spans: &mut Vec<KernelSpan>) {
        self.hold.close(|_| true, &mut self.released);
        self.emit(spans);
    }

    /// Whether any process has had a sampled span.
    pub fn saw_sampled_span(&self) -> bool {
        self.services.learned_any()
    }

    fn call(&mut self, call: &Call, tail: &[u8], clock: Clock) {
        let key = &call.key;
        let Some(attribution) = Attribution::from_record(key.attribution) else {
            return self.account.add_missing(BAD_RECORD, 1);
        };
        let subject = self
            .paths
            .subject(&key.subject, tail, call.tail_cut != 0)
            .unwrap_or_else(|| {
                self.account.add_missing(PATH_UNKNOWN, 1);
                Subject::None
            });
        if matches!(&subject, Subject::Peer(peer) if self.otlp_peers.contains(peer)) {
            return self.account.add_missing(OWN_EXPORT, call.count.into());
        }
        let parent = ParentKey {
            process: key.process,
            trace_id: key.parent.trace_id,
            span_id: key.parent.span_id,
            proviso: key.proviso,
            batch: key.batch,
        };
        let calls = Calls {
            resource: key.parent.resource,
            what: What {
                attribution,
                subprocess: key.subprocess,
                call: Syscall(key.number),
                errno: Errno::from_record(key.errno),
                subject,
            },
            totals: Totals {
                start: clock.wall(KernelTime(call.first)),
                end: clock.wall(KernelTime(call.last)),
                count: call.count,
                total_ns: call.total_ns,
                max_ns: call.max_ns,
                value: call.value,
                tid: NonZeroU32::new(call.tid),
            },
        };
        self.hold.add(parent, calls, &mut self.released);
    }

    fn forget_ended(&mut self, spans: &mut Vec<KernelSpan>) {
        self.ended.iter_mut().for_each(|(_, sweeps)| *sweeps -= 1);
        let settled: foldhash::HashSet<_> = self
            .ended
            .extract_if(.., |(_, sweeps)| *sweeps == 0)
            .map(|(process, _)| process)
            .collect();
        if !settled.is_empty() {
            self.hold
                .close(|process| settled.contains(&process), &mut self.released);
            self.emit(spans);
            settled
                .into_iter()
                .for_each(|process| self.services.forget(process));
        }
    }

    fn emit(&mut self, spans: &mut Vec<KernelSpan>) {
        for (
            parent,
            Calls {
                resource,
                what,
                totals,
            },
        ) in self.released.drain(..)
        {
            let key = (parent.process, resource, what.subprocess);
            let Some(mut resource) = self.services.resource(parent.process, resource) else {
                self.account
                    .add_missing(SERVICE_UNKNOWN, totals.count.into());
                continue;
            };
            if what.subprocess.pid != 0 {
                resource = self.borrowed.get(key).unwrap_or_else(|| {
                    let Subprocess { pid, vpid } = what.subprocess;
                    let own = Arc::new(Resource {
                        pid,
                        vpid,
                        ..Resource::clone(&resource)
                    });
                    self.borrowed
                        .insert(key, Arc::clone(&own), 128 * own.attributes.len());
                    own
                });
            }
            if totals.count > 1 {
                self.account.add_folded((totals.count - 1).into());
            }
            spans.push(KernelSpan {
                resource,
                trace_id: bytemuck::must_cast(parent.trace_id),
                parent_id: parent.span_id.to_ne_bytes(),
                call: what.call,
                subject: what.subject,
                attribution: what.attribution,
                start: totals.start,
                end: totals.end,
                count: totals.count,
                total_ns: totals.total_ns,
                max_ns: totals.max_ns,
                value: totals.value,
                errno: what.errno,
                tid: totals.tid,
            });
        }
    }
}
