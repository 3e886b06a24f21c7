//! A walker for each runtime: from a thread to the span that its work belongs to.

pub mod go;
pub mod python;
mod service;

use bytemuck::{Pod, Zeroable};
pub use service::{Attribute, Service, Text};

use crate::memory::Memory;

/// A sampled, open span of the application.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Parent {
    /// The ids' bytes as they go on the wire, held as words.
    pub trace_id: [u64; 2],
    pub span_id: u64,
    /// The address of the span's resource in the process. A process can hold several services.
    pub resource: u64,
}

/// Why a call has no parent. It is a whole word so that the compiler never takes apart a pointer that shares its
/// place in a `Result`, which the verifier forbids.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// No sampled span is open here. This is the usual case, and no loss.
    NoSpan,
    /// A span is open, but the work may be another's.
    Ambiguous,
    /// The span is a forked copy, which will never end or be sent.
    Forked,
    /// The current span is an object of the application's own making.
    UnknownSpan,
    /// Memory was absent, or did not hold what the layout promised.
    Unreadable,
    /// A table or text was past the walker's bounds.
    TooLarge,
}

/// How a call's parent is known.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Attribution {
    /// The SDK's current span.
    Context = 1,
    /// This goroutine started the span, made the call and ended the span.
    Goroutine = 2,
    /// A goroutine or a process that was started in the span made the call.
    Inherited = 3,
    /// The span owns the connection.
    Socket = 4,
}

impl Attribution {
    pub fn from_record(value: u8) -> Option<Self> {
        [
            Self::Context,
            Self::Goroutine,
            Self::Inherited,
            Self::Socket,
        ]
        .into_iter()
        .find(|attribution| *attribution as u8 == value)
    }

    /// The value of `kernel.attribution`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Context => "context",
            Self::Goroutine => "goroutine",
            Self::Inherited => "inherited",
            Self::Socket => "socket",
        }
    }
}

/// Words of the process that keep their values while the parent is open, each as its address and value. The first
/// changes when the span ends; the others tell it from a later span in the same memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Witness(pub [[u64; 2]; 4]);

impl Witness {
    /// For a span that cannot have been freed since the witness was taken.
    #[inline(always)]
    pub fn holds_while_kept(&self, memory: &impl Memory) -> bool {
        Self::has(memory, self.0[0])
    }

    #[inline(always)]
    pub fn holds(&self, memory: &impl Memory) -> bool {
        let has = |index: usize| Self::has(memory, self.0[index]);
        has(0) && has(1) && has(2) && has(3)
    }

    #[inline(always)]
    fn has(memory: &impl Memory, [address, value]: [u64; 2]) -> bool {
        memory.word(address, 0) == Ok(value)
    }
}

/// The bit of the W3C trace flags that says the trace is sampled.
const SAMPLED: u8 = 1;
