//! Which processes are targets: those that the agent names, those in its cgroups, or all that it can see.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::{btf_tracepoint, map},
    maps::HashMap,
    programs::BtfTracePointContext,
};
use kernspan_common::{
    context::Miss,
    memory::Memory,
    process::{MAX_PROCESSES, Process},
    scope::{MAX_CGROUPS, Order},
};

use crate::{
    bpf::Kernel,
    maps::{PROCESSES, READERS, entry, offset, switches},
    process::{add, announce, remove},
    task::{Task, current_ids},
};

/// For the next `survey`, by pid in the agent's namespace.
#[map]
static ORDERS: HashMap<u32, Order> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

/// The ids of the target cgroups, with room for the old beside the new.
#[map]
static CGROUPS: HashMap<u64, u8> = HashMap::with_max_entries(2 * MAX_CGROUPS, 0);

/// The agent's global pid. Exported for the reason that its namespace is.
#[unsafe(no_mangle)]
static mut AGENT_PID: u64 = 0;

const PF_KTHREAD: u32 = 0x20_0000;
/// How far below a target cgroup a process is found.
const CGROUP_DEPTH: u32 = 64;

/// An iterator over the tasks of the agent's pid namespace, which runs in the agent's own thread. It carries out
/// the agent's orders, and catches whatever the hooks have missed.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn survey(context: &[u64; 2]) -> i32 {
    // `struct bpf_iter__task` is the iterator's state, then the task; after the last task that is null.
    if context[1] != 0 {
        let _ = survey_task(Task(context[1]));
    }
    0
}

#[inline(always)]
fn survey_task(task: Task) -> Result<(), Miss> {
    let global_pid: u32 = task.field(offset!(task_tgid))?;
    if task.field::<u32>(offset!(task_pid))? != global_pid {
        return Ok(());
    }
    if global_pid == current_ids().0 {
        // SAFETY: only the agent's threads write it, always with the same value.
        unsafe { AGENT_PID = global_pid.into() };
        return task.note_as_agent();
    }
    let order = entry(&ORDERS, &task.id_for_agent()?).map_or(Order::NONE, |order| *order);
    let mut by_descent = order == Order::ADOPT;
    if let Some(process) = settled(global_pid) {
        if process.facts.born != task.field::<u64>(offset!(task_start))? {
            // Its exit was missed, and its pid has been reused.
            remove(process.facts);
        } else if order == Order::RENEW {
            by_descent = process.facts.by_descent != 0;
            remove(process.facts);
        } else if order != Order::NONE {
            process.facts.by_descent = by_descent.into();
        }
    }
    let process = review(task, by_descent)?;
    if entry(&READERS, &process.facts.id).is_none() {
        let memory = task.field(offset!(task_memory))?;
        process.facts.code_pages = Kernel.at(memory, offset!(memory_code_pages))?;
    }
    Ok(())
}

/// It fires after the move, and for v1 hierarchies too, so the task is asked where it now is.
#[btf_tracepoint]
fn cgroup_attach_task(context: BtfTracePointContext) -> Result<(), Miss> {
    let leader = Task(context.arg(2)).field(offset!(task_leader))?;
    review(Task(leader), false).map(drop)
}

/// Adds the process to the table, or takes it out, as the scope has it now.
#[inline(always)]
fn review(leader: Task, by_descent: bool) -> Result<&'static mut Process, Miss> {
    let known = settled(leader.field(offset!(task_tgid))?);
    let by_descent = by_descent || known.as_ref().is_some_and(|p| p.facts.by_descent != 0);
    let belongs = (by_descent || covers(leader)?) && leader.process_lives();
    let process = match known {
        Some(process) => process,
        None if belongs => {
            let process = add(leader, by_descent.into())?;
            announce(&process.facts);
            process
        }
        None => return Err(Miss::NoSpan),
    };
    // Asked again, as a process that exited before it was added has had its hook.
    if !belongs || !leader.process_lives() {
        remove(process.facts);
        return Err(Miss::NoSpan);
    }
    let cgroup = cgroup_id(leader)?;
    if process.facts.cgroup != cgroup {
        process.facts.cgroup = cgroup;
        announce(&process.facts);
    }
    Ok(process)
}

/// The process's entry, unless another CPU is still filling it in.
#[inline(always)]
fn settled(global_pid: u32) -> Option<&'static mut Process> {
    entry(&PROCESSES, &global_pid).filter(|process| process.facts.id.bits() != 0)
}

/// Whether the process is a target whatever its descent.
#[inline(always)]
pub fn covers(leader: Task) -> Result<bool, Miss> {
    let switches = switches();
    // SAFETY: set before any switch is.
    let agent = unsafe { AGENT_PID };
    if switches.all | switches.cgroups == 0
        || leader.field::<u32>(offset!(task_flags))? & PF_KTHREAD != 0
        || u64::from(leader.field::<u32>(offset!(task_tgid))?) == agent
    {
        return Ok(false);
    }
    if switches.all != 0 && leader.id_for_agent()? != 0 {
        return Ok(true);
    }
    Ok(switches.cgroups != 0 && is_under_target(cgroup(leader)?))
}

#[inline(always)]
fn is_under_target(cgroup: u64) -> bool {
    let mut walk = [cgroup, 0];
    Kernel.repeat(CGROUP_DEPTH, &mut walk, |[cgroup, found], _| {
        *found = id_of(*cgroup)
            .is_ok_and(|id| entry(&CGROUPS, &id).is_some())
            .into();
        // This points to the parent's `self`, which is a cgroup's first member.
        *cgroup = Kernel.at(*cgroup, offset!(cgroup_parent)).unwrap_or(0);
        *found == 0 && *cgroup != 0
    });
    walk[1] != 0
}

#[inline(always)]
pub fn cgroup_id(task: Task) -> Result<u64, Miss> {
    id_of(cgroup(task)?)
}

/// The task's cgroup in the v2 hierarchy.
#[inline(always)]
fn cgroup(task: Task) -> Result<u64, Miss> {
    Kernel.at(task.field(offset!(task_cgroups))?, offset!(cgroups_v2))
}

#[inline(always)]
fn id_of(cgroup: u64) -> Result<u64, Miss> {
    Kernel.at(Kernel.at(cgroup, offset!(cgroup_node))?, offset!(node_id))
}
