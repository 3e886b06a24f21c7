//! The rules that decide which open span of a goroutine, if any, gets its calls.
//!
//! "The innermost open span" is right for nested spans only. Every other pattern leads to silence here, or to an
//! [`Ending`] that tells the agent to drop the calls it holds for the span.

use core::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::{Frame, Goroutine, Notes, SpanKey};
use crate::{
    context::{Miss, Parent},
    memory::Memory,
};

/// `trace.SpanKindServer` and `trace.SpanKindClient`.
pub(super) const SERVER: u8 = 2;
const CLIENT: u8 = 3;

/// The most frames that one walk down a stack visits.
pub(super) const WALK_LIMIT: u32 = 64;

/// Numbers the stretches of time in which a process has the probes on every start and end, unsampled ones too.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Arming(pub u8);

impl Arming {
    pub const OFF: Self = Self(0);
}

/// A sampled span, at its start.
#[derive(Clone, Copy)]
pub struct Started {
    pub ids: Parent,
    /// 0 for the root of a trace.
    pub parent_id: u64,
    /// A fingerprint of the code that started it.
    pub site: u64,
    pub kind: u8,
    pub remote_parent: bool,
}

impl Started {
    /// Whether it has no parent in this process.
    #[inline(always)]
    pub fn is_root(&self) -> bool {
        self.parent_id == 0 || self.remote_parent
    }

    /// Whether it stands for a request that this process has received.
    #[inline(always)]
    pub fn is_server_root(&self) -> bool {
        self.is_root() && self.kind == SERVER
    }
}

/// What became of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// Whether its calls were its own.
    pub confirmed: bool,
    pub has_calls: bool,
    /// The first of its heirs.
    pub heirs: SpanKey,
}

/// One goroutine's open spans.
pub struct Stack<'a, M, N> {
    pub memory: &'a M,
    pub notes: &'a N,
    pub goroutine: Goroutine,
    pub arming: Arming,
}

impl<'a, M: Memory, N: Notes> Stack<'a, M, N> {
    /// The frame that a call made now belongs to, provided that its verdict confirms it. `is_work` is false for
    /// the calls that any goroutine makes on its way out.
    #[inline(always)]
    pub fn current(&self, is_work: bool) -> Result<&'a Frame, Miss> {
        let top = self.open_top().ok_or(Miss::NoSpan)?;
        if top.orphaned.get() != 0 {
            // It has more to do than its span had, so it may have been working for others all along.
            top.void.set(top.void.get() || is_work);
            return Err(Miss::NoSpan);
        }
        if top.is_in_doubt(self.arming) {
            return Err(Miss::Ambiguous);
        }
        top.has_calls.set(true);
        top.idle_sweeps.set(0);
        Ok(top)
    }

    /// The frame whose request goes out on the connection that this goroutine has just taken.
    #[inline(always)]
    pub fn sender(&self) -> Result<&'a Frame, Miss> {
        let top = self.open_top().ok_or(Miss::NoSpan)?;
        // `round_trip` has muted a client span by now. One that has sent before waits for that reply to be read.
        let muted = top.muted.replace(top.requests.get() > 1);
        let sender = self.current(true);
        top.muted.set(muted);
        sender
    }

    /// Some span is starting. It counts as foreign until [`Self::push`] shows otherwise.
    #[inline(always)]
    pub fn any_start(&self) {
        if let Some(top) = self.open_top() {
            top.foreign_starts
                .set(top.foreign_starts.get().saturating_add(1));
        }
    }

    /// Says whether the span needs the probes on every start: unsampled work is expected under any root but a
    /// server's.
    #[inline(always)]
    pub fn push(&self, span: &Started) -> bool {
        let mut below = SpanKey::NONE;
        let mut sibling = false;
        if let Some(top) = self.open_top() {
            below = top.key();
            let same_trace = top.ids.trace_id[0] == span.ids.trace_id[0]
                && top.ids.trace_id[1] == span.ids.trace_id[1];
            top.foreign_starts.set(if same_trace {
                top.foreign_starts.get().saturating_sub(1)
            } else {
                u16::MAX
            });
            // Spans started in a loop are all open while the work for each is done.
            let nested = same_trace && span.parent_id == top.ids.span_id;
            let same_parent = span.parent_id != 0 && span.parent_id == top.parent_id;
            let both_continue_traces =
                !same_trace && span.parent_id != 0 && top.parent_id != 0 && span.kind == top.kind;
            // A client span that has sent its request only waits for the reply.
            sibling = !nested
                && !top.muted.get()
                && (same_parent || span.site == top.site || both_continue_traces);
        }
        let needs_every_start = if span.is_root() {
            span.kind != SERVER
        } else {
            let parent = self
                .notes
                .frame(SpanKey::new(span.ids.trace_id, span.parent_id));
            parent.is_some_and(|parent| parent.needs_every_start)
        };
        let frame = Frame {
            below,
            parent_id: span.parent_id,
            site: span.site,
            void: Cell::new(sibling),
            kind: span.kind,
            needs_every_start,
            ..Frame::new(span.ids, self.goroutine, self.arming)
        };
        let key = frame.key();
        if self.notes.open(key, frame) {
            self.notes.set_top(self.goroutine, key);
        } else {
            self.notes.clear_top(self.goroutine);
        }
        needs_every_start
    }

    /// A record-only span has started.
    #[inline(always)]
    pub fn push_unsampled(&self) {
        if let Some(top) = self.open_top() {
            top.foreign_starts.set(u16::MAX);
        }
    }

    /// A client's request is on its way. Its span stays open until the reply is read, while the goroutine may do
    /// anything else.
    #[inline(always)]
    pub fn round_trip(&self) {
        if let Some(top) = self.open_top()
            && top.kind == CLIENT
        {
            top.muted.set(true);
            top.requests.set(top.requests.get().saturating_add(1));
        }
    }

    /// An unsampled span has ended. If it did not start above the top span, it was open all along, and some of
    /// the work may have been for it. Says whether a sampled span is open.
    #[inline(always)]
    pub fn end_unsampled(&self) -> bool {
        let Some(top) = self.open_top() else {
            return false;
        };
        if top.foreign_starts.get() == 0 {
            top.void.set(true);
        }
        true
    }

    /// This goroutine has ended a sampled span, which any goroutine may have started.
    #[inline(always)]
    pub fn end(&self, ids: &Parent) -> Option<Ending> {
        let key = SpanKey::of(ids);
        let frame = self.notes.frame(key)?;
        let own = frame.goroutine == self.goroutine;
        frame.idle_sweeps.set(0);
        if !self.notes.close(frame) {
            return None;
        }
        if frame.has_births.get() {
            self.notes.forget_births(key);
        }
        let ending = Ending {
            confirmed: own && (frame.muted.get() || self.void_above(key)) && !frame.void.get(),
            has_calls: frame.has_calls.get(),
            heirs: self.notes.take(&frame.heirs, SpanKey::CLOSED),
        };
        if own {
            self.open_top();
        }
        Some(ending)
    }

    /// Voids the spans still open above `key`. If `key` is out of reach, the whole stack is given up.
    #[inline(always)]
    fn void_above(&self, key: SpanKey) -> bool {
        let mut next = self.notes.top(self.goroutine).unwrap_or(SpanKey::NONE);
        if next == key {
            return true;
        }
        self.memory.repeat(WALK_LIMIT, &mut next, |next, _| {
            let Some(frame) = self.notes.frame(*next) else {
                return false;
            };
            frame.void.set(true);
            *next = frame.below;
            *next != key
        });
        if next != key {
            self.notes.clear_top(self.goroutine);
        }
        next == key
    }

    /// The top frame, after popping those that have ended.
    #[inline(always)]
    fn open_top(&self) -> Option<&'a Frame> {
        let key = self.notes.top(self.goroutine)?;
        let top = self.notes.frame(key)?;
        if top.ended.get() == 0 && top.goroutine == self.goroutine {
            return Some(top);
        }

        let mut state = [key.0, 0];
        self.memory
            .repeat(WALK_LIMIT, &mut state, |[next, foreign], _| {
                let key = SpanKey(*next);
                let Some(frame) = self.notes.frame(key).filter(|frame| frame.ended.get() != 0)
                else {
                    return false;
                };
                *foreign |= u64::from(frame.foreign_starts.get());
                *next = frame.below.0;
                self.notes.forget(key);
                *next != SpanKey::NONE.0
            });
        let [next, foreign] = state;
        // A sweep may have freed an ended frame under this walk, and another goroutine have reused it.
        let Some(top) = self
            .notes
            .frame(SpanKey(next))
            .filter(|top| top.goroutine == self.goroutine)
        else {
            self.notes.clear_top(self.goroutine);
            return None;
        };
        self.notes.set_top(self.goroutine, SpanKey(next));
        if foreign != 0 {
            top.foreign_starts.set(u16::MAX);
        }
        (top.ended.get() == 0).then_some(top)
    }
}
