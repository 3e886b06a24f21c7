//! The rules by which a goroutine inherits the span that it was started in.
//!
//! A heir was started by the application's own code, directly by the goroutine that has the span, after the span
//! began. A shared worker can be all of that, so a heir's calls count only if it is gone soon after the span's end.

use core::cell::Cell;

use bytemuck::{Pod, Zeroable};

use super::{
    Arming, Ending, Frame, Goroutine, MAX_SPAWNERS, Notes, SpanKey, Walker, frame::FEW_HEIRS,
    stack::WALK_LIMIT,
};
use crate::{context::Miss, memory::Memory, record::Proviso};

/// How long a heir may take to finish after its span's end.
const GRACE_NS: u64 = 100_000_000;
/// In a process that has had this many spans and no would-be heir, births are not noted until there is one.
const BARREN_SPANS: u64 = 1024;
const HAS_HEIRS: u64 = u64::MAX;
/// The most heirs of one list that are settled.
const HEIR_LIMIT: u32 = 1 << 16;
/// The runtime's `_Gdead`, and the bit that the collector adds to a status.
const DEAD: u32 = 6;
const SCANNING: u32 = 0x1000;

/// What the goroutines of one process share.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Shared {
    /// The address from which the layout measures code and data.
    pub anchor: u64,
    /// The first of the heirs whose spans have ended before they did.
    pub orphans: u64,
    pub barren_spans: u64,
}

pub struct Heirs<'a, M, N> {
    pub walker: &'a Walker<'a, M>,
    pub notes: &'a N,
    pub arming: Arming,
    /// The fields of [`Shared`].
    pub anchor: u64,
    pub orphans: &'a Cell<u64>,
    pub barren_spans: &'a Cell<u64>,
}

impl<'a, M: Memory, N: Notes> Heirs<'a, M, N> {
    /// Readies a span that has just been pushed to have heirs.
    #[inline(always)]
    pub fn expect(&self, span: SpanKey) {
        let barren = self.barren_spans.get();
        if (barren < BARREN_SPANS || barren == HAS_HEIRS)
            && self.walker.layout.births.spawner_count != 0
            && let Some(frame) = self.notes.frame(span)
        {
            if barren != HAS_HEIRS {
                self.barren_spans.set(barren + 1);
            }
            frame.has_births.set(true);
            // After a failure they say that nothing is known.
            self.notes.note_births(span, |births| {
                _ = self.walker.note_births(self.anchor, births)
            });
        }
    }

    /// Gives a goroutine that has no frame the one that it inherits, if any.
    #[inline(always)]
    pub fn inherit(&self, g: u64, heir: Goroutine) -> Result<(), Miss> {
        let (memory, layout) = (self.walker.memory, &self.walker.layout.births);
        if layout.spawner_count == 0 || self.notes.top(heir).is_some() {
            return Ok(());
        }
        let parent = Goroutine(memory.word(g, layout.g_parent_goid)?);
        let Some(top) = self.notes.top(parent) else {
            return Ok(());
        };
        if !self.is_spawner(memory.word(g, layout.g_gopc)?) {
            return Ok(());
        }
        self.barren_spans.set(HAS_HEIRS);

        let span = self.span_at_birth(top, parent, heir)?;
        let lender = self.notes.frame(span).ok_or(Miss::NoSpan)?;
        let frame = Frame {
            heir: g,
            needs_every_start: lender.needs_every_start,
            ..Frame::new(lender.ids, heir, lender.arming)
        };
        let key = span.inherited_by(heir);
        // The parent runs meanwhile: its frame may have been freed, and its memory reused, under the copy.
        if lender.is_in_doubt(self.arming) || frame.key() != key || self.notes.frame(key).is_some()
        {
            return Err(Miss::Ambiguous);
        }
        if !self.notes.open(key, frame) {
            return Err(Miss::NoSpan);
        }
        let frame = self.notes.frame(key).ok_or(Miss::NoSpan)?;
        if self.notes.prepend(&lender.heirs, key, &frame.next_heir) {
            self.notes.set_top(heir, key);
            lender
                .heirs_to_come
                .set(lender.heirs_to_come.get().wrapping_sub(1));
            if lender.heirs_to_come.get() == 0 {
                self.thin_out(span, lender);
            }
            return Ok(());
        }
        self.notes.close(frame);
        self.notes.forget(key);
        Err(Miss::Ambiguous)
    }

    #[inline(always)]
    fn is_spawner(&self, address: u64) -> bool {
        let layout = &self.walker.layout.births;
        let mut found = 0u64;
        self.walker
            .memory
            .repeat(layout.spawner_count, &mut found, |found, index| {
                let range = layout.spawners[index as usize % MAX_SPAWNERS];
                *found = range.holds(self.anchor, address).into();
                *found == 0
            });
        found != 0
    }

    /// The innermost span that `parent` started before it started `heir`, and still has open.
    #[inline(always)]
    fn span_at_birth(
        &self,
        top: SpanKey,
        parent: Goroutine,
        heir: Goroutine,
    ) -> Result<SpanKey, Miss> {
        const FOUND: u64 = 1;
        const UNKNOWN: u64 = 2;
        let memory = self.walker.memory;
        let mut state = [top.0, 0];
        memory.repeat(WALK_LIMIT, &mut state, |[key, outcome], _| {
            let frame = self.notes.frame(SpanKey(*key));
            let Some(frame) = frame.filter(|frame| frame.goroutine == parent && frame.heir == 0)
            else {
                return false;
            };
            if frame.ended.get() == 0 {
                let births = self.notes.births(SpanKey(*key)).ok_or(Miss::Ambiguous);
                *outcome = match births.and_then(|births| births.is_later(memory, heir)) {
                    Ok(later) => u64::from(later) * FOUND,
                    Err(_) => UNKNOWN,
                };
            } else if frame.foreign_starts.get() != 0 {
                *outcome = UNKNOWN;
            }
            if *outcome == 0 {
                *key = frame.below.0;
            }
            *outcome == 0
        });
        match state {
            [key, FOUND] => Ok(SpanKey(key)),
            [_, UNKNOWN] => Err(Miss::Ambiguous),
            _ => Err(Miss::NoSpan),
        }
    }

    /// Settles the heirs of a span that has ended `now`.
    #[inline(always)]
    pub fn span_ended(&self, ending: Ending, now: u64) {
        if ending.heirs != SpanKey::NONE {
            self.settle(ending.heirs, ending.confirmed, now);
        }
    }

    /// Looks again at the heirs that had yet to finish when their spans ended.
    #[inline(always)]
    pub fn review_orphans(&self, now: u64) {
        self.settle(self.notes.take(self.orphans, SpanKey::NONE), true, now);
    }

    #[inline(always)]
    fn settle(&self, first: SpanKey, confirmed: bool, now: u64) {
        self.go_through(first, Proviso::NONE, confirmed, |key, frame| {
            if frame.orphaned.get() == 0 {
                frame.orphaned.set(now);
            }
            confirmed
                && !frame.void.get()
                && frame.has_calls.get()
                && now < frame.orphaned.get().wrapping_add(GRACE_NS)
                && self.notes.prepend(self.orphans, key, &frame.next_heir)
        });
    }

    /// A span that lasts, such as a consumer's, would fill the tables with heirs long gone.
    #[inline(always)]
    fn thin_out(&self, span: SpanKey, lender: &Frame) {
        lender.has_calls.set(true);
        let first = self.notes.take(&lender.heirs, SpanKey::NONE);
        let left = self.go_through(first, Proviso::SPAN_END, true, |key, frame| {
            let lender = self.notes.frame(span);
            lender.is_some_and(|lender| self.notes.prepend(&lender.heirs, key, &frame.next_heir))
        });
        if let Some(lender) = self.notes.frame(span) {
            lender.heirs_to_come.set((left as u32).max(FEW_HEIRS));
        }
    }

    /// Judges each heir of a list, but for those that live and that `keep` puts in a list again. Gives their number.
    #[inline(always)]
    fn go_through(
        &self,
        first: SpanKey,
        next: Proviso,
        confirmed: bool,
        keep: impl Fn(SpanKey, &Frame) -> bool,
    ) -> u64 {
        let mut state = [first.0, 0];
        self.walker
            .memory
            .repeat(HEIR_LIMIT, &mut state, |[following, kept], _| {
                let key = SpanKey(*following);
                let Some(frame) = self.notes.frame(key) else {
                    return false;
                };
                *following = frame.next_heir.get();
                let gone = self.is_gone(frame);
                if !gone && keep(key, frame) {
                    *kept += 1;
                    return true;
                }
                if frame.has_calls.get() {
                    let faithful = !frame.void.get() && frame.foreign_starts.get() == 0;
                    self.notes.judge(frame, confirmed && gone && faithful, next);
                }
                let goroutine = frame.goroutine;
                self.notes.close(frame);
                // One that lives pops the frame itself.
                if gone {
                    self.notes.clear_top(goroutine);
                    self.notes.forget(key);
                }
                true
            });
        state[1]
    }

    /// A `g` is never freed, but is given to later goroutines.
    #[inline(always)]
    fn is_gone(&self, frame: &Frame) -> bool {
        let status = self
            .walker
            .memory
            .at::<u32>(frame.heir, self.walker.layout.births.g_status);
        status.is_ok_and(|status| status & !SCANNING == DEAD)
            || self
                .walker
                .goroutine(frame.heir)
                .is_ok_and(|id| id != frame.goroutine)
    }
}
