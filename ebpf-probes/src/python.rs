//! Finds the parent of a call that CPython makes, and notes the spans that later writes are for.

use aya_ebpf::{
    macros::{btf_tracepoint, map, uprobe},
    maps::Array,
    programs::{BtfTracePointContext, ProbeContext},
};
use bytemuck::Zeroable;
use kernspan_common::{
    connection::Worker,
    context::{
        Attribution, Miss, Parent,
        python::{Current, Walker},
    },
    process::{BEGIN_CALL_SLOT, CONNECTION_SLOT, Process, PythonHabits, Runtime, SUBPROCESS_SLOT},
    record::Proviso,
    shape::Role,
};

use crate::{
    bpf::User,
    connection,
    maps::{count_miss, current_target},
    names, process, syscall,
    task::Task,
    thread::Thread,
};

/// The wall clock less the boot clock, which the agent keeps current.
#[map]
static WALL_OFFSET: Array<u64> = Array::with_max_entries(1, 0);

#[btf_tracepoint]
fn python_enter(context: BtfTracePointContext) {
    match find_parent(&context) {
        Ok(slot) => syscall::hand_over(&context, slot),
        Err(miss) => count_miss(miss),
    }
}

/// Gives the slot of the program that goes on.
#[inline(always)]
fn find_parent(context: &BtfTracePointContext) -> Result<u32, Miss> {
    let (process, walker) = current_python()?;
    let role = syscall::entering(context).role;
    if role == Role::LISTEN {
        connection::note_server(process);
    }
    let habits = &mut process.facts.habits.python;
    if role == Role::EPOLL_CREATE && habits.loops < PythonHabits::COUNTED_LOOPS {
        habits.loops += 1;
        process::announce(&process.facts);
    }

    let mut worker = Worker::zeroed();
    let outcome = walk(process, &walker, &mut worker);
    let has_sdk = process.program.route.has_found_sdk();
    if outcome.is_err() && process.borrowed.parent.span_id != 0 && (!has_sdk || role == Role::EXEC)
    {
        return Ok(SUBPROCESS_SLOT);
    }
    let Ok(stream) = syscall::endpoint(context).and_then(|file| file.stream(process.facts.id))
    else {
        outcome?;
        return note_walk(process, &walker, worker, true).map(|_| BEGIN_CALL_SLOT);
    };
    if let Err(miss) = outcome {
        count_miss(miss);
    }
    note_walk(process, &walker, worker, outcome.is_ok())?.stream = stream;
    Ok(CONNECTION_SLOT)
}

#[inline(always)]
fn current_python() -> Result<(&'static mut Process, Walker<'static, User>), Miss> {
    let (process, reader) = current_target()
        .filter(|(_, reader)| reader.runtime == Runtime::PYTHON)
        .ok_or(Miss::NoSpan)?;
    Ok((
        process,
        Walker {
            memory: &User,
            layout: &reader.python,
        },
    ))
}

/// Leaves the current span, if it is sampled, in the thread's state.
#[inline(always)]
fn walk(process: &mut Process, walker: &Walker<User>, worker: &mut Worker) -> Result<(), Miss> {
    let forked = if process.facts.forked == 0 {
        0
    } else {
        let wall_offset = *WALL_OFFSET.get(0).ok_or(Miss::NoSpan)?;
        process.facts.born.wrapping_add(wall_offset)
    };
    let thread = (Task::current().thread_pointer()?, forked);
    walker.current(thread, &mut process.program.route, worker, || {
        let Thread { call, witness, .. } = Thread::current_or_new()?;
        Ok(Current {
            parent: &mut call.key.parent,
            witness,
        })
    })
}

/// Completes the thread's state after a walk.
#[inline(always)]
fn note_walk(
    process: &Process,
    walker: &Walker<User>,
    worker: Worker,
    sampled: bool,
) -> Result<&'static mut Thread, Miss> {
    let thread = Thread::current_or_new()?;
    thread.set_terms(process.facts.id, Attribution::Context, (Proviso::NONE, 0));
    thread.worker = worker;
    thread.has_loans = (process.program.loans != 0).into();
    if sampled {
        send_resource(process, walker, thread.call.key.parent.resource);
    } else {
        thread.call.key.parent.span_id = 0;
    }
    Ok(thread)
}

#[inline(always)]
fn send_resource(process: &Process, walker: &Walker<User>, resource: u64) {
    names::ensure_resource_sent(&process.facts, resource, |service| {
        walker.service(resource, service)
    });
}

/// On the `write` of a uvloop stream that only queues the bytes.
#[uprobe]
fn python_write_queued(context: ProbeContext) -> u32 {
    // SAFETY: a uprobe's context is the thread's registers.
    let _ = write_queued(unsafe { &*context.regs }.rdi);
    0
}

#[inline(always)]
fn write_queued(stream: u64) -> Result<(), Miss> {
    let (process, walker) = current_python()?;
    let mut worker = Worker::zeroed();
    let sampled = walk(process, &walker, &mut worker).is_ok();
    let thread = note_walk(process, &walker, worker, sampled)?;
    connection::queue_write(process, thread, walker.uvloop_descriptor(stream)?)
}

/// On `ContextVar.set`. A response that is written after its span has ended leaves no other sign of that span.
#[uprobe]
fn python_variable_set(context: ProbeContext) -> u32 {
    // SAFETY: a uprobe's context is the thread's registers.
    let registers = unsafe { &*context.regs };
    let _ = variable_set([registers.rdi, registers.rsi]);
    0
}

#[inline(always)]
fn variable_set(arguments: [u64; 2]) -> Result<(), Miss> {
    let (process, walker) = current_python()?;
    let habits = &mut process.facts.habits.python;
    habits.sets = habits.sets.wrapping_add(1);
    if habits.sets.is_multiple_of(PythonHabits::SETS_PER_REVIEW) {
        process::announce(&process.facts);
    }
    let route = &mut process.program.route;
    let worker = walker.attaching(Task::current().thread_pointer()?, arguments, route)?;
    let handled = connection::next_handled(process.facts.id, worker.task).ok_or(Miss::NoSpan)?;
    let mut parent = Parent::zeroed();
    walker.server_span(
        worker.span,
        route,
        Current {
            parent: &mut parent,
            witness: &mut handled.witness,
        },
    )?;
    handled.parent = parent;
    send_resource(process, &walker, parent.resource);
    Ok(())
}
