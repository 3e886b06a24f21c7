//! The thread that drains the ring through the join into the sink. It waits for nothing but the ring.

use std::{
    io::{self, PipeReader, PipeWriter},
    os::fd::AsFd,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Result, anyhow};
use kernspan_common::process::ProcessId;
use tokio::sync::mpsc::UnboundedSender;

use super::{SWEEP, Sink};
use crate::{
    join::{self, Join, KernelSpan, Notice, Resource},
    kernel::{Clock, Ring},
    select::{Candidate, Filter},
};

/// The longest that a record waits in a ring that is not filling. After a quiet spell, it may wait a sweep's time.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
const BATCH: usize = 2048;

/// A process, and the service that its SDK names.
pub type Named = (ProcessId, String);

enum Message {
    Notice(Notice),
    Reload(Box<(join::Config, Outlet)>),
    Stop,
}

#[derive(Clone)]
pub struct Notices(Sender<Message>);

impl Notices {
    pub fn send(&self, notice: Notice) {
        // If the thread has died, `Pump::finish` says so.
        let _ = self.0.send(Message::Notice(notice));
    }
}

/// Where finished spans go.
pub struct Outlet {
    pub sink: Sink,
    pub filter: Filter,
}

impl Outlet {
    /// A process makes some spans before the supervisor learns that its service is excluded.
    fn deliver(&mut self, mut spans: Vec<KernelSpan>) {
        if !self.filter.is_empty() {
            let mut last: Option<(*const Resource, bool)> = None;
            spans.retain(|span| {
                let resource = Arc::as_ptr(&span.resource);
                last.take_if(|(judged, _)| *judged != resource);
                let judge = || (resource, self.admits(&span.resource));
                last.get_or_insert_with(judge).1
            });
        }
        if !spans.is_empty() {
            (self.sink)(spans);
        }
    }

    fn admits(&self, resource: &Resource) -> bool {
        let candidate = Candidate {
            service: join::service_name(resource),
            ..Candidate::default()
        };
        self.filter.check(&candidate).is_ok()
    }
}

pub struct Pump {
    notices: Notices,
    /// Closing it wakes the thread.
    alarm: PipeWriter,
    thread: JoinHandle<bool>,
}

impl Pump {
    pub fn start(
        ring: Ring,
        join: Join,
        outlet: Outlet,
        names: UnboundedSender<Named>,
    ) -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        let (bell, alarm) = io::pipe()?;
        let thread = thread::Builder::new()
            .name("kernspan-ring".into())
            .spawn(move || run(ring, join, outlet, (&messages, &bell), &names))?;
        Ok(Self {
            notices: Notices(sender),
            alarm,
            thread,
        })
    }

    pub fn notices(&self) -> Notices {
        self.notices.clone()
    }

    /// The old sink is dropped once it has had its last span.
    pub fn reload(&self, config: join::Config, outlet: Outlet) {
        let _ = self
            .notices
            .0
            .send(Message::Reload((config, outlet).into()));
    }

    /// Empties the ring, to which nothing may still be writing, and says whether any sampled span was seen.
    pub fn finish(self) -> Result<bool> {
        let _ = self.notices.0.send(Message::Stop);
        drop(self.alarm);
        self.thread
            .join()
            .map_err(|_| anyhow!("the ring's reader failed; please report this"))
    }
}

fn run(
    mut ring: Ring,
    mut join: Join,
    mut outlet: Outlet,
    (messages, bell): (&Receiver<Message>, &PipeReader),
    names: &UnboundedSender<Named>,
) -> bool {
    let (mut stopping, mut more) = (false, false);
    loop {
        // A notice must not overtake the records written before it.
        while !stopping && !more {
            match messages.try_recv() {
                Ok(Message::Notice(notice)) => join.notice(notice),
                Ok(Message::Reload(new)) => {
                    join.reload(new.0);
                    outlet = new.1;
                }
                Ok(Message::Stop) | Err(TryRecvError::Disconnected) => stopping = true,
                Err(TryRecvError::Empty) => break,
            }
        }
        let (clock, mut spans, mut busy) = (Clock::now(), Vec::new(), false);
        more = ring.drain(BATCH, |record| {
            busy = busy || !matches!(join::decode(record), Some(join::Record::Swept));
            join.accept(record, clock, &mut spans);
        });
        join.take_names().for_each(|named| _ = names.send(named));
        if stopping && !more {
            let saw_sampled_span = join.saw_sampled_span();
            join.finish(&mut spans);
            outlet.deliver(spans);
            return saw_sampled_span;
        }
        outlet.deliver(spans);
        if !more {
            ring.wait(if busy { LONGEST_WAIT } else { SWEEP }, bell.as_fd());
        }
    }
}
