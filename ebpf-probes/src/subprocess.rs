//! A process that is started in a span borrows that span for as long as it is open.
//!
//! The end of a Go span is seen by a probe. For any other there is a loan, which the lender's own calls find still
//! open, or ended: a program cannot read another process's memory. Each time that it is found open, the calls that
//! the borrowers have finished so far are confirmed.
//!
//! A borrower that reads from a pipe or socket may be a helper that any request gives work to. From then on, its
//! calls and its descendants' count only if it exits within the span.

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
    go,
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
    let borrowed = &mut child.borrowed;
    if call.subprocess.pid != 0 {
        *borrowed = forker.borrowed;
        borrowed.second_hand = 1;
    } else {
        (borrowed.proviso, borrowed.batch) = (call.proviso, call.batch);
        if call.attribution == Attribution::Context as u8 {
            if !make_loan(forker, thread) {
                return count(Counter::OwnerTableFull, 1);
            }
            borrowed.proviso = Proviso::LOAN;
        }
        (borrowed.lender, borrowed.parent) = (call.process, call.parent);
    }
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
    let process = entry(&PROCESSES, &current_ids().0).ok_or(Miss::NoSpan)?;
    let (facts, borrowed, role) = (
        &process.facts,
        &mut process.borrowed,
        syscall::entering(context).role,
    );
    // Until its exec it is a copy of the lender, and may be a worker for any request.
    if facts.forked != 0 && borrowed.second_hand == 0 && role != Role::EXEC {
        return Err(Miss::NoSpan);
    }
    if !lasts(borrowed) {
        give_back(process, false);
        return Err(Miss::NoSpan);
    }
    if borrowed.listener == 0
        && role == Role::RECEIVE
        && syscall::endpoint(context).is_ok_and(|file| file.is_channel())
    {
        (borrowed.listener, borrowed.listener_pid) = (facts.id.serial(), facts.global_pid);
    }
    let terms = match borrowed.listener {
        0 => (borrowed.proviso, borrowed.batch),
        listener => (Proviso::EXIT, listener.into()),
    };
    let thread = Thread::current_or_new()?;
    thread.set_parent(
        (borrowed.lender, &borrowed.parent),
        Attribution::Inherited,
        terms,
    );
    thread.call.key.subprocess = Subprocess {
        pid: facts.pid,
        vpid: facts.vpid,
    };
    Ok(())
}

/// Whether the span is open, as far as is known, and its listener has yet to be judged.
#[inline(always)]
fn lasts(borrowed: &Borrowed) -> bool {
    let open = match borrowed.proviso {
        Proviso::LOAN => entry(&LOANS, &Key(borrowed.lender, borrowed.parent.span_id)).is_some(),
        proviso => go::is_open(
            (borrowed.lender, &borrowed.parent),
            (proviso, borrowed.batch),
        ),
    };
    open && (borrowed.listener == 0
        || entry(&PROCESSES, &borrowed.listener_pid)
            .is_some_and(|listener| listener.facts.id.serial() == borrowed.listener))
}

/// The same for the current process, at the end of a call.
#[inline(always)]
pub fn listener_may_go_on() -> bool {
    entry(&PROCESSES, &current_ids().0).is_some_and(|process| lasts(&process.borrowed))
}

/// The process has exited, or has found its span ended.
#[inline(always)]
pub fn give_back(process: &mut Process, exited: bool) {
    let borrowed = &mut process.borrowed;
    if borrowed.parent.span_id != 0 && borrowed.listener == process.facts.id.serial() {
        let span = (borrowed.lender, &borrowed.parent);
        let batch = if borrowed.proviso == Proviso::LOAN {
            join_batch(span)
        } else {
            Some(borrowed.batch)
        };
        let verdict = Verdict::on(
            span,
            (Proviso::EXIT, borrowed.listener.into()),
            exited && lasts(borrowed),
        );
        ring::push_verdict(&verdict.then((borrowed.proviso, batch.unwrap_or(0))));
    }
    borrowed.parent.span_id = 0;
}

/// Puts a borrower's call in the present batch, and says whether the loan lasts.
#[inline(always)]
pub fn date_call(call: &mut CallKey) -> bool {
    join_batch((call.process, &call.parent))
        .map(|batch| call.batch = batch)
        .is_some()
}

#[inline(always)]
fn join_batch((lender, span): (ProcessId, &Parent)) -> Option<u64> {
    let loan = entry(&LOANS, &Key(lender, span.span_id))?;
    Some(bpf::fetch_add(&mut loan.progress, 1) / BATCH)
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
