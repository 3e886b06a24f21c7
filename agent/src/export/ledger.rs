//! Sees to it that every span handed to the exporter is counted exactly once, as sent or as lost.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::queue::Batch;
use crate::account::{Account, Class, Reason};

const fn loss(name: &'static str, advice: &'static str) -> Reason {
    Reason {
        class: Class::Lost,
        stage: "export",
        name,
        advice,
    }
}

pub const QUEUE_FULL: Reason = loss(
    "queue_full",
    "spans come faster than their destination takes them; check it, or sample fewer traces",
);
pub const OUTPUT_FAILED: Reason = loss(
    "output_failed",
    "spans could not be written to the output file, and are dropped until they can",
);
pub const UNAVAILABLE: Reason = loss(
    "backend_unavailable",
    "spans were dropped after several tries; check the endpoint and that the backend runs",
);
pub const REFUSED: Reason = loss(
    "backend_refused",
    "the backend refused spans; check the endpoint, protocol and headers, and the backend's log",
);
pub const FLUSH_TIMEOUT: Reason = loss(
    "flush_timeout",
    "spans were still waiting for their destination at exit, or after a reload",
);

pub struct Ledger {
    account: Arc<Account>,
    unsettled: AtomicU64,
    deliveries: AtomicU64,
}

impl Ledger {
    pub fn new(account: Arc<Account>) -> Self {
        Self {
            account,
            unsettled: AtomicU64::new(0),
            deliveries: AtomicU64::new(0),
        }
    }

    pub fn admit(&self, spans: usize) {
        self.unsettled.fetch_add(spans as u64, Relaxed);
    }

    pub fn lose(&self, reason: Reason, spans: usize) {
        self.account.add_missing(reason, self.take(spans as u64));
    }

    /// The last destination accepted the batch, but for `rejected` spans.
    pub fn settle(&self, batch: &Batch, rejected: usize) {
        if !batch.counted {
            let rejected = rejected.min(batch.spans.len());
            let accepted = batch.spans.len() - rejected;
            self.lose(REFUSED, rejected);
            self.account.add_sent(self.take(accepted as u64));
        }
    }

    /// A destination failed to take the batch. It may still go on to the next.
    pub fn fail(&self, batch: &mut Batch, reason: Reason) {
        if !std::mem::replace(&mut batch.counted, true) {
            self.lose(reason, batch.spans.len());
        }
    }

    /// Counts whatever is left as lost. A worker that finishes later changes nothing.
    pub fn write_off(&self) {
        self.account.add_missing(FLUSH_TIMEOUT, self.take(u64::MAX));
    }

    pub fn note_delivery(&self) {
        self.deliveries.fetch_add(1, Relaxed);
    }

    /// Grows while any destination is taking batches.
    pub fn deliveries(&self) -> u64 {
        self.deliveries.load(Relaxed)
    }

    fn take(&self, spans: u64) -> u64 {
        let subtract = |left: u64| left.saturating_sub(spans);
        self.unsettled.update(Relaxed, Relaxed, subtract).min(spans)
    }
}
