//! Folds a thread's repeated calls.
//!
//! The first call with a key is written at once, and only its repeats wait. They are written when the key changes,
//! when the thread exits, and by the agent's sweep.

use core::ffi::c_void;

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use kernspan_common::record::{Call, CallKey, Counter, Kind, SLOW_CALL_NS};

use crate::{
    bpf, go,
    maps::{count, for_each, switches},
    ring, subprocess,
    thread::{THREADS, Thread},
    uring,
};

/// Not 0 if a repeat has been folded since the last sweep, which otherwise has no threads to visit.
static mut REPEATS_WAIT: u64 = 0;

/// Writes or folds the call that the thread has just finished.
#[inline(always)]
pub fn add(thread: &mut Thread) {
    let Thread {
        call,
        fold,
        fold_lock,
        ..
    } = thread;
    if switches().fold == 0 || call.total_ns >= SLOW_CALL_NS || bpf::swap(fold_lock, 1) != 0 {
        return write(call);
    }
    if !same_key(&fold.key, &call.key) {
        write_repeats(fold);
        write(call);
        fold.key = call.key;
    } else if fold.count == 0 {
        *fold = *call;
    } else {
        fold.last = call.last;
        fold.count += 1;
        fold.total_ns += call.total_ns;
        fold.max_ns = fold.max_ns.max(call.max_ns);
        fold.value = fold.value.wrapping_add(call.value);
    }
    bpf::swap(fold_lock, 0);
    // After the unlock, so that a sweep which found the fold locked or empty comes again.
    if fold.count != 0 && bpf::load(&raw const REPEATS_WAIT) == 0 {
        bpf::swap(&raw mut REPEATS_WAIT, 1);
    }
}

#[inline(always)]
pub fn flush(thread: &mut Thread) {
    if thread.fold.count != 0 && bpf::swap(&mut thread.fold_lock, 1) == 0 {
        write_repeats(&mut thread.fold);
        bpf::swap(&mut thread.fold_lock, 0);
    }
}

/// Run by the agent, and attached to nothing.
#[raw_tracepoint]
fn sweep(_context: RawTracePointContext) {
    extern "C" fn flush_each(_map: *mut c_void, _tid: &u32, thread: &mut Thread) -> u64 {
        flush(thread);
        0
    }
    uring::sweep();
    if bpf::swap(&raw mut REPEATS_WAIT, 0) != 0 {
        for_each(&THREADS, flush_each);
    }
    go::sweep();
    subprocess::sweep();
    ring::push(&Kind::SWEPT);
}

#[inline(always)]
fn write_repeats(fold: &mut Call) {
    if fold.count != 0 {
        write(fold);
        fold.count = 0;
    }
}

#[inline(always)]
pub fn write(call: &Call) {
    if !ring::push(call) {
        count(Counter::RingFull, call.count.into());
    }
}

#[inline(always)]
fn same_key(a: &CallKey, b: &CallKey) -> bool {
    type Words = [u64; size_of::<CallKey>() / 8];
    let (a, b): (&Words, &Words) = (bytemuck::must_cast_ref(a), bytemuck::must_cast_ref(b));
    a.iter()
        .zip(b)
        .fold(0, |difference, (a, b)| difference | (a ^ b))
        == 0
}
