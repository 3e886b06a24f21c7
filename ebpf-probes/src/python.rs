//! Finds the parent of a call that CPython makes, and notes the server spans that its tasks make current.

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
    process::{BEGIN_CALL_SLOT, CONNECTION_SLOT, PythonHabits, Runtime, SUBPROCESS_SLOT},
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
    let (process, reader) = current_target().ok_or(Miss::NoSpan)?;
    let walker = Walker {
        memory: &User,
        layout: &reader.python,
    };
    let role = syscall::entering(context).role;
    let forked = if process.facts.forked == 0 {
        0
    } else {
        let wall_offset = *WALL_OFFSET.get(0).ok_or(Miss::NoSpan)?;
        process.facts.born.wrapping_add(wall_offset)
    };
    let mut worker = Worker::zeroed();
    let route = &mut process.program.route;
    let outcome = walker.current(
        (Task::current().thread_pointer()?, forked),
        route,
        &mut worker,
        || {
            let Thread { call, witness, .. } = Thread::current_or_new()?;
            Ok(Current {
                parent: &mut call.key.parent,
                witness,
            })
        },
    );
    let without_sdk = !route.has_found_sdk();
    if outcome.is_err()
        && process.borrowed.parent.span_id != 0
        && (without_sdk || role == Role::EXEC)
    {
        return Ok(SUBPROCESS_SLOT);
    }
    if role == Role::LISTEN {
        connection::note_server(process);
    }
    let on_stream =
        syscall::endpoint(context).is_ok_and(|file| file.stream(process.facts.id).is_ok());
    if let Err(miss) = outcome {
        if !on_stream {
            return Err(miss);
        }
        count_miss(miss);
    }

    let thread = Thread::current_or_new()?;
    thread.set_terms(process.facts.id, Attribution::Context, (Proviso::NONE, 0));
    thread.worker = worker;
    thread.has_loans = (process.program.loans != 0).into();
    if outcome.is_ok() {
        let resource = thread.call.key.parent.resource;
        names::ensure_resource_sent(&process.facts, resource, |service| {
            walker.service(resource, service)
        });
    } else {
        thread.call.key.parent.span_id = 0;
    }
    Ok(if on_stream {
        CONNECTION_SLOT
    } else {
        BEGIN_CALL_SLOT
    })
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
    let (process, reader) = current_target()
        .filter(|(_, reader)| reader.runtime == Runtime::PYTHON)
        .ok_or(Miss::NoSpan)?;
    let habits = &mut process.facts.habits.python;
    habits.sets = habits.sets.wrapping_add(1);
    if habits.sets.is_multiple_of(PythonHabits::SETS_PER_REVIEW) {
        process::announce(&process.facts);
    }
    let walker = Walker {
        memory: &User,
        layout: &reader.python,
    };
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
    let resource = handled.parent.resource;
    names::ensure_resource_sent(&process.facts, resource, |service| {
        walker.service(resource, service)
    });
    Ok(())
}
