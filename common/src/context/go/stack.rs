//! The rules that decide which open span of a goroutine, if any, gets its calls.
//!
//! "The innermost open span" is right for nested spans only. Every other pattern leads to silence here, or to an
//! [`Ending`] that tells the agent to drop the calls it holds for the span.

use core::cell::Cell;

use bytemuck::{Pod, Zeroable};

use crate::{
    context::{Miss, Parent},
    memory::Memory,
    mix,
};

/// `trace.SpanKindServer` and `trace.SpanKindClient`.
const SERVER: u8 = 2;
const CLIENT: u8 = 3;

/// The most frames that one walk down a stack visits.
const WALK_LIMIT: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Goroutine(pub u64);

/// A span's identity within its process.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SpanKey(pub u64);

impl SpanKey {
    const NONE: Self = Self(0);

    #[inline(always)]
    fn new(trace_id: [u64; 2], span_id: u64) -> Self {
        Self(mix(mix(mix(1, trace_id[0]), trace_id[1]), span_id))
    }
}

/// A sampled span, at its start.
#[derive(Clone, Copy)]
pub struct Started {
    pub ids: Parent,
    /// 0 for the root of a trace.
    pub parent_id: u64,
    /// A fingerprint of the name.
    pub name: u64,
    pub kind: u8,
    pub remote_parent: bool,
}

/// The kind of a span that has no parent in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    Server,
    Other,
}

impl Started {
    #[inline(always)]
    pub fn root(&self) -> Option<Root> {
        let kind = if self.kind == SERVER {
            Root::Server
        } else {
            Root::Other
        };
        (self.parent_id == 0 || self.remote_parent).then_some(kind)
    }
}

/// A sampled span on the stack of the goroutine that started it. Only `ended` is written by other goroutines.
#[repr(C)]
pub struct Frame {
    ids: Parent,
    goroutine: Goroutine,
    below: SpanKey,
    parent_id: u64,
    name: u64,
    /// Not 0 once [`Notes::close`] has taken it.
    pub ended: Cell<u64>,
    /// Starts seen above this span that turned out to be no sampled span of its trace. Their ends cannot be
    /// trusted to be seen, so this span and those below get no more calls.
    foreign_starts: Cell<u16>,
    /// The calls made so far may be another span's.
    void: Cell<bool>,
    /// The calls made so far stand, but it gets no more.
    muted: Cell<bool>,
    has_calls: Cell<bool>,
    client: bool,
    /// Its local root is no server span, so unsampled work may run beneath it.
    needs_every_start: bool,
    _padding: u8,
}

/// What became of a span that has calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Confirmed,
    Void,
}

/// One process's tables of frames and of each goroutine's top frame. Either may forget an entry.
pub trait Notes {
    fn top(&self, goroutine: Goroutine) -> Option<SpanKey>;
    fn set_top(&self, goroutine: Goroutine, top: SpanKey);
    fn clear_top(&self, goroutine: Goroutine);
    fn frame(&self, key: SpanKey) -> Option<&Frame>;
    fn open(&self, key: SpanKey, frame: Frame);
    /// Sets `frame.ended` atomically, and says whether this was the first time.
    fn close(&self, frame: &Frame) -> bool;
    fn forget(&self, key: SpanKey);
}

/// One goroutine's open spans.
pub struct Stack<'a, M, N> {
    pub memory: &'a M,
    pub notes: &'a N,
    pub goroutine: Goroutine,
}

impl<'a, M: Memory, N: Notes> Stack<'a, M, N> {
    /// The span that a call made now belongs to, provided that the span's ending confirms it.
    #[inline(always)]
    pub fn current(&self) -> Result<&'a Parent, Miss> {
        let top = self.open_top().ok_or(Miss::NoSpan)?;
        if top.void.get() || top.muted.get() || top.foreign_starts.get() != 0 {
            return Err(Miss::Ambiguous);
        }
        top.has_calls.set(true);
        Ok(&top.ids)
    }

    /// Some span is starting. It counts as foreign until [`Self::push`] shows otherwise.
    #[inline(always)]
    pub fn any_start(&self) {
        if let Some(top) = self.open_top() {
            top.foreign_starts
                .set(top.foreign_starts.get().saturating_add(1));
        }
    }

    /// `every_start_seen` says whether [`Self::any_start`] is being called for this process.
    #[inline(always)]
    pub fn push(&self, span: &Started, every_start_seen: bool) {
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
            sibling = !nested && (same_parent || span.name == top.name);
        }
        let needs_every_start = match span.root() {
            Some(root) => root == Root::Other,
            None => self
                .notes
                .frame(SpanKey::new(span.ids.trace_id, span.parent_id))
                .is_some_and(|parent| parent.needs_every_start),
        };
        let frame = Frame {
            ids: span.ids,
            goroutine: self.goroutine,
            below,
            parent_id: span.parent_id,
            name: span.name,
            ended: Cell::new(0),
            foreign_starts: Cell::new(0),
            void: Cell::new(sibling),
            muted: Cell::new(needs_every_start && !every_start_seen),
            has_calls: Cell::new(false),
            client: span.kind == CLIENT,
            needs_every_start,
            _padding: 0,
        };
        let key = frame.key();
        self.notes.open(key, frame);
        self.notes.set_top(self.goroutine, key);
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
            && top.client
        {
            top.muted.set(true);
        }
    }

    /// An unsampled span has ended. If it did not start above the top span, it was open all along, and some of
    /// the work may have been for it.
    #[inline(always)]
    pub fn end_unsampled(&self) {
        if let Some(top) = self.open_top()
            && top.foreign_starts.get() == 0
        {
            top.void.set(true);
        }
    }

    /// This goroutine has ended a sampled span, which any goroutine may have started.
    #[inline(always)]
    pub fn end(&self, ids: &Parent) -> Option<Ending> {
        let key = SpanKey::new(ids.trace_id, ids.span_id);
        let frame = self.notes.frame(key)?;
        let own = frame.goroutine == self.goroutine;
        if !self.notes.close(frame) {
            return None;
        }
        let confirmed = own && self.void_above(key) && !frame.void.get();
        let has_calls = frame.has_calls.get();
        if own {
            self.open_top();
        }
        has_calls.then_some(if confirmed {
            Ending::Confirmed
        } else {
            Ending::Void
        })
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
        if top.ended.get() == 0 {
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
        let Some(top) = self.notes.frame(SpanKey(next)) else {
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

impl Frame {
    #[inline(always)]
    fn key(&self) -> SpanKey {
        SpanKey::new(self.ids.trace_id, self.ids.span_id)
    }
}
