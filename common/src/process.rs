//! The tables of traced processes. The kernel programs own [`Process`]; the agent owns [`Reader`].

use bytemuck::{Pod, Zeroable};

use crate::context::{go, python};

/// One program run by one process. Unlike a pid it is never reused, and an exec changes it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct ProcessId(u64);

impl ProcessId {
    #[inline(always)]
    pub fn first_of(serial: u64) -> Self {
        Self(serial << 32)
    }

    /// Known in advance, so that a command can be made ready before it starts.
    #[inline(always)]
    pub fn after_exec(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }
}

/// What the agent is told of a process, whenever any of it changes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Facts {
    pub id: ProcessId,
    /// When it was forked, on the boot clock.
    pub born: u64,
    /// Its pid in the kernel's first namespace, which keys the table.
    pub global_pid: u32,
    /// Its pid in the agent's namespace; 0 if it has none there.
    pub pid: u32,
    /// Its pid in its own namespace.
    pub vpid: u32,
    /// 1 if it was named, or descends from a process that was; 0 if it is traced for its cgroup alone.
    pub by_descent: u8,
    /// 1 once it has started a sampled Go span with no local parent: a server span, or any other.
    pub server_root: u8,
    pub other_root: u8,
    /// 1 once it has exited, or has been replaced by an exec.
    pub gone: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    pub facts: Facts,
    /// Sampled Go spans not yet ended. While there is none, a call needs no walk.
    pub open_spans: u64,
    pub route: python::Route,
}

/// A runtime, and the slot of its program among those that `sys_enter` can hand over to.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Runtime(pub u32);

impl Runtime {
    pub const GO: Self = Self(1);
    pub const PYTHON: Self = Self(2);
    pub const SLOTS: u32 = 3;
}

/// The slot of the program that follows a runtime's, once a call has a parent.
pub const BEGIN_CALL_SLOT: u32 = 0;

/// How to find the spans of one [`ProcessId`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Reader {
    pub runtime: Runtime,
    /// 1 while the probes on every start and end of a Go span, unsampled ones too, are attached.
    pub every_start_seen: u32,
    pub go: go::Layout,
    pub python: python::Layout,
}

/// The most cgroups that can be targets at once.
pub const MAX_CGROUPS: u32 = 32;
/// The most processes that can be targets at once.
pub const MAX_PROCESSES: u32 = 16_384;
