//! Applies the rules of socket ownership to a call whose runtime has found the current span, or none.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};

use kernspan_common::{
    connection::{Bytes, Caller, Connection, Handled, Side, Whose},
    context::{Attribution, Miss},
    memory::Memory,
    mix,
    process::{Process, ProcessId},
    record::Counter,
    shape::{Buffer, Peer, Role},
};

use crate::{
    bpf::{self, User},
    descriptor::File,
    maps::{PROCESSES, count, entry, entry_or, lru_entry},
    process,
    socket::Stream,
    syscall,
    task::current_ids,
    thread::{THREADS, Thread},
};

/// By the key of a stream. One that drops out has no owner until its next write.
#[map]
static CONNECTIONS: LruHashMap<u64, Connection> = LruHashMap::with_max_entries(16_384, 0);

/// By process and task. A thread has no context until its first variable has been set, and goes by its id for that,
/// unless it runs an event loop: each of its greenlets starts with none.
#[map]
static HANDLED: LruHashMap<u64, Handled> = LruHashMap::with_max_entries(8192, 0);

/// `IOV_MAX`.
const VECTOR_LIMIT: u64 = 1024;
/// In `struct msghdr`: `msg_iov`, which `msg_iovlen` follows.
const MESSAGE_VECTOR: u32 = 16;

#[btf_tracepoint]
fn connection_enter(context: BtfTracePointContext) {
    syscall::begin(&context, find_parent(&context));
}

#[inline(always)]
fn find_parent(context: &BtfTracePointContext) -> Result<(), Miss> {
    let (global_pid, tid) = current_ids();
    let thread = entry(&THREADS, &tid).ok_or(Miss::NoSpan)?;
    let shape = syscall::entering(context);
    syscall::note_arguments(context, thread, shape);
    let span = thread.call.key.parent.span_id;
    let as_it_is = if span == 0 { Err(Miss::NoSpan) } else { Ok(()) };

    let stream = thread.stream;
    if shape.role == Role::CLOSE {
        let _ = CONNECTIONS.remove(stream.key);
        return as_it_is;
    }
    let process = entry(&PROCESSES, &global_pid).ok_or(Miss::NoSpan)?;
    if shape.peer == Peer::ACCEPT {
        note_server(process);
        return as_it_is;
    }
    let Some(connection) = connection_of(stream, shape.role == Role::CONNECT) else {
        return as_it_is;
    };

    let caller = caller(thread);
    let on_loop = shape.role == Role::RECEIVE && stream.file.is_watched_by_epoll();
    let whose = if shape.role == Role::SEND {
        connection.recognise(|| first_buffer(thread).ok());
        connection
            .flush(tid)
            .unwrap_or_else(|| send(process, connection, &caller))
    } else if shape.role == Role::CONNECT {
        connection.connect(&caller);
        Whose::Caller
    } else if connection.side == Side::SERVER {
        connection.receive_request(&caller, on_loop, bpf::now)
    } else {
        connection.receive_reply(&User, &caller, on_loop)
    };

    let for_owner = matches!(whose, Whose::Owner | Whose::OwnerOfRest);
    if on_loop {
        // asyncio reads in the context of the callback to come. uvloop enters that context only after the read.
        let callback = if span == 0 { connection.opener } else { span };
        if callback != 0 && !(for_owner && callback == connection.owner.span_id) {
            thread.callback_span = callback;
        }
    }
    if for_owner {
        thread.call.key.parent = connection.owner;
        thread.call.key.attribution = Attribution::Socket as u8;
        // Another thread may have taken the connection, and changed its owner, under the copy.
        if !connection.is_owned_on(tid) {
            return Err(Miss::NoSpan);
        }
    } else if whose == Whose::Shared {
        if span != 0 || connection.owner.span_id != 0 {
            count(Counter::SharedConnection, 1);
        }
        return Err(Miss::NoSpan);
    } else if whose == Whose::Nobody && !on_loop {
        return Err(Miss::NoSpan);
    } else {
        // `begin_call` leaves out, and counts, an event loop's read that has no owner.
        as_it_is?;
    }
    if for_owner || shape.role == Role::SEND {
        thread.connection = stream.key;
        thread.moves_rest = (whose == Whose::OwnerOfRest).into();
    }
    Ok(())
}

/// The thread, whose span has been found, has given its event loop bytes to write to `descriptor`.
#[inline(always)]
pub fn queue_write(process: &mut Process, thread: &Thread, descriptor: u64) -> Result<(), Miss> {
    let stream = File::of_descriptor(descriptor)?.stream(process.facts.id)?;
    let connection = connection_of(stream, false).ok_or(Miss::NoSpan)?;
    connection.queue(|connection| _ = send(process, connection, &caller(thread)));
    Ok(())
}

#[inline(always)]
fn connection_of(stream: Stream, connects: bool) -> Option<&'static mut Connection> {
    static BLANK: Connection = bytemuck::zeroed();
    let connection = entry_or(&CONNECTIONS, stream.key, &BLANK)?;
    if connects {
        connection.side = Side::CLIENT;
    } else if connection.side == Side::UNKNOWN {
        connection.side = stream.side().ok()?;
    }
    (connection.side != Side::NEITHER).then_some(connection)
}

#[inline(always)]
fn caller(thread: &Thread) -> Caller<'_> {
    let parent = &thread.call.key.parent;
    let is_sampled = parent.span_id != 0 && parent.span_id != thread.callback_span;
    Caller {
        worker: thread.worker,
        thread: current_ids().1,
        sampled: is_sampled.then_some((parent, &thread.witness)),
    }
}

#[inline(always)]
fn send(process: &mut Process, connection: &mut Connection, caller: &Caller) -> Whose {
    if connection.side == Side::CLIENT {
        return connection.send_request(caller);
    }

    let probed = process.facts.habits.python.sets != 0;
    let noted = |task| {
        probed
            .then(|| lru_entry(&HANDLED, task_key(process.facts.id, task)))
            .flatten()
    };
    let own = noted(caller.worker.task);
    if caller.worker.span != 0 {
        // The response is written inside its span, so a later task at this address has nothing to go by.
        if let Some(own) = own {
            own.when = 0;
        }
        return connection.send_response(caller, None);
    }
    let answers = |handled: &&mut Handled| connection.is_answered_by(caller, handled);
    let handled = own.filter(answers).or_else(|| {
        noted(0)
            .filter(answers)
            .filter(|first| !first.is_open(&User))
    });
    if connection.starts_late_response(caller) {
        let habits = &mut process.facts.habits.python;
        if handled.is_some() {
            habits.explained = habits.explained.wrapping_add(1);
        } else {
            habits.unexplained = habits.unexplained.wrapping_add(1);
            if habits.unexplained.is_power_of_two() {
                process::announce(&process.facts);
            }
        }
    }
    let whose = connection.send_response(caller, handled.as_deref());
    if let Some(handled) = handled {
        handled.when = 0;
    }
    whose
}

/// Tells the agent before the first request, so that the first response is not missed.
#[inline(always)]
pub fn note_server(process: &mut Process) {
    if process.facts.habits.python.unexplained == 0 {
        process.facts.habits.python.unexplained = 1;
        process::announce(&process.facts);
    }
}

/// Room to note the span that a task is making current, unless it is inside a sampled server span.
#[inline(always)]
pub fn next_handled(process: ProcessId, task: u64) -> Option<&'static mut Handled> {
    static BLANK: Handled = bytemuck::zeroed();
    if task == 0 && entry(&THREADS, &current_ids().1).is_some_and(|thread| thread.runs_loop != 0) {
        return None;
    }
    if lru_entry(&HANDLED, task_key(process, 0))
        .is_some_and(|first| first.when != 0 && first.is_open(&User))
    {
        return None;
    }
    let handled = entry_or(&HANDLED, task_key(process, task), &BLANK)
        .filter(|handled| !handled.is_open(&User))?;
    (handled.when, handled.parent.span_id) = (bpf::now(), 0);
    Some(handled)
}

/// Gives the connection the outcome of a measured call, and says whether the call keeps its parent.
#[inline(always)]
pub fn finish(thread: &Thread) -> bool {
    let Some(connection) = lru_entry(&CONNECTIONS, thread.connection) else {
        return true;
    };
    let moved = thread.call.value;
    if thread.shape.role == Role::SEND {
        return connection.sent(length(thread).unwrap_or(0), moved, thread.moves_rest != 0);
    }
    let bytes = first_buffer(thread).ok().filter(|_| moved != 0);
    let bytes = bytes.map(|bytes| Bytes {
        length: bytes.length.min(moved),
        ..bytes
    });
    connection.received(bytes, thread.moves_rest != 0)
}

#[inline(always)]
fn first_buffer(thread: &Thread) -> Result<Bytes<'static, User>, Miss> {
    let [address, length] = if thread.shape.buffer == Buffer::PLAIN {
        [thread.arguments[1], thread.arguments[2]]
    } else {
        User.at(vector(thread).ok_or(Miss::NoSpan)?[0], 0)?
    };
    Ok(Bytes {
        memory: &User,
        address,
        length,
    })
}

/// The bytes that a call was asked to send.
#[inline(always)]
fn length(thread: &Thread) -> Option<u64> {
    if thread.shape.buffer == Buffer::PLAIN {
        return Some(thread.arguments[2]);
    }
    let [address, count] = vector(thread)?;
    let mut sum = 0u64;
    User.repeat(count.min(VECTOR_LIMIT) as u32, &mut sum, |sum, index| {
        *sum = sum.wrapping_add(
            User.word(address, index.wrapping_mul(16).wrapping_add(8))
                .unwrap_or(0),
        );
        true
    });
    Some(sum)
}

/// The address and count of a call's `iovec`s.
#[inline(always)]
fn vector(thread: &Thread) -> Option<[u64; 2]> {
    match thread.shape.buffer {
        Buffer::VECTOR => Some([thread.arguments[1], thread.arguments[2]]),
        Buffer::MESSAGE => User.at(thread.arguments[1], MESSAGE_VECTOR).ok(),
        _ => None,
    }
}

#[inline(always)]
fn task_key(process: ProcessId, task: u64) -> u64 {
    let task = if task == 0 {
        current_ids().1.into()
    } else {
        task
    };
    mix(mix(1, process.bits()), task)
}
