//! A process that is started in a span borrows that span for as long as it is open.
//!
//! The end of a Go span is seen by a probe. For any other there is a loan, which the lender's own calls find still
//! open, or ended: a program cannot read another process's memory. Each time that it is found open, the calls that
//! the borrowers have finished so far are confirmed.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::{btf_tracepoint, map},
    maps::HashMap,
    programs::BtfTracePointContext,
};
use kernspan_common::{
    context::{Attribution, Miss, Parent, Witness},
    memory::Memory,
    process::{Borrowed, Process, ProcessId},
    record::{CallKey, Counter, Proviso, Subprocess, Verdict},
    shape::Role,
};

use crate::{
    bpf::{self, User},
    maps::{PROCESSES, READERS, count, entry, for_each},
    ring, syscall,
    task::current_ids,
    thread::Thread,
};

const MAX_LOANS: u32 = 4096;
const LOANS_PER_LENDER: usize = 256;
/// A batch, in a loan's `progress`.
const BATCH: u64 = 1 << 32;

/// A lender, and the id of its span.
#[repr(C)]
struct Key(ProcessId, u64);

#[repr(C)]
struct Loan {
    parent: Parent,
    witness: Witness,
    /// The present batch, and in the low half how many calls it has.
    progress: u64,
}

#[map]
static LOANS: HashMap<Key, Loan> = HashMap::with_max_entries(MAX_LOANS, BPF_F_NO_PREALLOC);

/// The ids of the spans that each process has lent, and zeros. Its threads go through them all at once.
#[map]
static LENDERS: HashMap<ProcessId, [u64; LOANS_PER_LENDER]> =
    HashMap::with_max_entries(1024, BPF_F_NO_PREALLOC);

/// At a fork. If the call that forks has a parent, so has the child.
#[inline(always)]
pub fn lend(forker: &mut Process, child: &mut Process) {
    let Some(thread) = Thread::in_traced_call(current_ids().1) else {
        return;
    };
    let call = &thread.call.key;
    let mut proviso = call.proviso;
    if call.attribution == Attribution::Context as u8 {
        if !make_loan(forker, thread) {
            return count(Counter::OwnerTableFull, 1);
        }
        proviso = Proviso::LOAN;
    }
    child.borrowed = Borrowed {
        lender: call.process,
        parent: call.parent,
        batch: call.batch,
        proviso,
        second_hand: (call.subprocess.pid != 0).into(),
        _padding: [0; 6],
    };
    child.facts.borrows_span = 1;
}

#[inline(always)]
fn make_loan(lender: &mut Process, thread: &Thread) -> bool {
    let parent = thread.call.key.parent;
    let key = Key(lender.facts.id, parent.span_id);
    let loan = Loan {
        parent,
        witness: thread.witness,
        progress: 0,
    };
    if LOANS.insert(&key, &loan, BPF_NOEXIST.into()).is_err() {
        return entry(&LOANS, &key).is_some();
    }
    static BLANK: [u64; LOANS_PER_LENDER] = [0; LOANS_PER_LENDER];
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would take room on the stack"
    )]
    let _ = LENDERS.insert(key.0, &BLANK, BPF_NOEXIST.into());

    bpf::fetch_add(&mut lender.program.loans, 1);
    let mut placed = 0u64;
    if let Some(spans) = entry(&LENDERS, &key.0) {
        User.repeat(LOANS_PER_LENDER as u32, &mut placed, |placed, index| {
            let slot = &mut spans[index as usize % LOANS_PER_LENDER];
            *placed = (bpf::compare_and_swap(slot, 0, key.1) == 0).into();
            *placed == 0
        });
    }
    if placed == 0 {
        end_loan(lender, &key);
    }
    placed != 0
}

#[btf_tracepoint]
fn subprocess_enter(context: BtfTracePointContext) {
    syscall::begin(&context, find_parent(&context));
}

#[inline(always)]
fn find_parent(context: &BtfTracePointContext) -> Result<(), Miss> {
    let Process {
        facts, borrowed, ..
    } = entry(&PROCESSES, &current_ids().0).ok_or(Miss::NoSpan)?;
    // Until its exec it is a copy of the lender, and may be a worker for any request.
    if facts.forked != 0
        && borrowed.second_hand == 0
        && syscall::entering(context).role != Role::EXEC
    {
        return Err(Miss::NoSpan);
    }
    let thread = Thread::current_or_new()?;
    let terms = (borrowed.proviso, borrowed.batch);
    thread.set_parent(
        (borrowed.lender, &borrowed.parent),
        Attribution::Inherited,
        terms,
    );
    thread.call.key.subprocess = Subprocess {
        pid: facts.pid,
        vpid: facts.vpid,
    };
    if !thread.parent_is_open() {
        borrowed.parent.span_id = 0;
        return Err(Miss::NoSpan);
    }
    Ok(())
}

/// Puts a borrower's call in the present batch, and says whether the loan lasts.
#[inline(always)]
pub fn date_call(call: &mut CallKey) -> bool {
    let Some(loan) = entry(&LOANS, &Key(call.process, call.parent.span_id)) else {
        return false;
    };
    call.batch = bpf::fetch_add(&mut loan.progress, 1) / BATCH;
    true
}

/// The lender has finished a call under this parent, which is open.
#[inline(always)]
pub fn seen_open(call: &CallKey) {
    if let Some(loan) = entry(&LOANS, &Key(call.process, call.parent.span_id)) {
        confirm_if_open(call.process, loan);
    }
}

/// At each call of a lender.
#[inline(always)]
pub fn review_loans(lender: &mut Process) {
    let id = lender.facts.id;
    let Some(spans) = entry(&LENDERS, &id) else {
        return;
    };
    let mut left = lender.program.loans;
    User.repeat(LOANS_PER_LENDER as u32, &mut left, |left, index| {
        let slot = &mut spans[index as usize % LOANS_PER_LENDER];
        let key = Key(id, bpf::load(slot));
        if key.1 != 0
            && let Some(loan) = entry(&LOANS, &key)
        {
            *left = left.saturating_sub(1);
            if !confirm_if_open(id, loan) && bpf::compare_and_swap(slot, key.1, 0) == key.1 {
                let batch = (Proviso::LOAN, loan.progress / BATCH);
                ring::push_verdict(&Verdict::on((id, &loan.parent), batch, false));
                end_loan(lender, &key);
            }
        }
        *left != 0
    });
}

/// The batch is closed only if no call has joined it since before the span was looked at.
#[inline(always)]
fn confirm_if_open(lender: ProcessId, loan: &mut Loan) -> bool {
    let progress = bpf::load(&loan.progress);
    let (batch, open) = (progress / BATCH, loan.witness.holds(&User));
    if open
        && !progress.is_multiple_of(BATCH)
        && bpf::compare_and_swap(
            &mut loan.progress,
            progress,
            (batch + 1).wrapping_mul(BATCH),
        ) == progress
    {
        ring::push_verdict(&Verdict::on(
            (lender, &loan.parent),
            (Proviso::LOAN, batch),
            true,
        ));
    }
    open
}

#[inline(always)]
fn end_loan(lender: &mut Process, key: &Key) {
    let _ = LOANS.remove(key);
    bpf::fetch_add(&mut lender.program.loans, 1u64.wrapping_neg());
}

/// Removes the loans of processes that are gone.
#[inline(always)]
pub fn sweep() {
    extern "C" fn sweep_loan(_map: *mut c_void, key: &Key, _loan: &mut Loan) -> u64 {
        if entry(&READERS, &key.0).is_none() {
            let _ = LOANS.remove(key);
        }
        0
    }
    extern "C" fn sweep_lender(
        _map: *mut c_void,
        lender: &ProcessId,
        _spans: &mut [u64; LOANS_PER_LENDER],
    ) -> u64 {
        if entry(&READERS, lender).is_none() {
            let _ = LENDERS.remove(lender);
            bpf::swap(&raw mut LENDER_GONE, 1);
        }
        0
    }
    static mut LENDER_GONE: u64 = 0;
    for_each(&LENDERS, sweep_lender);
    if bpf::swap(&raw mut LENDER_GONE, 0) != 0 {
        for_each(&LOANS, sweep_loan);
    }
}
