//! A bounded queue of compact spans, cut into batches as they arrive.
//!
//! The producer never waits for the consumer, who holds the lock only to unlink a batch.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::encode::encode_seeded;
use crate::join::{KernelSpan, Subject};

/// The memory that waiting spans may take: about 150,000 of them.
pub const CAPACITY_BYTES: usize = 20 << 20;
/// Encoded, a span takes ten times its compact size, so batches are kept short.
const BATCH_SPANS: usize = 1024;
/// gRPC receivers refuse more than 4 MiB by default.
const BATCH_WIRE_BYTES: usize = 1 << 20;
/// No span takes more on the wire, its path aside.
const SPAN_WIRE_BYTES: usize = 400;
/// How long a batch that is not full waits for more spans.
const LINGER: Duration = Duration::from_millis(100);

/// The spans of one request.
pub struct Batch {
    pub spans: Vec<KernelSpan>,
    /// Whether an earlier destination has already counted these spans as lost.
    pub counted: bool,
    id_seed: u64,
    due: Instant,
    wire_bytes: usize,
    held_bytes: usize,
}

impl Batch {
    fn new() -> Self {
        Self {
            spans: Vec::new(),
            counted: false,
            id_seed: fastrand::u64(..),
            due: Instant::now() + LINGER,
            wire_bytes: 0,
            held_bytes: 0,
        }
    }

    /// Gives the same request each time.
    pub fn encode(&self) -> ExportTraceServiceRequest {
        encode_seeded(&self.spans, self.id_seed)
    }

    fn is_full(&self) -> bool {
        self.spans.len() >= BATCH_SPANS || self.wire_bytes >= BATCH_WIRE_BYTES
    }

    fn add(&mut self, span: KernelSpan, held_bytes: usize) {
        let last = self.spans.last();
        if !last.is_some_and(|last| Arc::ptr_eq(&last.resource, &span.resource)) {
            let attributes = span.resource.attributes.iter();
            let sizes = attributes.map(|(key, value)| key.len() + value.len() + 16);
            self.wire_bytes += sizes.sum::<usize>();
        }
        self.wire_bytes += SPAN_WIRE_BYTES + path(&span).map_or(0, |path| path.len());
        self.held_bytes += held_bytes;
        self.spans.push(span);
    }
}

fn path(span: &KernelSpan) -> Option<&Arc<str>> {
    match &span.subject {
        Subject::File(path) | Subject::UnixPeer(path) => Some(path),
        Subject::None | Subject::Peer(_) => None,
    }
}

/// The span's own size, and its share of a path that others may hold too.
fn held_bytes(span: &KernelSpan) -> usize {
    const ALLOCATION_OVERHEAD: usize = 32;
    let share = |path: &Arc<str>| (path.len() + ALLOCATION_OVERHEAD) / Arc::strong_count(path);
    size_of::<KernelSpan>() + path(span).map_or(0, share)
}

pub struct Queue {
    capacity_bytes: usize,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    held_bytes: usize,
    closed: bool,
}

impl Queue {
    pub fn new(capacity_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity_bytes,
            state: Mutex::default(),
            changed: Notify::new(),
        })
    }

    /// Returns how many of `spans` found no room.
    pub fn push(&self, spans: Vec<KernelSpan>) -> usize {
        let mut refused = 0;
        let mut state = self.lock();
        let batches_before = state.batches.len();
        for span in spans {
            let held = held_bytes(&span);
            if state.closed || state.held_bytes + held > self.capacity_bytes {
                refused += 1;
                continue;
            }
            state.held_bytes += held;
            match state.batches.back_mut() {
                Some(batch) if !batch.is_full() => batch.add(span, held),
                _ => {
                    let mut batch = Batch::new();
                    batch.add(span, held);
                    state.batches.push_back(batch);
                }
            }
        }
        if state.batches.len() > batches_before {
            self.changed.notify_one();
        }
        refused
    }

    /// Takes over a batch from an earlier queue, or hands it back if there is no room.
    pub fn push_batch(&self, batch: Batch) -> Result<(), Batch> {
        let mut state = self.lock();
        if state.held_bytes + batch.held_bytes > self.capacity_bytes {
            return Err(batch);
        }
        state.held_bytes += batch.held_bytes;
        state.batches.push_back(batch);
        self.changed.notify_one();
        Ok(())
    }

    /// Makes what is queued due at once, and `next` end after it.
    pub fn close(&self) {
        self.lock().closed = true;
        self.changed.notify_one();
    }

    /// The oldest batch, once it is full or due. For a single consumer.
    pub async fn next(&self) -> Option<Batch> {
        loop {
            let due = {
                let mut state = self.lock();
                let ready = |batch: &Batch| batch.is_full() || batch.due <= Instant::now();
                if state.closed || state.batches.front().is_some_and(ready) {
                    let batch = state.batches.pop_front()?;
                    state.held_bytes -= batch.held_bytes;
                    return Some(batch);
                }
                state.batches.front().map(|batch| batch.due)
            };
            match due {
                Some(due) => drop(timeout_at(due, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
