//! A kernel `task_struct`, and its ids in each namespace that matters.

use aya_ebpf::helpers::generated::{bpf_get_current_pid_tgid, bpf_get_current_task};
use kernspan_common::{context::Miss, memory::Memory};

use crate::{bpf::Kernel, maps::offset};

/// The agent's pid namespace: its depth and its address. Exported so that the compiler does not split it, which
/// would give BTF that Linux 6.1 refuses.
#[unsafe(no_mangle)]
static mut AGENT_NAMESPACE: [u64; 2] = [0; 2];

/// The global process id and thread id of the current task.
#[inline(always)]
pub fn current_ids() -> (u32, u32) {
    // SAFETY: takes no argument.
    let ids = unsafe { bpf_get_current_pid_tgid() };
    ((ids >> 32) as u32, ids as u32)
}

#[derive(Clone, Copy)]
pub struct Task(pub u64);

/// `struct upid`: a task's id in one namespace.
struct Upid {
    number: u32,
    namespace: u64,
}

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: takes no argument.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn field<T: bytemuck::Pod>(self, offset: u32) -> Result<T, Miss> {
        Kernel.at(self.0, offset)
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> Result<u64, Miss> {
        self.field(offset!(task_thread_pointer))
    }

    /// Whether its present call came through the 32-bit entry.
    #[inline(always)]
    pub fn in_i386_call(self) -> Result<bool, Miss> {
        const TS_COMPAT: u32 = 2;
        Ok(self.field::<u32>(offset!(task_status))? & TS_COMPAT != 0)
    }

    /// Whether any thread of its process has yet to exit.
    #[inline(always)]
    pub fn process_lives(self) -> bool {
        let live = self
            .field(offset!(task_signal))
            .and_then(|signal| Kernel.at::<u32>(signal, offset!(signal_live)));
        live != Ok(0)
    }

    /// Takes this task's namespace to be the agent's.
    #[inline(always)]
    pub fn note_as_agent(self) -> Result<(), Miss> {
        let level = self.level()?;
        let namespace = [level, self.upid(level)?.namespace];
        // SAFETY: only the agent's thread writes it, always with the same value.
        unsafe { AGENT_NAMESPACE = namespace };
        Ok(())
    }

    /// Its id as the agent sees it; 0 if the agent cannot. `bpf_get_ns_current_pid_tgid` would fail for a task in
    /// a namespace below the agent's.
    #[inline(always)]
    pub fn id_for_agent(self) -> Result<u32, Miss> {
        // SAFETY: set before any process is a target.
        let [level, namespace] = unsafe { AGENT_NAMESPACE };
        if self.level()? < level {
            return Ok(0);
        }
        let upid = self.upid(level)?;
        Ok(if upid.namespace == namespace {
            upid.number
        } else {
            0
        })
    }

    #[inline(always)]
    pub fn own_id(self) -> Result<u32, Miss> {
        Ok(self.upid(self.level()?)?.number)
    }

    #[inline(always)]
    fn level(self) -> Result<u64, Miss> {
        Kernel
            .at::<u32>(self.field(offset!(task_thread_pid))?, offset!(pid_level))
            .map(u64::from)
    }

    #[inline(always)]
    fn upid(self, level: u64) -> Result<Upid, Miss> {
        let pid: u64 = self.field(offset!(task_thread_pid))?;
        let [number, namespace] =
            Kernel.at::<[u64; 2]>(pid.wrapping_add(level << 4), offset!(pid_numbers))?;
        Ok(Upid {
            number: number as u32,
            namespace,
        })
    }
}
