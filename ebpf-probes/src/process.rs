//! Keeps the table of targets: adopts the processes that the agent names, and follows fork, exec and exit.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::{btf_tracepoint, map},
    maps::{CgroupArray, HashMap, RingBuf},
    programs::BtfTracePointContext,
};
use bytemuck::Zeroable;
use kernspan_common::{
    context::Miss,
    memory::Memory,
    process::{Facts, MAX_CGROUPS, MAX_PROCESSES, Process, ProcessId, Runtime},
    record::Counter,
};

use crate::{
    bpf::{self, Kernel},
    fold,
    maps::{PROCESSES, READERS, count, entry, offset, put, setting},
    subprocess, syscall,
    task::{Task, current_ids},
    thread::{THREADS, Thread},
};

/// [`Facts`], apart from the calls so that a flood of those cannot crowd them out. The agent also reads
/// `PROCESSES` from time to time, so one that finds no room is only late.
#[map]
static PROCESS_EVENTS: RingBuf = RingBuf::with_byte_size(1 << 18, 0);

/// The pids, in the agent's namespace, for `adopt` to make targets of; each with its `by_descent`.
#[map]
static WANTED: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

#[map]
static CGROUPS: CgroupArray = CgroupArray::with_max_entries(MAX_CGROUPS, 0);

#[unsafe(no_mangle)]
static CGROUP_COUNT: u32 = 0;

/// 1 if every process in the agent's pid namespace is a target.
#[unsafe(no_mangle)]
static TRACING_ALL: u32 = 0;

const PF_FORKNOEXEC: u32 = 0x40;
const PF_KTHREAD: u32 = 0x20_0000;

static mut LAST_SERIAL: u64 = 0;

#[inline(always)]
pub fn announce(facts: &Facts) {
    if let Some(mut event) = PROCESS_EVENTS.reserve::<Facts>(0) {
        event.write(*facts);
        event.submit(0);
    }
}

/// An iterator over tasks, which runs in the agent's own thread.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn adopt(context: &[u64; 2]) -> i32 {
    // `struct bpf_iter__task` is the iterator's state, then the task; after the last task that is null.
    if context[1] != 0 {
        let _ = adopt_if_wanted(Task(context[1]));
    }
    0
}

#[inline(always)]
fn adopt_if_wanted(task: Task) -> Result<(), Miss> {
    let global_pid: u32 = task.field(offset!(task_tgid))?;
    if task.field::<u32>(offset!(task_pid))? != global_pid
        || task.field::<u32>(offset!(task_flags))? & PF_KTHREAD != 0
    {
        return Ok(());
    }
    Task::current().note_as_agent()?;
    let Some(&mut by_descent) = entry(&WANTED, &task.id_for_agent()?) else {
        return Ok(());
    };
    match entry(&PROCESSES, &global_pid) {
        Some(process) => process.facts.by_descent |= by_descent,
        None if task.process_lives() => announce(&add(task, by_descent)?.facts),
        None => {}
    }
    Ok(())
}

/// Makes a target of the process whose first thread is `leader`.
#[inline(always)]
fn add(leader: Task, by_descent: u8) -> Result<&'static mut Process, Miss> {
    static BLANK: Process = bytemuck::zeroed();
    let facts = Facts {
        id: ProcessId::first_of(bpf::fetch_add(&raw mut LAST_SERIAL, 1) + 1),
        born: leader.field(offset!(task_start))?,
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
    let Some(parent) = entry(&PROCESSES, &current_ids().0) else {
        return Ok(());
    };
    let task = Task(context.arg(1));
    if task.field::<u32>(offset!(task_tgid))? == parent.facts.global_pid {
        return Ok(());
    }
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
        if setting(&TRACING_ALL) != 0 && Task::current().id_for_agent()? != 0 {
            announce(&add(Task::current(), 1)?.facts);
        } else if in_target_cgroup() {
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
        let facts = process.facts;
        // Threads that exit together may all see that none lives; one of them removes the entry.
        if PROCESSES.remove(global_pid).is_ok() {
            retire(facts);
        }
    }
}

#[inline(always)]
fn in_target_cgroup() -> bool {
    let mut found = 0u64;
    Kernel.repeat(setting(&CGROUP_COUNT), &mut found, |found, index| {
        *found = (CGROUPS.current_task_under_cgroup(index) == Ok(true)).into();
        *found == 0
    });
    found != 0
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
