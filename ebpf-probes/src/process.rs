//! Keeps the table of targets: follows fork, exec and exit.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{btf_tracepoint, map},
    maps::RingBuf,
    programs::BtfTracePointContext,
};
use bytemuck::Zeroable;
use kernspan_common::{
    context::Miss,
    process::{Facts, Process, ProcessId, Runtime},
    record::Counter,
};

use crate::{
    bpf, fold,
    maps::{PROCESSES, READERS, count, entry, offset, put},
    scope, subprocess, syscall,
    task::{Task, current_ids},
    thread::{THREADS, Thread},
};

/// [`Facts`], apart from the calls so that a flood of those cannot crowd them out. The agent also reads
/// `PROCESSES` from time to time, so one that finds no room is only late.
#[map]
static PROCESS_EVENTS: RingBuf = RingBuf::with_byte_size(1 << 18, 0);

const PF_FORKNOEXEC: u32 = 0x40;

static mut LAST_SERIAL: u64 = 0;

#[inline(always)]
pub fn announce(facts: &Facts) {
    if let Some(mut event) = PROCESS_EVENTS.reserve::<Facts>(0) {
        event.write(*facts);
        event.submit(0);
    }
}

/// Makes a target of the process whose first thread is `leader`.
#[inline(always)]
pub fn add(leader: Task, by_descent: u8) -> Result<&'static mut Process, Miss> {
    static BLANK: Process = bytemuck::zeroed();
    let facts = Facts {
        born: leader.field(offset!(task_start))?,
        cgroup: scope::cgroup_id(leader)?,
        global_pid: leader.field(offset!(task_tgid))?,
        pid: leader.id_for_agent()?,
        vpid: leader.own_id()?,
        by_descent,
        forked: (leader.field::<u32>(offset!(task_flags))? & PF_FORKNOEXEC != 0).into(),
        ..Facts::zeroed()
    };
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would take room on the stack"
    )]
    let inserted = PROCESSES.insert(facts.global_pid, &BLANK, BPF_NOEXIST.into());
    match entry(&PROCESSES, &facts.global_pid) {
        Some(process) => {
            if inserted.is_ok() {
                process.facts = facts;
                // Last, as other CPUs leave alone an entry that has no id.
                let id = ProcessId::first_of(bpf::fetch_add(&raw mut LAST_SERIAL, 1) + 1);
                bpf::swap((&raw mut process.facts.id).cast::<u64>(), id.bits());
            } else {
                process.facts.by_descent |= by_descent;
            }
            Ok(process)
        }
        None => {
            count(Counter::ProcessTableFull, 1);
            Err(Miss::TooLarge)
        }
    }
}

#[btf_tracepoint]
fn sched_process_fork(context: BtfTracePointContext) -> Result<(), Miss> {
    let (task, forker) = (Task(context.arg(1)), current_ids().0);
    if task.field::<u32>(offset!(task_tgid))? == forker {
        return Ok(());
    }
    let parent = entry(&PROCESSES, &forker);
    let by_descent = parent.as_ref().is_some_and(|p| p.facts.by_descent != 0);
    // `clone3` can start a child in another cgroup than its parent's.
    if !by_descent && !scope::covers(task)? {
        return Ok(());
    }
    let Some(parent) = parent else {
        announce(&add(task, 0)?.facts);
        return Ok(());
    };
    let child = add(task, parent.facts.by_descent)?;
    subprocess::lend(parent, child);
    // A forked interpreter runs on at once. Go's probes belong to one process, and its children only exec.
    if let Some(reader) = entry(&READERS, &parent.facts.id)
        && reader.runtime != Runtime::GO
    {
        child.program.route = parent.program.route;
        if !put(&READERS, &child.facts.id, reader) {
            aya_log_ebpf::debug!(
                &context,
                "process {} waits for the agent to give it a reader",
                child.facts.pid
            );
        }
    }
    announce(&child.facts);
    Ok(())
}

#[btf_tracepoint]
fn sched_process_exec(context: BtfTracePointContext) -> Result<(), Miss> {
    let Some(process) = entry(&PROCESSES, &current_ids().0) else {
        if scope::covers(Task::current())? {
            announce(&add(Task::current(), 0)?.facts);
        }
        return Ok(());
    };
    // The thread that called exec has taken the process's id; the tracepoint gives its old one.
    let old_tid: u32 = context.arg(1);
    if let Some(thread) = Thread::leave_call(old_tid) {
        syscall::measure(thread, bpf::now(), 0);
        fold::add(thread);
    }
    retire_thread(old_tid);
    retire(process.facts);
    process.facts = Facts {
        id: process.facts.id.after_exec(),
        forked: 0,
        habits: Zeroable::zeroed(),
        ..process.facts
    };
    process.program = Zeroable::zeroed();
    announce(&process.facts);
    Ok(())
}

#[btf_tracepoint]
fn sched_process_exit(_context: BtfTracePointContext) {
    let (global_pid, tid) = current_ids();
    retire_thread(tid);
    if let Some(process) = entry(&PROCESSES, &global_pid)
        && !Task::current().process_lives()
    {
        subprocess::give_back(process, true);
        remove(process.facts);
    }
}

#[inline(always)]
pub fn remove(facts: Facts) {
    // Threads that exit together may all see that none lives; one of them removes the entry.
    if PROCESSES.remove(facts.global_pid).is_ok() {
        retire(facts);
    }
}

#[inline(always)]
fn retire(facts: Facts) {
    let _ = READERS.remove(facts.id);
    announce(&Facts { gone: 1, ..facts });
}

#[inline(always)]
fn retire_thread(tid: u32) {
    Thread::leave_call(tid);
    if let Some(thread) = entry(&THREADS, &tid) {
        fold::flush(thread);
        let _ = THREADS.remove(tid);
    }
}
