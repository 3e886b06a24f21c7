//! Holds each trace until it is whole. Bounded, and without a clock of its own.
//!
//! Nothing marks the end of a trace, so one counts as whole when no span of it has come for a
//! while. How long depends on whether a parent is still missing.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::span::{Span, TraceId};

/// Past half of this, the oldest traces leave early; past all of it, new spans are dropped.
const CAPACITY_BYTES: usize = 16 << 20;
/// What a trace costs before its first span: a table entry and a vector's first allocation.
const TRACE_BYTES: usize = 512;
/// Kernel spans stop at this many in a trace, and the application's at twice as many.
const TRACE_SPANS: usize = 5_000;
/// How long after a call its span may come.
const KERNEL_DELAY: Duration = Duration::from_secs(2);
const TRANSIT: Duration = Duration::from_millis(500);
/// A caller that exports to here too is expected to end within this time of its callee.
const CALLER_WAIT: Duration = Duration::from_secs(3);
/// A missing local parent is a span that is still open.
const OPEN_PARENT_WAIT: Duration = Duration::from_secs(30);
/// A trace that never falls quiet is drawn in parts.
const LONGEST_HOLD: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Trace {
    pub id: TraceId,
    pub spans: Vec<Span>,
    /// Spans that found no room.
    pub dropped: usize,
}

struct Held {
    trace: Trace,
    bytes: usize,
    first_arrival: Instant,
    last_arrival: Instant,
    /// Worked out once the trace is quiet.
    parent_wait: Option<Duration>,
}

pub struct Store {
    quiet: Duration,
    traces: HashMap<TraceId, Held>,
    bytes: usize,
    /// Spans of traces that found no room at all.
    pub dropped: usize,
    pub kernel_spans_since: Option<Instant>,
    pub has_application_spans: bool,
}

impl Store {
    /// `sdk_delay` is how long the applications may keep a finished span.
    pub fn new(sdk_delay: Duration) -> Self {
        Self {
            quiet: sdk_delay.clamp(KERNEL_DELAY, LONGEST_HOLD) + TRANSIT,
            traces: HashMap::default(),
            bytes: 0,
            dropped: 0,
            kernel_spans_since: None,
            has_application_spans: false,
        }
    }

    pub fn insert(&mut self, id: TraceId, span: Span, now: Instant) {
        let limit = if span.call.is_some() {
            self.kernel_spans_since.get_or_insert(now);
            TRACE_SPANS
        } else {
            self.has_application_spans = true;
            2 * TRACE_SPANS
        };
        let full = self.bytes >= CAPACITY_BYTES;
        if full && !self.traces.contains_key(&id) {
            self.dropped += 1;
            return;
        }
        let held = self.traces.entry(id).or_insert_with(|| {
            self.bytes += TRACE_BYTES;
            Held::new(id, now)
        });
        held.last_arrival = now;
        held.parent_wait = None;
        if full || held.trace.spans.len() >= limit {
            held.trace.dropped += 1;
            return;
        }
        held.bytes += span.held_bytes();
        self.bytes += span.held_bytes();
        held.trace.spans.push(span);
    }

    /// The traces to draw now, in the order that they began.
    pub fn take_due(&mut self, now: Instant) -> Vec<Trace> {
        let quiet = self.quiet;
        let due = self.traces.extract_if(|_, held| held.is_due(now, quiet));
        let mut taken: Vec<Held> = due.map(|(_, held)| held).collect();
        self.bytes -= taken.iter().map(|held| held.bytes).sum::<usize>();
        if self.bytes > CAPACITY_BYTES / 2 {
            let by_age = self.traces.iter().map(|(&id, h)| (h.last_arrival, id));
            let mut by_age: Vec<_> = by_age.collect();
            by_age.sort_unstable();
            for (_, id) in by_age {
                if self.bytes > CAPACITY_BYTES / 2
                    && let Some(held) = self.traces.remove(&id)
                {
                    self.bytes -= held.bytes;
                    taken.push(held);
                }
            }
        }
        in_order(taken)
    }

    pub fn take_all(&mut self) -> Vec<Trace> {
        self.bytes = 0;
        in_order(self.traces.drain().map(|(_, held)| held).collect())
    }
}

fn in_order(mut taken: Vec<Held>) -> Vec<Trace> {
    taken.sort_by_cached_key(|held| held.trace.spans.iter().map(|span| span.start_ns).min());
    taken.into_iter().map(|held| held.trace).collect()
}

impl Held {
    fn new(id: TraceId, now: Instant) -> Self {
        Self {
            trace: Trace {
                id,
                spans: Vec::new(),
                dropped: 0,
            },
            bytes: TRACE_BYTES,
            first_arrival: now,
            last_arrival: now,
            parent_wait: None,
        }
    }

    fn is_due(&mut self, now: Instant, quiet: Duration) -> bool {
        if now.duration_since(self.first_arrival) >= LONGEST_HOLD {
            return true;
        }
        let Some(beyond) = now.duration_since(self.last_arrival).checked_sub(quiet) else {
            return false;
        };
        let spans = &self.trace.spans;
        beyond >= *self.parent_wait.get_or_insert_with(|| parent_wait(spans))
    }
}

/// How much longer to wait, for the sake of parents that have not come.
fn parent_wait(spans: &[Span]) -> Duration {
    let ids: HashSet<_> = spans.iter().map(|span| span.id).collect();
    let waits = spans.iter().filter_map(|span| match span.parent {
        Some(parent) if ids.contains(&parent) => None,
        Some(_) if span.remote_parent => Some(CALLER_WAIT),
        Some(_) => Some(OPEN_PARENT_WAIT),
        None => None,
    });
    waits.max().unwrap_or_default()
}
