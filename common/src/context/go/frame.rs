//! What is noted of each sampled span, and for how long.

use core::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::{Arming, Births};
use crate::{context::Parent, mix, record::Proviso};

/// While the tables are full, an open span that has had no call for this many sweeps is taken to be leaked.
const LEAKED_AFTER_SWEEPS: u8 = 25;
/// So many heirs are left alone until their span ends.
pub(super) const FEW_HEIRS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Goroutine(pub u64);

/// A span's identity within its process.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SpanKey(pub u64);

impl SpanKey {
    pub const NONE: Self = Self(0);
    /// In place of the first of a list: it takes no more.
    pub const CLOSED: Self = Self(1);

    #[inline(always)]
    pub(super) fn new(trace_id: [u64; 2], span_id: u64) -> Self {
        Self(mix(mix(mix(1, trace_id[0]), trace_id[1]), span_id))
    }

    #[inline(always)]
    pub fn of(ids: &Parent) -> Self {
        Self::new(ids.trace_id, ids.span_id)
    }

    /// The key of the frame by which `heir` has inherited this span.
    #[inline(always)]
    pub fn inherited_by(self, heir: Goroutine) -> Self {
        Self(mix(self.0, heir.0))
    }
}

/// A sampled span on the stack of the goroutine that started it, or at the bottom of the stack of one that inherited
/// it. Other goroutines only end it, join its heirs, and set flags.
#[repr(C)]
pub struct Frame {
    pub ids: Parent,
    pub goroutine: Goroutine,
    pub(super) below: SpanKey,
    pub(super) parent_id: u64,
    pub(super) site: u64,
    /// Not 0 once [`Notes::close`] has taken it.
    pub ended: Cell<u64>,
    /// The frames of the goroutines that have inherited it.
    pub(super) heirs: Cell<u64>,
    /// How many more can join that list before those that have finished are taken off it.
    pub(super) heirs_to_come: Cell<u32>,
    /// The global pid of its process, for the tables' own use.
    pub global_pid: u32,
    /// In a heir's frame, its `g`; else 0.
    pub(super) heir: u64,
    /// In a heir's frame, the next in the list of its span's heirs, or of the process's orphans.
    pub(super) next_heir: Cell<u64>,
    /// In a heir's frame, when its span ended; 0 until then.
    pub(super) orphaned: Cell<u64>,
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
    pub(super) has_births: Cell<bool>,
    /// The requests that a client span has sent.
    pub(super) requests: Cell<u8>,
    pub(super) _padding: [u8; 5],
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
    /// Gives the verdict on a heir's calls, and what they wait for `next`.
    fn judge(&self, heir: &Frame, confirmed: bool, next: Proviso);
    fn births(&self, key: SpanKey) -> Option<&Births>;
    /// Has `fill` write the births of the frame with this key, which start as zeros.
    fn note_births(&self, key: SpanKey, fill: impl FnOnce(&mut Births));
    fn forget_births(&self, key: SpanKey);
    /// Atomically puts the frame `key`, whose link is `next`, first in a list. Fails if the list is
    /// [`SpanKey::CLOSED`], or too contended.
    fn prepend(&self, first: &Cell<u64>, key: SpanKey, next: &Cell<u64>) -> bool;
    /// Atomically gives the first of a list, and leaves `rest` in its place. A closed list stays so, and is empty.
    fn take(&self, first: &Cell<u64>, rest: SpanKey) -> SpanKey;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staleness {
    InUse,
    /// It ended on another goroutine, and its own, which would have popped it, may be gone.
    Spent,
    Leaked,
}

impl Frame {
    /// A frame that is nested in nothing, and of which nothing has been seen.
    #[inline(always)]
    pub(super) fn new(ids: Parent, goroutine: Goroutine, arming: Arming) -> Self {
        Self {
            ids,
            goroutine,
            below: SpanKey::NONE,
            parent_id: 0,
            site: 0,
            ended: Cell::new(0),
            heirs: Cell::new(0),
            heirs_to_come: Cell::new(FEW_HEIRS),
            global_pid: 0,
            heir: 0,
            next_heir: Cell::new(0),
            orphaned: Cell::new(0),
            foreign_starts: Cell::new(0),
            void: Cell::new(false),
            muted: Cell::new(false),
            has_calls: Cell::new(false),
            idle_sweeps: Cell::new(0),
            kind: 0,
            needs_every_start: false,
            arming,
            has_births: Cell::new(false),
            requests: Cell::new(0),
            _padding: [0; 5],
        }
    }

    #[inline(always)]
    pub fn key(&self) -> SpanKey {
        let span = SpanKey::of(&self.ids);
        if self.heir == 0 {
            span
        } else {
            span.inherited_by(self.goroutine)
        }
    }

    /// Whether its span has yet to end.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.ended.get() == 0 && self.orphaned.get() == 0
    }

    /// What its calls wait for, and their batch.
    #[inline(always)]
    pub fn terms(&self) -> (Proviso, u64) {
        if self.heir == 0 {
            (Proviso::SPAN_END, 0)
        } else {
            (Proviso::HEIR, self.goroutine.0)
        }
    }

    /// Whether the work that its goroutine does now may be another span's.
    #[inline(always)]
    pub(super) fn is_in_doubt(&self, arming: Arming) -> bool {
        let unwatched = self.needs_every_start && (arming == Arming::OFF || self.arming != arming);
        self.void.get() || self.muted.get() || self.foreign_starts.get() != 0 || unwatched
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
