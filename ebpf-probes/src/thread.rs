//! The state of each thread that has made a call under a sampled span.

use aya_ebpf::{bindings::BPF_F_NO_PREALLOC, macros::map, maps::HashMap};
use bytemuck::{Pod, Zeroable};
use kernspan_common::{context::Witness, record::Call, shape::Shape};

use crate::{
    bpf,
    maps::{entry, put},
};

/// By global thread id.
#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);

const SLOTS: usize = 1024;

/// How many threads are in a traced call, by the low bits of their ids; a cache line each. Nearly every call on the
/// host finds 0 here, and needs no lookup in `THREADS`.
#[unsafe(no_mangle)]
static mut IN_CALL: [[u64; 8]; SLOTS] = [[0; 8]; SLOTS];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Thread {
    /// 1 from the entry of a call that has a parent until its exit.
    in_call: u32,
    pub shape: Shape,
    pub arguments: [u64; 8],
    pub witness: Witness,
    /// The span under which an event loop last read, until the end of that turn of the loop; else 0.
    pub callback_span: u64,
    pub call: Call,
    /// The key of the last call written, and the totals of the repeats since.
    pub fold: Call,
    /// Held while `fold` is in use, as the sweep runs on other CPUs.
    pub fold_lock: u64,
}

impl Thread {
    #[inline(always)]
    pub fn get_or_create(tid: u32) -> Option<&'static mut Self> {
        static BLANK: Thread = bytemuck::zeroed();
        entry(&THREADS, &tid).or_else(|| {
            put(&THREADS, &tid, &BLANK);
            entry(&THREADS, &tid)
        })
    }

    #[inline(always)]
    pub fn enter_call(&mut self, tid: u32) {
        self.in_call = 1;
        bpf::fetch_add(slot(tid), 1);
    }

    /// The thread, if it was in a traced call; it no longer is.
    #[inline(always)]
    pub fn leave_call(tid: u32) -> Option<&'static mut Self> {
        let thread = Self::in_traced_call(tid)?;
        thread.in_call = 0;
        bpf::fetch_add(slot(tid), 1u64.wrapping_neg());
        Some(thread)
    }

    #[inline(always)]
    pub fn in_traced_call(tid: u32) -> Option<&'static mut Self> {
        if bpf::load(slot(tid)) == 0 {
            return None;
        }
        entry(&THREADS, &tid).filter(|thread| thread.in_call != 0)
    }

    #[inline(always)]
    pub fn argument(&self, index: u8) -> u64 {
        self.arguments[usize::from(index & 7)]
    }
}

#[inline(always)]
fn slot(tid: u32) -> *mut u64 {
    (&raw mut IN_CALL)
        .cast::<[u64; 8]>()
        .wrapping_add(tid as usize % SLOTS)
        .cast()
}
