//! The uprobes that note Go's spans, and the program that finds the parent of a call from those notes.
//!
//! Each probe is on a method's prologue, where RAX holds the receiver and R14 the goroutine.

mod claims;
mod notes;

use aya_ebpf::{
    helpers::generated::bpf_get_attach_cookie,
    macros::{btf_tracepoint, uprobe},
    programs::{BtfTracePointContext, ProbeContext},
};
use core::cell::Cell;
use kernspan_common::{
    context::{
        Attribution, Miss, Parent,
        go::{Arming, Frame, Goroutine, Heirs, Shared, SpanKey, Stack, Walker},
    },
    process::{Process, ProcessId, Reader},
    record::{Proviso, Verdict},
    shape::{Operand, Role},
};
pub use notes::sweep;

use self::notes::ProcessNotes;
use crate::{
    bpf::{self, User},
    maps::{PROCESSES, READERS, count_miss, current_target, entry, put},
    names, process, ring, syscall,
    task::{Task, current_ids},
    thread::Thread,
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
    place: u64,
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
            place: registers.rip,
        })
    }

    /// For the probes that only concern spans already open.
    #[inline(always)]
    fn if_spans_open(context: &ProbeContext) -> Result<Self, Miss> {
        Self::new(context).and_then(|probe| {
            if probe.process.program.open_spans == 0 {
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

    /// The stack, with the span that the goroutine inherits if it has none yet.
    #[inline(always)]
    fn inherited_stack(&mut self) -> Result<Stack<'_, User, ProcessNotes>, Miss> {
        let stack = self
            .notes
            .stack(self.walker.goroutine(self.g)?, self.reader);
        let _ = heirs(&mut self.process.program.go, &self.walker, &stack)
            .inherit(self.g, stack.goroutine);
        Ok(stack)
    }

    #[inline(always)]
    fn end_unsampled(&mut self) -> Result<(), Miss> {
        if self.stack()?.end_unsampled() && self.process.facts.habits.go.mixes_sampling == 0 {
            self.process.facts.habits.go.mixes_sampling = 1;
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
    let stack = probe
        .notes
        .stack(probe.walker.goroutine(probe.g)?, probe.reader);
    let span = probe
        .walker
        .started(probe.receiver, probe.frame_pointer)
        .inspect_err(|_| stack.push_unsampled())?;
    let needs_every_start = stack.push(&span);
    let shared = &mut probe.process.program.go;
    if shared.anchor == 0 {
        shared.anchor = probe.place;
    }
    heirs(shared, &probe.walker, &stack).expect(SpanKey::of(&span.ids));
    if span.is_server_root()
        && let Ok((served, descriptor)) = probe.walker.served(probe.place, probe.frame_pointer)
    {
        let _ = claims::serve(
            probe.process,
            descriptor,
            (&span.ids, stack.goroutine),
            served,
        );
    }

    let facts = &mut probe.process.facts;
    if needs_every_start {
        facts.habits.go.other_spans = facts.habits.go.other_spans.wrapping_add(1);
        if probe.reader.arming == Arming::OFF {
            process::announce(facts);
        }
    } else if span.is_root() && facts.habits.go.server_root == 0 {
        facts.habits.go.server_root = 1;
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
    let stack = probe
        .notes
        .stack(probe.walker.goroutine(probe.g)?, probe.reader);
    let ending = stack.end(&ids).ok_or(Miss::NoSpan)?;
    let process = probe.notes.process;
    if ending.has_calls {
        ring::push_verdict(&Verdict::on(
            (process, &ids),
            (Proviso::SPAN_END, 0),
            ending.confirmed,
        ));
    }
    heirs(&mut probe.process.program.go, &probe.walker, &stack).span_ended(ending, bpf::now());
    Ok(())
}

/// A heir that starts a span of another trace must be known as one, to lose what it has inherited.
#[uprobe]
fn go_any_start(context: ProbeContext) -> u32 {
    counted(
        Probe::if_spans_open(&context)
            .and_then(|mut probe| probe.inherited_stack().map(|stack| stack.any_start())),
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

#[uprobe]
fn go_connection_taken(context: ProbeContext) -> u32 {
    counted(connection_taken(&context))
}

/// While no span is open, no earlier claim on the connection holds either.
#[inline(always)]
fn connection_taken(context: &ProbeContext) -> Result<(), Miss> {
    let mut probe = Probe::if_spans_open(context)?;
    let descriptor = probe.walker.client_descriptor(probe.receiver)?;
    let sender = probe
        .inherited_stack()
        .and_then(|stack| stack.sender().map(Frame::key));
    claims::send(probe.process, descriptor, sender)
}

#[btf_tracepoint]
fn go_enter(context: BtfTracePointContext) {
    syscall::begin(&context, find_parent(&context));
}

#[inline(always)]
fn find_parent(context: &BtfTracePointContext) -> Result<(), Miss> {
    let (process, reader) = current_target().ok_or(Miss::NoSpan)?;
    let walker = Walker {
        memory: &User,
        layout: &reader.go,
    };
    let notes = ProcessNotes::of(process);
    let id = notes.process;
    if process.program.go.orphans != 0 {
        heirs(
            &mut process.program.go,
            &walker,
            &notes.stack(Goroutine(0), reader),
        )
        .review_orphans(bpf::now());
    }

    let g = walker.running_g(Task::current().thread_pointer()?)?;
    let stack = notes.stack(walker.goroutine(g)?, reader);
    let shape = syscall::entering(context);
    let is_work =
        shape.operand != Operand::NONE && !matches!(shape.role, Role::CLOSE | Role::WATCH);
    let own = heirs(&mut process.program.go, &walker, &stack)
        .inherit(g, stack.goroutine)
        .and_then(|()| stack.current(is_work));
    match own {
        Ok(frame) => {
            let terms = frame.terms();
            let attribution = if terms.0 == Proviso::HEIR {
                Attribution::Inherited
            } else {
                Attribution::Goroutine
            };
            Thread::current_or_new()?.set_parent((id, &frame.ids), attribution, terms);
            Ok(())
        }
        Err(miss) => claims::find_parent(context, process, stack.goroutine).map_err(|_| miss),
    }
}

/// Whether the Go span that is a call's parent has yet to end, and the heir that the call is by, if any, to be judged.
#[inline(always)]
pub fn is_open((process, parent): (ProcessId, &Parent), (proviso, batch): (Proviso, u64)) -> bool {
    let span = SpanKey::of(parent);
    let frame = if proviso == Proviso::HEIR {
        span.inherited_by(Goroutine(batch))
    } else {
        span
    };
    notes::open_frame(process, frame).is_some()
}

#[inline(always)]
fn heirs<'a>(
    shared: &'a mut Shared,
    walker: &'a Walker<'a, User>,
    stack: &Stack<'a, User, ProcessNotes>,
) -> Heirs<'a, User, ProcessNotes> {
    Heirs {
        walker,
        notes: stack.notes,
        arming: stack.arming,
        anchor: shared.anchor,
        orphans: Cell::from_mut(&mut shared.orphans),
        barren_spans: Cell::from_mut(&mut shared.barren_spans),
    }
}
