//! The uprobes that note Go's spans, and the program that finds the parent of a call from those notes.
//!
//! Each probe is on a method's prologue, where RAX holds the receiver and R14 the goroutine.

use aya_ebpf::{
    helpers::generated::bpf_get_attach_cookie,
    macros::{btf_tracepoint, map, uprobe},
    maps::LruHashMap,
    programs::{BtfTracePointContext, ProbeContext},
};
use bytemuck::Zeroable;
use kernspan_common::{
    context::{
        Attribution, Miss, Witness,
        go::{Ending, Frame, Goroutine, Notes, Root, SpanKey, Stack, Walker},
    },
    process::{Process, ProcessId, Reader},
    record::{Counter, Kind, SpanEnd},
};

use crate::{
    bpf::{self, User},
    maps::{count, count_miss, current_target},
    names, process, ring, syscall,
    task::Task,
};

/// Spans that never end, and processes that exit, leave entries behind: the least recently used go.
#[map]
static GO_FRAMES: LruHashMap<[u64; 2], SharedFrame> = LruHashMap::with_max_entries(32_768, 0);

#[map]
static GO_TOPS: LruHashMap<[u64; 2], SpanKey> = LruHashMap::with_max_entries(16_384, 0);

#[repr(transparent)]
struct SharedFrame(Frame);

// SAFETY: a frame's cells are used by its own goroutine alone, but for `ended`, which is swapped atomically.
unsafe impl Sync for SharedFrame {}

struct ProcessNotes {
    process: ProcessId,
    open_spans: *mut u64,
}

impl ProcessNotes {
    #[inline(always)]
    fn of(process: &mut Process) -> Self {
        Self {
            process: process.facts.id,
            open_spans: &raw mut process.open_spans,
        }
    }

    #[inline(always)]
    fn key(&self, word: u64) -> [u64; 2] {
        [self.process.bits(), word]
    }

    #[inline(always)]
    fn stack(&self, goroutine: Goroutine) -> Stack<'_, User, Self> {
        Stack {
            memory: &User,
            notes: self,
            goroutine,
        }
    }
}

impl Notes for ProcessNotes {
    #[inline(always)]
    fn top(&self, goroutine: Goroutine) -> Option<SpanKey> {
        // SAFETY: the value is copied out at once.
        unsafe { GO_TOPS.get(self.key(goroutine.0)) }.copied()
    }

    #[inline(always)]
    fn set_top(&self, goroutine: Goroutine, top: SpanKey) {
        if GO_TOPS.insert(self.key(goroutine.0), top, 0).is_err() {
            // The old top must not stand in for the new one.
            self.clear_top(goroutine);
            count(Counter::SpanTableFull, 1);
        }
    }

    #[inline(always)]
    fn clear_top(&self, goroutine: Goroutine) {
        let _ = GO_TOPS.remove(self.key(goroutine.0));
    }

    #[inline(always)]
    fn frame(&self, key: SpanKey) -> Option<&Frame> {
        // SAFETY: only a frame's own goroutine removes it, and one that was just used is the last to be evicted.
        unsafe { GO_FRAMES.get(self.key(key.0)) }.map(|shared| &shared.0)
    }

    #[inline(always)]
    fn open(&self, key: SpanKey, frame: Frame) {
        match GO_FRAMES.insert(self.key(key.0), SharedFrame(frame), 0) {
            Ok(()) => _ = bpf::fetch_add(self.open_spans, 1),
            Err(_) => count(Counter::SpanTableFull, 1),
        }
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
        let _ = GO_FRAMES.remove(self.key(key.0));
    }
}

/// What every probe starts from.
struct Probe {
    process: &'static mut Process,
    reader: &'static Reader,
    walker: Walker<'static, User>,
    notes: ProcessNotes,
    receiver: u64,
    g: u64,
}

impl Probe {
    /// A probe's cookie names the program that it was attached for; it stays on for a moment after an exec.
    #[inline(always)]
    fn new(context: &ProbeContext) -> Result<Self, Miss> {
        let (process, reader) = current_target().ok_or(Miss::NoSpan)?;
        // SAFETY: a uprobe's context is the thread's registers.
        let (cookie, registers) =
            unsafe { (bpf_get_attach_cookie(context.regs.cast()), &*context.regs) };
        if cookie != process.facts.id.bits() {
            return Err(Miss::NoSpan);
        }
        let walker = Walker {
            memory: &User,
            layout: &reader.go,
        };
        let notes = ProcessNotes::of(process);
        Ok(Self {
            process,
            reader,
            walker,
            notes,
            receiver: registers.rax,
            g: registers.r14,
        })
    }

    /// For the probes that only concern spans already open.
    #[inline(always)]
    fn if_spans_open(context: &ProbeContext) -> Result<Self, Miss> {
        Self::new(context).and_then(|probe| {
            if probe.process.open_spans == 0 {
                Err(Miss::NoSpan)
            } else {
                Ok(probe)
            }
        })
    }

    #[inline(always)]
    fn stack(&self) -> Result<Stack<'_, User, ProcessNotes>, Miss> {
        Ok(self.notes.stack(self.walker.goroutine(self.g)?))
    }
}

#[inline(always)]
fn counted(outcome: Result<(), Miss>) -> u32 {
    if let Err(miss) = outcome {
        count_miss(miss);
    }
    0
}

#[uprobe]
fn go_span_started(context: ProbeContext) -> u32 {
    counted(span_started(&context))
}

#[inline(always)]
fn span_started(context: &ProbeContext) -> Result<(), Miss> {
    let probe = Probe::new(context)?;
    let stack = probe.stack()?;
    let span = probe
        .walker
        .started(probe.receiver)
        .inspect_err(|_| stack.push_unsampled())?;
    stack.push(&span, probe.reader.every_start_seen != 0);

    let facts = &mut probe.process.facts;
    if let Some(root) = span.root() {
        let seen = if root == Root::Server {
            &mut facts.server_root
        } else {
            &mut facts.other_root
        };
        if *seen == 0 {
            *seen = 1;
            process::announce(facts);
        }
    }
    let resource = span.ids.resource;
    names::ensure_resource_sent(facts, resource, |service| {
        probe.walker.service(resource, service)
    });
    Ok(())
}

#[uprobe]
fn go_span_ended(context: ProbeContext) -> u32 {
    counted(span_ended(&context))
}

#[inline(always)]
fn span_ended(context: &ProbeContext) -> Result<(), Miss> {
    let probe = Probe::if_spans_open(context)?;
    // `End` may be called on a nil span.
    if probe.receiver == 0 {
        return Ok(());
    }
    let stack = probe.stack()?;
    let ids = probe
        .walker
        .sampled_ids(probe.receiver)
        .inspect_err(|_| stack.end_unsampled())?;
    if let Some(ending) = stack.end(&ids) {
        let record = SpanEnd {
            kind: Kind::SPAN_END,
            confirmed: (ending == Ending::Confirmed).into(),
            process: probe.notes.process,
            trace_id: ids.trace_id,
            span_id: ids.span_id,
        };
        if !ring::push(&record) {
            count(Counter::NoteLost, 1);
        }
    }
    Ok(())
}

#[uprobe]
fn go_any_start(context: ProbeContext) -> u32 {
    counted(
        Probe::if_spans_open(&context)
            .and_then(|probe| probe.stack().map(|stack| stack.any_start())),
    )
}

#[uprobe]
fn go_unsampled_ended(context: ProbeContext) -> u32 {
    counted(
        Probe::if_spans_open(&context)
            .and_then(|probe| probe.stack().map(|stack| stack.end_unsampled())),
    )
}

#[uprobe]
fn go_round_trip(context: ProbeContext) -> u32 {
    counted(
        Probe::if_spans_open(&context)
            .and_then(|probe| probe.stack().map(|stack| stack.round_trip())),
    )
}

#[btf_tracepoint]
fn go_enter(context: BtfTracePointContext) {
    match find_parent() {
        Ok(()) => syscall::begin(&context),
        Err(miss) => count_miss(miss),
    }
}

#[inline(always)]
fn find_parent() -> Result<(), Miss> {
    let (process, reader) = current_target().ok_or(Miss::NoSpan)?;
    let walker = Walker {
        memory: &User,
        layout: &reader.go,
    };
    let goroutine = walker.running_goroutine(Task::current().thread_pointer()?)?;
    let notes = ProcessNotes::of(process);
    let parent = notes.stack(goroutine).current()?;
    syscall::set_parent(
        notes.process,
        parent,
        Attribution::Goroutine,
        Witness::zeroed(),
    )
    .ok_or(Miss::NoSpan)
}
