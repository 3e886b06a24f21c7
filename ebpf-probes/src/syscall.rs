//! The entry and exit of every system call.
//!
//! `sys_enter` hands over to the program of the process's runtime, which finds the parent and hands over to
//! `begin_call`. Each has a verifier budget and a stack of its own.

use aya_ebpf::{bindings::pt_regs, macros::btf_tracepoint, programs::BtfTracePointContext};
use bytemuck::Zeroable;
use kernspan_common::{
    context::{Attribution, Miss},
    process::{BEGIN_CALL_SLOT, Runtime, SUBPROCESS_SLOT},
    record::{Counter, I386_CALL, Kind, Subject},
    shape::{Operand, Peer, Role, SHAPES, Shape},
};

use crate::{
    argument, bpf, connection,
    descriptor::File,
    fold,
    maps::{ENTER_PROGRAMS, PROCESSES, READERS, count, count_miss, entry, setting},
    socket, subprocess,
    task::{Task, current_ids},
    thread::{THREADS, Thread},
};

/// By the call's number.
#[unsafe(no_mangle)]
static CALL_SHAPES: [Shape; SHAPES] = bytemuck::zeroed();

/// Return values from here up are errors.
const FIRST_ERROR: u64 = -4095i64 as u64;
const MAP_ANONYMOUS: u64 = 0x20;

#[btf_tracepoint]
fn sys_enter(context: BtfTracePointContext) {
    let (global_pid, tid) = current_ids();
    // The kernel may have skipped the program at the last exit.
    Thread::leave_call(tid);
    let Some(process) = entry(&PROCESSES, &global_pid)
        .filter(|process| process.program.runs_go == 0 || process.program.open_spans != 0)
    else {
        return;
    };
    let Some(reader) = entry(&READERS, &process.facts.id) else {
        if process.borrowed.parent.span_id != 0 {
            hand_over(&context, SUBPROCESS_SLOT);
        }
        return;
    };
    if reader.runtime == Runtime::GO {
        if process.program.runs_go == 0 {
            process.program.runs_go = 1;
        }
        if process.program.open_spans == 0 {
            return;
        }
    } else if shape_of(context.arg(1)).role == Role::EPOLL_WAIT
        && let Some(thread) = entry(&THREADS, &tid)
    {
        (thread.callback_span, thread.runs_loop) = (0, 1);
    }
    if process.program.loans != 0 {
        subprocess::review_loans(process);
    }
    hand_over(&context, reader.runtime.0);
}

/// Returns only if there is no such program.
#[inline(always)]
pub fn hand_over(context: &BtfTracePointContext, slot: u32) {
    // SAFETY: the caller holds no reference that the kernel would have to release.
    unsafe { ENTER_PROGRAMS.tail_call(context, slot) };
}

/// Ends a runtime's program: goes on to `begin_call` if it has set a parent, else counts why not.
#[inline(always)]
pub fn begin(context: &BtfTracePointContext, found: Result<(), Miss>) {
    match found {
        Ok(()) => hand_over(context, BEGIN_CALL_SLOT),
        Err(miss) => count_miss(miss),
    }
}

#[btf_tracepoint]
fn begin_call(context: BtfTracePointContext) -> Result<(), Miss> {
    let tid = current_ids().1;
    let thread = entry(&THREADS, &tid).ok_or(Miss::NoSpan)?;
    let number = call_number(context.arg(1))?;
    let shape = shape_of(number);
    if shape.role == Role::NO_RETURN {
        return Ok(());
    }
    note_arguments(&context, thread, shape);
    thread.call.key.number = number;
    thread.call.key.subject = Subject::zeroed();

    // A descriptor is resolved now, as it may be closed by the time the call returns.
    let operand = match shape.operand {
        Operand::DESCRIPTOR => File::of_descriptor(thread.argument(shape.argument)),
        Operand::MAPPED_FILE if thread.arguments[3] & MAP_ANONYMOUS == 0 => {
            File::of_descriptor(thread.argument(shape.argument))
        }
        Operand::PATH | Operand::PATH_AT => argument::start_of_path(thread),
        _ => Err(Miss::NoSpan),
    };
    // An event loop reads, and runs the protocol's callback, in the context that opened the connection. That may be
    // another request's.
    let span = thread.call.key.parent.span_id;
    let in_context = thread.call.key.attribution == Attribution::Context as u8;
    if in_context
        && shape.role == Role::RECEIVE
        && operand.is_ok_and(|file| file.is_watched_by_epoll())
    {
        thread.callback_span = span;
    }
    if in_context && thread.callback_span == span {
        count(Counter::EventLoopCallback, 1);
        return Ok(());
    }
    if let Ok(file) = operand {
        let _ = file.describe(&mut thread.call.key);
    }
    if shape.role == Role::EXEC {
        argument::name_path_now(thread);
    }
    thread.enter_call(tid);
    thread.call.first = bpf::now();
    Ok(())
}

#[btf_tracepoint]
fn sys_exit(context: BtfTracePointContext) {
    let Some(thread) = Thread::leave_call(current_ids().1) else {
        return;
    };
    let result: u64 = context.arg(1);
    measure(thread, bpf::now(), result);
    // Only if the kernel skipped both an exit and the next entry; the agent counts those.
    if registers(&context).orig_rax as u32 != thread.call.key.number & !I386_CALL {
        return;
    }
    if !thread.parent_lasted() {
        return count(Counter::OutlivedParent, 1);
    }
    if (thread.reads_ahead != 0 && thread.call.value != 0)
        || (thread.connection != 0 && !connection::finish(thread))
    {
        return;
    }

    let shape = thread.shape;
    if shape.peer == Peer::ACCEPT {
        thread.call.key.subject = Subject::zeroed();
        let _ =
            File::of_descriptor(result).and_then(|file| file.describe_socket(&mut thread.call.key));
    } else if shape.peer != Peer::NONE {
        let _ = socket::describe_address_argument(thread);
    }
    let has_path =
        matches!(shape.operand, Operand::PATH | Operand::PATH_AT) && shape.role != Role::EXEC;
    if !has_path || !argument::write_call_with_path(thread) {
        fold::add(thread);
    }
}

#[inline(always)]
pub fn note_arguments(context: &BtfTracePointContext, thread: &mut Thread, shape: Shape) {
    let registers = registers(context);
    thread.arguments[0] = registers.rdi;
    thread.arguments[1] = registers.rsi;
    thread.arguments[2] = registers.rdx;
    thread.arguments[3] = registers.r10;
    thread.arguments[4] = registers.r8;
    thread.arguments[5] = registers.r9;
    thread.shape = shape;
}

/// The shape of the call that is being entered, taken to be a 64-bit one.
#[inline(always)]
pub fn entering(context: &BtfTracePointContext) -> Shape {
    shape_of(context.arg(1))
}

/// The file that such a call sends to, receives from, connects or closes.
#[inline(always)]
pub fn endpoint(context: &BtfTracePointContext) -> Result<File, Miss> {
    match entering(context).role {
        Role::SEND | Role::RECEIVE | Role::CONNECT | Role::CLOSE => {
            File::of_descriptor(registers(context).rdi)
        }
        _ => Err(Miss::NoSpan),
    }
}

/// Completes the thread's record of its call.
#[inline(always)]
pub fn measure(thread: &mut Thread, now: u64, result: u64) {
    let call = &mut thread.call;
    let failed = result >= FIRST_ERROR;
    call.kind = Kind::CALL;
    call.last = now;
    call.total_ns = now.saturating_sub(call.first);
    call.max_ns = call.total_ns;
    call.count = 1;
    call.key.errno = if failed {
        result.wrapping_neg() as u16
    } else {
        0
    };
    call.value = if failed { 0 } else { result };
}

#[inline(always)]
fn shape_of(number: u32) -> Shape {
    match bpf::at_most(number.into(), SHAPES as u64 - 1) {
        // SAFETY: the index is within the table.
        Some(index) => setting(unsafe { CALL_SHAPES.get_unchecked(index as usize) }),
        None => Shape::zeroed(),
    }
}

#[inline(always)]
fn call_number(number: u32) -> Result<u32, Miss> {
    Ok(if Task::current().in_i386_call()? {
        number | I386_CALL
    } else {
        number
    })
}

#[inline(always)]
fn registers(context: &BtfTracePointContext) -> &pt_regs {
    // SAFETY: the first argument of both tracepoints is the task's saved registers.
    unsafe { &*context.arg::<*const pt_regs>(0) }
}
