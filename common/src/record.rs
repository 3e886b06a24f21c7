//! What the kernel programs write to the ring. Each record starts with its [`Kind`]; times are on the boot clock.

use bytemuck::{Pod, Zeroable};

use crate::{
    context::{Parent, Service},
    process::ProcessId,
};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Kind(u32);

impl Kind {
    pub const CALL: Self = Self(1);
    pub const NAME: Self = Self(2);
    pub const RESOURCE: Self = Self(3);
    pub const VERDICT: Self = Self(4);
    /// A bare kind: the folds that were open have been written.
    pub const SWEPT: Self = Self(5);
}

/// `count` alike calls of one thread; a single call is a fold of one. A path argument follows as the tail.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Call {
    pub kind: Kind,
    /// In the agent's namespace.
    pub tid: u32,
    pub key: CallKey,
    pub first: u64,
    pub last: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// The sum of the return values that were no errors.
    pub value: u64,
    pub count: u32,
    pub tail_length: u16,
    /// 1 if the path was longer than the tail.
    pub tail_cut: u16,
}

/// What calls must share to be folded.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CallKey {
    pub process: ProcessId,
    pub parent: Parent,
    /// With [`I386_CALL`] set if it came through the 32-bit entry, where numbers mean other calls.
    pub number: u32,
    pub errno: u16,
    /// An [`Attribution`](crate::context::Attribution).
    pub attribution: u8,
    pub proviso: Proviso,
    /// Tells apart the heirs of a span, the stretches of a loan, or the subprocesses that are to exit.
    pub batch: u64,
    pub subprocess: Subprocess,
    pub subject: Subject,
}

/// What a call waits for before it may be sent. Each is settled by a [`Verdict`] with the same parent and batch,
/// which may pass the call on to a lower one.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Proviso(u8);

impl Proviso {
    pub const NONE: Self = Self(0);
    /// That the Go span ends in order, on the goroutine that started it.
    pub const SPAN_END: Self = Self(1);
    /// That, and that the goroutine which inherited the span is gone soon after.
    pub const HEIR: Self = Self(2);
    /// That the process which started this subprocess still has the span open after the call.
    pub const LOAN: Self = Self(3);
    /// That the subprocess, or its ancestor, which has been reading from a pipe or socket, exits within the span.
    pub const EXIT: Self = Self(4);
}

/// The process that made a call for another's span, by the pids of [`Resource`]; else zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Subprocess {
    pub pid: u32,
    pub vpid: u32,
}

pub const I386_CALL: u32 = 1 << 31;

/// A call that takes this long is never folded.
pub const SLOW_CALL_NS: u64 = 5_000_000;

/// What a call's descriptor or address stands for; with a tail, the directory that the path starts from.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Subject {
    pub kind: SubjectKind,
    pub port: u32,
    /// An IP address's bytes, or in the first word the id of a [`Name`].
    pub words: [u64; 2],
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SubjectKind(u32);

impl SubjectKind {
    pub const NONE: Self = Self(0);
    pub const FILE: Self = Self(1);
    pub const IPV4: Self = Self(2);
    pub const IPV6: Self = Self(3);
    pub const UNIX: Self = Self(4);
}

/// The text behind an id, which follows as the tail. It is written before the first call that uses the id, and
/// again from time to time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Name {
    pub kind: Kind,
    pub form: NameForm,
    pub id: u64,
    /// For an argument, the id of the directory that it starts from, or 0.
    pub base: u64,
    pub length: u32,
    /// 1 if there was more text, or if a walk ended outside the process's root.
    pub cut: u32,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct NameForm(u32);

impl NameForm {
    /// A path's parts from the file up to the root, each ended by a zero byte.
    pub const WALK: Self = Self(1);
    pub const ARGUMENT: Self = Self(2);
    /// `sun_path`.
    pub const UNIX: Self = Self(3);
}

/// The service behind [`Parent::resource`], written like a [`Name`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Resource {
    pub kind: Kind,
    /// 1 if every attribute could be read.
    pub complete: u32,
    pub process: ProcessId,
    pub address: u64,
    pub pid: u32,
    pub vpid: u32,
    pub service: Service,
}

/// Settles the calls that wait on one [`Proviso`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Verdict {
    pub kind: Kind,
    /// 1 if the calls were the span's, 0 if they must be dropped.
    pub confirmed: u8,
    pub proviso: Proviso,
    /// What confirmed calls wait for next.
    pub next_proviso: Proviso,
    pub _padding: u8,
    pub batch: u64,
    pub next_batch: u64,
    pub process: ProcessId,
    pub trace_id: [u64; 2],
    pub span_id: u64,
}

impl Verdict {
    #[inline(always)]
    pub fn on(
        (process, parent): (ProcessId, &Parent),
        (proviso, batch): (Proviso, u64),
        confirmed: bool,
    ) -> Self {
        Self {
            kind: Kind::VERDICT,
            confirmed: confirmed.into(),
            proviso,
            next_proviso: Proviso::NONE,
            _padding: 0,
            batch,
            next_batch: 0,
            process,
            trace_id: parent.trace_id,
            span_id: parent.span_id,
        }
    }

    #[inline(always)]
    pub fn then(self, (next_proviso, next_batch): (Proviso, u64)) -> Self {
        Self {
            next_proviso,
            next_batch,
            ..self
        }
    }
}

/// What the kernel programs count in place of a record. The agent says what each means.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    RingFull,
    NoteLost,
    ThreadTableFull,
    ProcessTableFull,
    SpanTableFull,
    OperationUnseen,
    Unreadable,
    TooLarge,
    Ambiguous,
    Forked,
    UnknownSpan,
    OutlivedParent,
    EventLoopCallback,
    SharedConnection,
    OwnerTableFull,
}

impl Counter {
    pub const COUNT: u32 = Self::OwnerTableFull as u32 + 1;
}
