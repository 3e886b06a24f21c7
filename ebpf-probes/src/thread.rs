//! The state of each thread that has made a call under a sampled span, or on a socket whose owner is followed.

use aya_ebpf::{bindings::BPF_F_NO_PREALLOC, macros::map, maps::HashMap};
use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    connection::Worker,
    context::{Attribution, Miss, Parent, Witness},
    process::ProcessId,
    record::{Call, Counter, Proviso},
    shape::Shape,
};

use crate::{
    bpf::{self, User},
    go,
    maps::{count, entry, put},
    socket::Stream,
    subprocess,
    task::{Task, current_ids},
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
    /// 1 if its process had lent a span to a subprocess when the call began.
    pub has_loans: u8,
    /// 1 if the call is a connection's owner's only if it moves the rest of a reply, or of a write.
    pub moves_rest: u8,
    /// 1 if any bytes that the call reads may be the next request's.
    pub reads_ahead: u8,
    /// 1 once it has run an event loop.
    pub runs_loop: u8,
    pub shape: Shape,
    /// The key of the connection that waits for the call's outcome; else 0.
    pub connection: u64,
    pub worker: Worker,
    /// The socket of a call that goes to `connection_enter`.
    pub stream: Stream,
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
    pub fn current_or_new() -> Result<&'static mut Self, Miss> {
        static BLANK: Thread = bytemuck::zeroed();
        let tid = current_ids().1;
        let thread = entry(&THREADS, &tid).or_else(|| {
            put(&THREADS, &tid, &BLANK);
            entry(&THREADS, &tid)
        });
        thread.ok_or_else(|| {
            count(Counter::ThreadTableFull, 1);
            Miss::NoSpan
        })
    }

    /// Notes the parent of the call that is being entered, for `begin_call`.
    #[inline(always)]
    pub fn set_parent(
        &mut self,
        (process, parent): (ProcessId, &Parent),
        attribution: Attribution,
        terms: (Proviso, u64),
    ) {
        self.call.key.parent = *parent;
        self.set_terms(process, attribution, terms);
    }

    /// The same, for a parent that is in place.
    #[inline(always)]
    pub fn set_terms(
        &mut self,
        process: ProcessId,
        attribution: Attribution,
        (proviso, batch): (Proviso, u64),
    ) {
        if self.call.key.process != process {
            self.call.tid = Task::current().id_for_agent().unwrap_or(0);
        }
        let key = &mut self.call.key;
        (key.process, key.attribution) = (process, attribution as u8);
        (key.proviso, key.batch, key.subprocess) = (proviso, batch, Zeroable::zeroed());
        (self.connection, self.reads_ahead) = (0, 0);
    }

    #[inline(always)]
    pub fn enter_call(&mut self, tid: u32) {
        self.in_call = 1;
        bpf::fetch_add(slot(tid), 1);
    }

    /// Whether the parent is open at the end of the system call, where that matters and is in doubt.
    #[inline(always)]
    pub fn parent_lasted(&mut self) -> bool {
        let key = &self.call.key;
        if key.attribution != Attribution::Context as u8 {
            return key.attribution != Attribution::Inherited as u8 || self.parent_is_open();
        }
        let lasted = self.witness.holds_while_kept(&User);
        if lasted && self.has_loans != 0 {
            subprocess::seen_open(key);
        }
        lasted
    }

    /// Whether the parent is open, at any time after the call. A loan's verdict has the last word.
    #[inline(always)]
    pub fn parent_is_open(&mut self) -> bool {
        let key = &mut self.call.key;
        match key.proviso {
            Proviso::NONE => self.witness.holds(&User),
            Proviso::LOAN => subprocess::date_call(key),
            Proviso::EXIT => subprocess::listener_may_go_on(),
            proviso => go::is_open((key.process, &key.parent), (proviso, key.batch)),
        }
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
