//! The connections of `net/http`, which its own goroutines read and write for one request at a time.
//!
//! A client's connection is claimed by the span that sends on it, for as long as that is open. A server's is claimed
//! by the server span until the response has been written, which is after the span's end.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC, macros::map, maps::HashMap, programs::BtfTracePointContext,
};
use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    context::{
        Attribution, Miss, Parent,
        go::{Goroutine, Served, SpanKey},
    },
    process::{Process, ProcessId},
    record::{Counter, Proviso},
    shape::Role,
};

use super::notes::open_frame;
use crate::{
    bpf::{self, User},
    descriptor::File,
    maps::{PROCESSES, count, entry, for_each, put},
    syscall,
    thread::Thread,
};

/// A response whose connection has had no call for this many sweeps of the table, about a minute, is given up.
const ABANDONED_AFTER_SWEEPS: u32 = 40;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Claim {
    process: ProcessId,
    frame: SpanKey,
    /// A client's first writer, which is `net/http`'s. Others write only after an upgrade.
    writer: u64,
    /// The rest is a server's; a client's has 0 here.
    goroutine: u64,
    parent: Parent,
    served: Served,
    global_pid: u32,
    idle_sweeps: u32,
}

/// By the key of a stream.
#[map]
static GO_CLAIMS: HashMap<u64, Claim> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);

/// Not 0 if there may be claims.
static mut GO_CLAIMS_MADE: u64 = 0;

/// A request is about to go out on a connection: for the frame `sender`, or for no sampled span.
#[inline(always)]
pub fn send(process: &Process, descriptor: u64, sender: Result<SpanKey, Miss>) -> Result<(), Miss> {
    let key = File::of_descriptor(descriptor)?
        .stream(process.facts.id)?
        .key;
    let _ = GO_CLAIMS.remove(key);
    let claim = Claim {
        process: process.facts.id,
        frame: sender?,
        ..Claim::zeroed()
    };
    add(key, &claim)
}

/// A server span has started for a request. Of two for one request, the first is the outer.
#[inline(always)]
pub fn serve(
    process: &mut Process,
    descriptor: u64,
    (parent, goroutine): (&Parent, Goroutine),
    served: Served,
) -> Result<(), Miss> {
    let key = File::of_descriptor(descriptor)?
        .stream(process.facts.id)?
        .key;
    if let Some(earlier) = entry(&GO_CLAIMS, &key) {
        if earlier.served == served && open_frame(earlier.process, earlier.frame).is_some() {
            return Ok(());
        }
        release(process, key, earlier);
    }
    let claim = Claim {
        process: process.facts.id,
        frame: SpanKey::of(parent),
        writer: 0,
        goroutine: goroutine.0,
        parent: *parent,
        served,
        global_pid: process.facts.global_pid,
        idle_sweeps: 0,
    };
    add(key, &claim)?;
    bpf::fetch_add(&mut process.program.open_spans, 1);
    Ok(())
}

/// For a call whose goroutine has no span to give it.
#[inline(always)]
pub fn find_parent(
    context: &BtfTracePointContext,
    process: &mut Process,
    goroutine: Goroutine,
) -> Result<(), Miss> {
    let id = process.facts.id;
    let key = syscall::endpoint(context)?.stream(id)?.key;
    let claim = entry(&GO_CLAIMS, &key).ok_or(Miss::NoSpan)?;
    let role = syscall::entering(context).role;
    let frame = open_frame(id, claim.frame);
    if role == Role::CLOSE || (claim.goroutine != 0 && !claim.served.lasts(&User)) {
        release(process, key, claim);
        return Err(Miss::NoSpan);
    }
    // A client's claim that is over is left: by now the entry may be the next request's.
    if claim.goroutine == 0 {
        let frame = frame.ok_or(Miss::NoSpan)?;
        if role == Role::SEND && claim.writer == 0 {
            claim.writer = goroutine.0;
        }
        if role == Role::SEND && claim.writer != goroutine.0 {
            return Err(Miss::NoSpan);
        }
        Thread::current_or_new()?.set_parent((id, &frame.ids), Attribution::Socket, frame.terms());
        return Ok(());
    }

    // While the handler runs, another goroutine reads to see the client hang up. Any that writes has its own reason.
    let reads_ahead = claim.goroutine != goroutine.0;
    if reads_ahead && (frame.is_none() || role != Role::RECEIVE) {
        return Err(Miss::NoSpan);
    }
    let thread = Thread::current_or_new()?;
    thread.set_parent((id, &claim.parent), Attribution::Socket, (Proviso::NONE, 0));
    (thread.reads_ahead, claim.idle_sweeps) = (reads_ahead.into(), 0);
    // The entry may have been freed, and its memory reused, under the copy.
    if SpanKey::of(&thread.call.key.parent) != claim.frame {
        return Err(Miss::NoSpan);
    }
    Ok(())
}

#[inline(always)]
fn add(key: u64, claim: &Claim) -> Result<(), Miss> {
    if !put(&GO_CLAIMS, &key, claim) {
        count(Counter::OwnerTableFull, 1);
        return Err(Miss::NoSpan);
    }
    if bpf::load(&raw const GO_CLAIMS_MADE) == 0 {
        bpf::swap(&raw mut GO_CLAIMS_MADE, 1);
    }
    Ok(())
}

#[inline(always)]
fn release(process: &mut Process, key: u64, claim: &Claim) {
    let counted = claim.goroutine != 0;
    if GO_CLAIMS.remove(key).is_ok() && counted {
        bpf::fetch_add(&mut process.program.open_spans, 1u64.wrapping_neg());
    }
}

#[inline(always)]
pub fn sweep() {
    extern "C" fn sweep_claim(_map: *mut c_void, key: &u64, claim: &mut Claim) -> u64 {
        bpf::swap(&raw mut GO_CLAIMS_MADE, 1);
        if open_frame(claim.process, claim.frame).is_some() {
            return 0;
        }
        claim.idle_sweeps = claim.idle_sweeps.saturating_add(1);
        match entry(&PROCESSES, &claim.global_pid)
            .filter(|process| process.facts.id == claim.process)
        {
            Some(_) if claim.idle_sweeps < ABANDONED_AFTER_SWEEPS => {}
            Some(process) => release(process, *key, claim),
            None => _ = GO_CLAIMS.remove(key),
        }
        0
    }
    if bpf::swap(&raw mut GO_CLAIMS_MADE, 0) != 0 {
        for_each(&GO_CLAIMS, sweep_claim);
    }
}
