//! The thread that drains the ring through the join into the sink. It waits for nothing but the ring.

use std::{
    sync::mpsc::{self, Sender, TryRecvError},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Result, anyhow};

use crate::{
    join::{Join, KernelSpan, Notice},
    kernel::{Clock, Ring},
};

/// The longest that a record waits in a ring that is not filling.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
const BATCH: usize = 2048;

/// `None` stops the thread.
#[derive(Clone)]
pub struct Notices(Sender<Option<Notice>>);

impl Notices {
    pub fn send(&self, notice: Notice) {
        // If the thread has died, `Pump::finish` says so.
        let _ = self.0.send(Some(notice));
    }
}

pub struct Pump {
    notices: Notices,
    thread: JoinHandle<bool>,
}

impl Pump {
    pub fn start(
        mut ring: Ring,
        mut join: Join,
        mut sink: Box<dyn FnMut(Vec<KernelSpan>) + Send>,
    ) -> Result<Self> {
        let (sender, notices) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("kernspan-ring".into())
            .spawn(move || {
                let (mut stopping, mut more) = (false, false);
                loop {
                    // A notice must not overtake the records written before it.
                    while !stopping && !more {
                        match notices.try_recv() {
                            Ok(Some(notice)) => join.notice(notice),
                            Ok(None) | Err(TryRecvError::Disconnected) => stopping = true,
                            Err(TryRecvError::Empty) => break,
                        }
                    }
                    let (clock, mut spans) = (Clock::now(), Vec::new());
                    more = ring.drain(BATCH, |record| join.accept(record, clock, &mut spans));
                    if stopping && !more {
                        let saw_sampled_span = join.saw_sampled_span();
                        join.finish(&mut spans);
                        sink(spans);
                        return saw_sampled_span;
                    }
                    if !spans.is_empty() {
                        sink(spans);
                    }
                    if !more {
                        ring.wait(LONGEST_WAIT);
                    }
                }
            })?;
        Ok(Self {
            notices: Notices(sender),
            thread,
        })
    }

    pub fn notices(&self) -> Notices {
        self.notices.clone()
    }

    /// Empties the ring, to which nothing may still be writing, and says whether any sampled span was seen.
    pub fn finish(self) -> Result<bool> {
        let _ = self.notices.0.send(None);
        self.thread
            .join()
            .map_err(|_| anyhow!("the ring's reader failed; please report this"))
    }
}
