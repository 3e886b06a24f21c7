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

    /// Belongs to no process, as serials start at 1. It names a set of Go probes, and keys the reader that waits for
    /// the first of them to fire.
    #[inline(always)]
    pub fn of_probes(number: u32) -> Self {
        Self(number.into())
    }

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
    /// 0 if it is traced for its cgroup alone, and so only while it stays there; else 1.
    pub by_descent: u8,
    /// 1 from a fork until an exec.
    pub forked: u8,
    /// 1 once it has exited, or has been replaced by an exec.
    pub gone: u8,
    pub _padding: u8,
    pub go: GoHabits,
}

/// What a Go process's spans have shown of its need for the probes on every start.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct GoHabits {
    /// Grows with each sampled span whose local root is no server span.
    pub other_spans: u32,
    /// 1 once it has started a sampled server span with no local parent.
    pub server_root: u16,
    /// 1 once an unsampled span has ended on a goroutine that had a sampled one open.
    pub mixes_sampling: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Process {
    pub facts: Facts,
    /// Sampled Go spans not yet ended. While there is none, a call needs no walk.
    pub open_spans: u64,
    /// 1 once its reader is known to be Go's, which spares the calls made outside spans a lookup.
    pub runs_go: u64,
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
    pub arming: go::Arming,
    pub _padding: [u8; 3],
    /// The number of the Go probes that serve it. Others may stay on for a moment after an exec.
    pub probes: u32,
    pub go: go::Layout,
    pub python: python::Layout,
}

/// The most cgroups that can be targets at once.
pub const MAX_CGROUPS: u32 = 32;
/// The most processes that can be targets at once.
pub const MAX_PROCESSES: u32 = 16_384;
