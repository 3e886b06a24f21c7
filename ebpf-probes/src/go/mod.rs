//! The uprobes that note Go's spans, and the program that finds the parent of a call from those notes.
//!
//! Each probe is on a method's prologue, where RAX holds the receiver and R14 the goroutine.

mod notes;

use aya_ebpf::{
    helpers::generated::bpf_get_attach_cookie,
    macros::{btf_tracepoint, uprobe},
    programs::{BtfTracePointContext, ProbeContext},
};
use bytemuck::Zeroable;
use kernspan_common::{
    context::{
        Attribution, Miss, Witness,
        go::{Arming, Ending, Stack, Walker},
    },
    process::{Process, ProcessId, Reader},
    record::{Counter, Kind, SpanEnd},
};
pub use notes::sweep;

use self::notes::ProcessNotes;
use crate::{
    bpf::User,
    maps::{PROCESSES, READERS, count, count_miss, current_target, entry, put},
    names, process, ring, syscall,
    task::{Task, current_ids},
};

/// What every probe starts from.
struct Probe {
    process: &'static mut Process,
    reader: &'static Reader,
    walker: Walker<'static, User>,
    notes: ProcessNotes,
    receiver: u64,
    g: u64,
    frame_pointer: u64,
}

impl Probe {
    /// A probe's cookie is the number of its set. Probes that were attached ahead of an exec have a reader waiting
    /// under that number: that one of them fires shows that the process now runs their program.
    #[inline(always)]
    fn new(context: &ProbeContext) -> Result<Self, Miss> {
        let process = entry(&PROCESSES, &current_ids().0).ok_or(Miss::NoSpan)?;
        // SAFETY: a uprobe's context is the thread's registers.
        let (set, registers) = unsafe {
            (
                bpf_get_attach_cookie(context.regs.cast()) as u32,
                &*context.regs,
            )
        };
        let reader = entry(&READERS, &process.facts.id).or_else(|| {
            put(
                &READERS,
                &process.facts.id,
                entry(&READERS, &ProcessId::of_probes(set))?,
            );
            entry(&READERS, &process.facts.id)
        });
        let reader = reader
            .filter(|reader| reader.probes == set)
            .ok_or(Miss::NoSpan)?;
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
            frame_pointer: registers.rbp,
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
        Ok(self
            .notes
            .stack(self.walker.goroutine(self.g)?, self.reader))
    }

    #[inline(always)]
    fn end_unsampled(&mut self) -> Result<(), Miss> {
        if self.stack()?.end_unsampled() && self.process.facts.go.mixes_sampling == 0 {
            self.process.facts.go.mixes_sampling = 1;
            process::announce(&self.process.facts);
        }
        Ok(())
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
        .started(probe.receiver, probe.frame_pointer)
        .inspect_err(|_| stack.push_unsampled())?;
    let needs_every_start = stack.push(&span);

    let facts = &mut probe.process.facts;
    if needs_every_start {
        facts.go.other_spans = facts.go.other_spans.wrapping_add(1);
        if probe.reader.arming == Arming::OFF {
            process::announce(facts);
        }
    } else if span.is_root() && facts.go.server_root == 0 {
        facts.go.server_root = 1;
        process::announce(facts);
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
    let mut probe = Probe::if_spans_open(context)?;
    // `End` may be called on a nil span.
    if probe.receiver == 0 {
        return Ok(());
    }
    let ids = match probe.walker.sampled_ids(probe.receiver) {
        Err(Miss::NoSpan) => return probe.end_unsampled(),
        ids => ids?,
    };
    if let Some(ending) = probe.stack()?.end(&ids) {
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
    counted(Probe::if_spans_open(&context).and_then(|mut probe| probe.end_unsampled()))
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
    syscall::begin(&context, find_parent());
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
    let parent = notes.stack(goroutine, reader).current()?;
    syscall::set_parent(
        notes.process,
        parent,
        Attribution::Goroutine,
        Witness::zeroed(),
    )
}
