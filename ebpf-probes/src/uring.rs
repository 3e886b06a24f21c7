//! io_uring operations, each under the span of the `io_uring_enter` that submitted it.
//!
//! The kernel reuses a request's memory, and does not show every completion. So whatever starts a new request there
//! also removes the entry of the old one.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::{btf_tracepoint, map},
    maps::HashMap,
    programs::BtfTracePointContext,
};
use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    context::Miss,
    memory::Memory,
    record::{CallKey, Counter, Subject},
    uring::{self, ACCEPT, CLOSE, CONNECT, OPENAT, OPENAT2, SEND, URING_OPERATION},
};

use crate::{
    bpf::{self, Kernel},
    descriptor::File,
    fold,
    maps::{PROCESSES, count, entry, for_each, offset, put},
    socket, syscall,
    task::current_ids,
    thread::Thread,
};

/// By the request's address: a copy of the thread that submitted it, as if that had entered the like system call.
#[map]
static OPERATIONS: HashMap<u64, Thread> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);

/// The entries in `OPERATIONS`. Other programs' rings find 0 here, and need no lookup.
static mut IN_FLIGHT: u64 = 0;

/// An entry this old is taken to have missed its completion.
const PATIENCE_NS: u64 = 300_000_000_000;

/// The argument that holds the request's `user_data`; no system call has so many.
const USER_DATA: usize = 7;

// A request's low flags are the `IOSQE_*` of its submission.
const BUFFER_SELECT: u64 = 1 << 5;
const CQE_SKIP_SUCCESS: u64 = 1 << 6;

/// A `struct io_kiocb`. It starts with the opcode's own struct, such as `io_connect`.
#[derive(Clone, Copy)]
struct Request(u64);

impl Request {
    #[inline(always)]
    fn field<T: Pod>(self, offset: u32) -> Result<T, Miss> {
        Kernel.at(self.0, offset)
    }

    /// One that posts no completion has no end to see, and a multishot one serves whichever requests come later.
    #[inline(always)]
    fn completes_once(self, opcode: u8) -> Result<bool, Miss> {
        let multishot = 1u64.wrapping_shl(offset!(uring_multishot_bit));
        let bundle = if opcode == SEND { BUFFER_SELECT } else { 0 };
        let flags: u64 = self.field(offset!(uring_flags))?;
        Ok(flags & (CQE_SKIP_SUCCESS | multishot | bundle) == 0)
    }

    /// The file behind `descriptor`, unless the field `slot` says that the operation is on a registered file.
    #[inline(always)]
    fn unregistered(self, slot: u32, descriptor: u64) -> Result<File, Miss> {
        match self.field::<u32>(slot)? {
            0 => File::of_descriptor(descriptor),
            _ => Err(Miss::NoSpan),
        }
    }

    /// The file that a completed operation has made, or acted on.
    #[inline(always)]
    fn file(self, opcode: u8, result: u64) -> Result<File, Miss> {
        match opcode {
            ACCEPT => self.unregistered(offset!(uring_accept_slot), result),
            OPENAT | OPENAT2 => self.unregistered(offset!(uring_open_slot), result),
            CONNECT | CLOSE => Err(Miss::NoSpan),
            _ => File::at(self.field(offset!(uring_file))?),
        }
    }

    /// Finds the subjects that are gone by the time an operation completes.
    #[inline(always)]
    fn describe_early(self, opcode: u8, call: &mut CallKey) -> Result<(), Miss> {
        match opcode {
            CONNECT => {
                let length: u32 = self.field(offset!(uring_connect_length))?;
                let address = self.field(offset!(uring_connect_address))?;
                socket::describe_address(address, length.into(), call)
            }
            CLOSE => {
                let descriptor: u32 = self.field(offset!(uring_close_descriptor))?;
                self.unregistered(offset!(uring_close_slot), descriptor.into())?
                    .describe(call)
            }
            _ => Ok(()),
        }
    }

    /// Says whether it had an entry.
    #[inline(always)]
    fn forget(self) -> bool {
        let removed = any_in_flight() && OPERATIONS.remove(self.0).is_ok();
        if removed {
            bpf::fetch_add(&raw mut IN_FLIGHT, 1u64.wrapping_neg());
        }
        removed
    }

    #[inline(always)]
    fn give_up(self) {
        if self.forget() {
            count(Counter::OperationUnseen, 1);
        }
    }
}

#[inline(always)]
fn any_in_flight() -> bool {
    bpf::load(&raw const IN_FLIGHT) != 0
}

#[btf_tracepoint]
fn io_uring_submit(context: BtfTracePointContext) -> Result<(), Miss> {
    let request = Request(context.arg(0));
    request.give_up();
    // The kernel's own thread of an `SQPOLL` ring is never in a call.
    let thread = Thread::in_traced_call(current_ids().1).ok_or(Miss::NoSpan)?;
    let opcode = request.field(offset!(uring_opcode))?;
    if !uring::makes_span(opcode) || !request.completes_once(opcode)? {
        return Ok(());
    }
    let user_data = request.field(offset!(uring_user_data))?;
    if !put(&OPERATIONS, &request.0, thread) {
        count(Counter::OperationUnseen, 1);
        return Ok(());
    }
    bpf::fetch_add(&raw mut IN_FLIGHT, 1);

    let operation = entry(&OPERATIONS, &request.0).ok_or(Miss::NoSpan)?;
    operation.arguments[USER_DATA] = user_data;
    operation.call.first = bpf::now();
    operation.call.key.number = URING_OPERATION | u32::from(opcode);
    operation.call.key.subject = Subject::zeroed();
    request.describe_early(opcode, &mut operation.call.key)
}

/// A malformed request completes without having been submitted.
#[btf_tracepoint]
fn io_uring_req_failed(context: BtfTracePointContext) {
    Request(context.arg(1)).give_up();
}

#[btf_tracepoint]
fn io_uring_complete(context: BtfTracePointContext) {
    let request = Request(context.arg(1));
    if any_in_flight()
        && let Some(operation) = entry(&OPERATIONS, &request.0)
    {
        if report(request, operation).is_err() {
            count(Counter::OperationUnseen, 1);
        }
        request.forget();
    }
}

#[inline(always)]
fn report(request: Request, operation: &mut Thread) -> Result<(), Miss> {
    // The kernel makes some requests itself, such as the notice that ends a zero-copy send.
    let opcode: u8 = request.field(offset!(uring_opcode))?;
    if operation.call.key.number != URING_OPERATION | u32::from(opcode)
        || request.field(offset!(uring_user_data)) != Ok(operation.arguments[USER_DATA])
    {
        return Err(Miss::NoSpan);
    }
    let result = i64::from(request.field::<i32>(offset!(uring_result))?) as u64;
    syscall::measure(operation, bpf::now(), result);

    // A process's own threads and io_uring workers complete its operations, unless it has exited or exec'd.
    let process = entry(&PROCESSES, &current_ids().0);
    let owner = operation.call.key.process;
    if process.is_none_or(|process| process.facts.id != owner && process.borrowed.lender != owner)
        || !operation.parent_is_open()
    {
        count(Counter::OutlivedParent, 1);
        return Ok(());
    }
    if let Ok(file) = request.file(opcode, result) {
        let _ = file.describe(&mut operation.call.key);
    }
    fold::write(&operation.call);
    Ok(())
}

/// Frees the entries whose completions went unseen, as those that overflow a ring's queue do.
#[inline(always)]
pub fn sweep() {
    extern "C" fn expire(_map: *mut c_void, address: &u64, operation: &mut Thread) -> u64 {
        if bpf::now().saturating_sub(operation.call.first) > PATIENCE_NS {
            Request(*address).give_up();
        }
        0
    }
    if any_in_flight() {
        for_each(&OPERATIONS, expire);
    }
}
