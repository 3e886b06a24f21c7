//! The tables of traced processes. The kernel programs own [`Process`]; the agent owns [`Reader`].

use bytemuck::{Pod, Zeroable};

use crate::{
    context::{Parent, go, python},
    record::Proviso,
};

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

    /// The same for all programs of one process.
    #[inline(always)]
    pub fn serial(self) -> u32 {
        (self.0 >> 32) as u32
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
    /// The id of its cgroup in the v2 hierarchy.
    pub cgroup: u64,
    /// How much code it had mapped at the last survey without a reader. A runtime that is loaded late adds to it.
    pub code_pages: u64,
    /// Its pid in the kernel's first namespace, which keys the table.
    pub global_pid: u32,
    /// Its pid in the agent's namespace; 0 if it has none there.
    pub pid: u32,
    /// Its pid in its own namespace.
    pub vpid: u32,
    /// 1 if it was named, or descends from one that was. Any other is a target only while the scope covers it.
    pub by_descent: u8,
    /// 1 from a fork until an exec.
    pub forked: u8,
    /// 1 once it has exited, or has been replaced by an exec.
    pub gone: u8,
    /// 1 if it was started in a span, under which it is traced unless it has an SDK.
    pub borrows_span: u8,
    pub habits: Habits,
}

/// What a program has shown of its need for probes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Habits {
    pub go: GoHabits,
    pub python: PythonHabits,
}

/// Counts that say which probes are worth their cost. They wrap, and may miss a step.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PythonHabits {
    /// Runs of the probe on `ContextVar.set`.
    pub sets: u32,
    /// Responses written outside any span that the probe explained, sampled or not.
    pub explained: u32,
    /// Such responses that it did not explain. The first sign of being a server counts as one.
    pub unexplained: u32,
    /// The event loops that it has made, up to [`Self::COUNTED_LOOPS`].
    pub loops: u32,
}

impl PythonHabits {
    /// The agent is told at each multiple of this many runs.
    pub const SETS_PER_REVIEW: u32 = 8192;
    /// Some clients make one for each wait.
    pub const COUNTED_LOOPS: u32 = 8;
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
    pub program: Program,
    pub borrowed: Borrowed,
}

/// What the kernel programs know of the program that a process runs. An exec clears it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Program {
    /// Go's sampled spans, heirs and responses that are not yet over. While there is none, a call needs no walk.
    pub open_spans: u64,
    /// 1 once its reader is known to be Go's, which spares the calls made outside spans a lookup.
    pub runs_go: u64,
    /// The spans that it has lent to subprocesses, and has yet to see ended.
    pub loans: u64,
    pub go: go::Shared,
    pub route: python::Route,
}

/// The span in which a process was started, and the terms of the call that started it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Borrowed {
    pub lender: ProcessId,
    /// Its span id is 0 if there is none, or once it has been seen to end.
    pub parent: Parent,
    pub batch: u64,
    /// The serial and the global pid of the first in its line to read from a pipe or socket; else zeros.
    pub listener: u32,
    pub listener_pid: u32,
    pub proviso: Proviso,
    /// 1 if a subprocess forked it, so that it is no copy of the lender even before an exec.
    pub second_hand: u8,
    pub _padding: [u8; 6],
}

/// A runtime, and the slot of its program among those that `sys_enter` can hand over to.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Runtime(pub u32);

impl Runtime {
    pub const GO: Self = Self(1);
    pub const PYTHON: Self = Self(2);
}

/// The slot of the program that follows a runtime's, once a call has a parent.
pub const BEGIN_CALL_SLOT: u32 = 0;
/// The slot of the program that comes between the two for a call on a connection.
pub const CONNECTION_SLOT: u32 = 3;
/// The slot of the program for a process that has only a borrowed span.
pub const SUBPROCESS_SLOT: u32 = 4;
pub const SLOTS: u32 = 5;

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

/// The most processes that can be targets at once.
pub const MAX_PROCESSES: u32 = 16_384;
