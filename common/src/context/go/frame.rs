//! What is noted of each sampled span, and for how long.

use core::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::Arming;
use crate::{context::Parent, mix};

/// While the tables are full, an open span that has had no call for this many sweeps is taken to be leaked.
const LEAKED_AFTER_SWEEPS: u8 = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Goroutine(pub u64);

/// A span's identity within its process.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SpanKey(pub u64);

impl SpanKey {
    pub(super) const NONE: Self = Self(0);

    #[inline(always)]
    pub(super) fn new(trace_id: [u64; 2], span_id: u64) -> Self {
        Self(mix(mix(mix(1, trace_id[0]), trace_id[1]), span_id))
    }
}

/// A sampled span on the stack of the goroutine that started it. Others write only `ended` and `idle_sweeps`.
#[repr(C)]
pub struct Frame {
    pub(super) ids: Parent,
    pub goroutine: Goroutine,
    pub(super) below: SpanKey,
    pub(super) parent_id: u64,
    pub(super) site: u64,
    /// Not 0 once [`Notes::close`] has taken it.
    pub ended: Cell<u64>,
    /// Starts seen above this span that turned out to be no sampled span of its trace. Their ends cannot be
    /// trusted to be seen, so this span and those below get no more calls.
    pub(super) foreign_starts: Cell<u16>,
    /// The calls made so far may be another span's.
    pub(super) void: Cell<bool>,
    /// The calls made so far stand, but it gets no more.
    pub(super) muted: Cell<bool>,
    pub(super) has_calls: Cell<bool>,
    pub(super) idle_sweeps: Cell<u8>,
    pub(super) kind: u8,
    /// It gets calls only while the `arming` in which it started lasts.
    pub(super) needs_every_start: bool,
    pub(super) arming: Arming,
    pub(super) _padding: [u8; 7],
}

/// One process's tables of frames and of each goroutine's top frame. When full, they take no new entry.
pub trait Notes {
    fn top(&self, goroutine: Goroutine) -> Option<SpanKey>;
    fn set_top(&self, goroutine: Goroutine, top: SpanKey);
    fn clear_top(&self, goroutine: Goroutine);
    fn frame(&self, key: SpanKey) -> Option<&Frame>;
    /// Says whether there was room.
    fn open(&self, key: SpanKey, frame: Frame) -> bool;
    /// Sets `frame.ended` atomically, and says whether this was the first time.
    fn close(&self, frame: &Frame) -> bool;
    fn forget(&self, key: SpanKey);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staleness {
    InUse,
    /// It ended on another goroutine, and its own, which would have popped it, may be gone.
    Spent,
    Leaked,
}

impl Frame {
    #[inline(always)]
    pub(super) fn key(&self) -> SpanKey {
        SpanKey::new(self.ids.trace_id, self.ids.span_id)
    }

    /// Called by each sweep, which removes the frame unless it is in use. An ended frame is still the way to the
    /// one below, and one that has only just ended is being popped.
    #[inline(always)]
    pub fn age(&self, has_frame: impl FnOnce(SpanKey) -> bool, tables_full: bool) -> Staleness {
        let idle = self.idle_sweeps.get().saturating_add(1);
        self.idle_sweeps.set(idle);
        if self.ended.get() == 0 {
            if tables_full && idle >= LEAKED_AFTER_SWEEPS {
                Staleness::Leaked
            } else {
                Staleness::InUse
            }
        } else if idle < 2 || has_frame(self.below) {
            Staleness::InUse
        } else {
            Staleness::Spent
        }
    }
}
