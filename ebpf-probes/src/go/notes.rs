//! The tables of Go's open spans, and their upkeep.

use core::{cell::Cell, ffi::c_void};

use aya_ebpf::{bindings::BPF_F_NO_PREALLOC, macros::map, maps::HashMap};
use kernspan_common::{
    context::go::{Births, Frame, Goroutine, Notes, SpanKey, Stack, Staleness},
    process::{Process, ProcessId, Reader},
    record::{Counter, Proviso, Verdict},
};

use crate::{
    bpf::{self, User},
    maps::{PROCESSES, READERS, count, entry, for_each, put},
    ring,
};

const MAX_SPANS: u32 = 65_536;

/// A span's key or a goroutine's id, in one process.
#[repr(C)]
struct Key(ProcessId, u64);

#[map]
static GO_FRAMES: HashMap<Key, SharedFrame> =
    HashMap::with_max_entries(MAX_SPANS, BPF_F_NO_PREALLOC);

#[map]
static GO_TOPS: HashMap<Key, SpanKey> = HashMap::with_max_entries(MAX_SPANS, BPF_F_NO_PREALLOC);

#[map]
static GO_BIRTHS: HashMap<Key, Births> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);

/// Not 0 if a table has refused an entry since the last sweep.
static mut GO_TABLES_FULL: u64 = 0;

/// Not 0 if there may be frames.
static mut GO_FRAMES_MADE: u64 = 0;

#[repr(transparent)]
struct SharedFrame(Frame);

// SAFETY: other goroutines change a frame's `ended` and its lists atomically, and otherwise only set flags and an age
// that may be off by one.
unsafe impl Sync for SharedFrame {}

pub struct ProcessNotes {
    pub process: ProcessId,
    global_pid: u32,
    open_spans: *mut u64,
}

impl ProcessNotes {
    #[inline(always)]
    pub fn of(process: &mut Process) -> Self {
        Self {
            process: process.facts.id,
            global_pid: process.facts.global_pid,
            open_spans: &raw mut process.program.open_spans,
        }
    }

    #[inline(always)]
    pub fn stack(&self, goroutine: Goroutine, reader: &Reader) -> Stack<'_, User, Self> {
        Stack {
            memory: &User,
            notes: self,
            goroutine,
            arming: reader.arming,
        }
    }
}

impl Notes for ProcessNotes {
    #[inline(always)]
    fn top(&self, goroutine: Goroutine) -> Option<SpanKey> {
        entry(&GO_TOPS, &Key(self.process, goroutine.0)).copied()
    }

    #[inline(always)]
    fn set_top(&self, goroutine: Goroutine, top: SpanKey) {
        if !put(&GO_TOPS, &Key(self.process, goroutine.0), &top) {
            // The old top must not stand in for the new one.
            self.clear_top(goroutine);
            table_full();
        }
    }

    #[inline(always)]
    fn clear_top(&self, goroutine: Goroutine) {
        let _ = GO_TOPS.remove(Key(self.process, goroutine.0));
    }

    #[inline(always)]
    fn frame(&self, key: SpanKey) -> Option<&Frame> {
        entry(&GO_FRAMES, &Key(self.process, key.0)).map(|shared| &shared.0)
    }

    #[inline(always)]
    fn open(&self, key: SpanKey, mut frame: Frame) -> bool {
        frame.global_pid = self.global_pid;
        let room = put(&GO_FRAMES, &Key(self.process, key.0), &SharedFrame(frame));
        if room {
            bpf::fetch_add(self.open_spans, 1);
            if bpf::load(&raw const GO_FRAMES_MADE) == 0 {
                bpf::swap(&raw mut GO_FRAMES_MADE, 1);
            }
        } else {
            table_full();
        }
        room
    }

    #[inline(always)]
    fn close(&self, frame: &Frame) -> bool {
        let first = bpf::swap(frame.ended.as_ptr(), 1) == 0;
        if first {
            bpf::fetch_add(self.open_spans, 1u64.wrapping_neg());
        }
        first
    }

    #[inline(always)]
    fn forget(&self, key: SpanKey) {
        let _ = GO_FRAMES.remove(Key(self.process, key.0));
    }

    #[inline(always)]
    fn judge(&self, heir: &Frame, confirmed: bool, next: Proviso) {
        ring::push_verdict(
            &Verdict::on((self.process, &heir.ids), heir.terms(), confirmed).then((next, 0)),
        );
    }

    #[inline(always)]
    fn births(&self, key: SpanKey) -> Option<&Births> {
        entry(&GO_BIRTHS, &Key(self.process, key.0)).map(|births| &*births)
    }

    #[inline(always)]
    fn note_births(&self, key: SpanKey, fill: impl FnOnce(&mut Births)) {
        static BLANK: Births = bytemuck::zeroed();
        let key = Key(self.process, key.0);
        put(&GO_BIRTHS, &key, &BLANK);
        if let Some(births) = entry(&GO_BIRTHS, &key) {
            fill(births);
        }
    }

    #[inline(always)]
    fn forget_births(&self, key: SpanKey) {
        let _ = GO_BIRTHS.remove(Key(self.process, key.0));
    }

    #[inline(always)]
    fn prepend(&self, first: &Cell<u64>, key: SpanKey, next: &Cell<u64>) -> bool {
        let attempt = || {
            let seen = bpf::load(first.as_ptr());
            next.set(seen);
            seen != SpanKey::CLOSED.0 && bpf::compare_and_swap(first.as_ptr(), seen, key.0) == seen
        };
        attempt() || attempt() || attempt() || attempt()
    }

    #[inline(always)]
    fn take(&self, first: &Cell<u64>, rest: SpanKey) -> SpanKey {
        let taken = SpanKey(bpf::swap(first.as_ptr(), rest.0));
        if taken != SpanKey::CLOSED {
            return taken;
        }
        first.set(taken.0);
        SpanKey::NONE
    }
}

/// The frame with this key, while its span is open.
#[inline(always)]
pub fn open_frame(process: ProcessId, key: SpanKey) -> Option<&'static Frame> {
    let frame = &entry(&GO_FRAMES, &Key(process, key.0))?.0;
    frame.is_open().then_some(frame)
}

#[inline(always)]
fn table_full() {
    bpf::swap(&raw mut GO_TABLES_FULL, 1);
    count(Counter::SpanTableFull, 1);
}

/// Removes what no goroutine will: the entries of processes that are gone, and stale frames.
#[inline(always)]
pub fn sweep() {
    extern "C" fn sweep_frame(_map: *mut c_void, key: &Key, frame: &mut SharedFrame) -> u64 {
        bpf::swap(&raw mut GO_FRAMES_MADE, 1);
        let full = bpf::load(&raw const GO_TABLES_FULL) != 0;
        let staleness = frame.0.age(
            |below| entry(&GO_FRAMES, &Key(key.0, below.0)).is_some(),
            full,
        );
        if staleness == Staleness::Leaked {
            count(Counter::SpanTableFull, 1);
            if let Some(process) =
                entry(&PROCESSES, &frame.0.global_pid).filter(|process| process.facts.id == key.0)
            {
                ProcessNotes::of(process).close(&frame.0);
            }
        }
        if staleness != Staleness::InUse || entry(&READERS, &key.0).is_none() {
            let goroutine = Key(key.0, frame.0.goroutine.0);
            if entry(&GO_TOPS, &goroutine).is_some_and(|top| top.0 == key.1) {
                let _ = GO_TOPS.remove(goroutine);
            }
            let _ = GO_BIRTHS.remove(key);
            let _ = GO_FRAMES.remove(key);
        }
        0
    }
    static mut SWEEPS: u64 = 0;
    // Going through the table takes a millisecond even when it is empty.
    if bpf::fetch_add(&raw mut SWEEPS, 1).is_multiple_of(8)
        || bpf::load(&raw const GO_TABLES_FULL) != 0
    {
        if bpf::swap(&raw mut GO_FRAMES_MADE, 0) != 0 {
            for_each(&GO_FRAMES, sweep_frame);
        }
        super::claims::sweep();
        bpf::swap(&raw mut GO_TABLES_FULL, 0);
    }
}
