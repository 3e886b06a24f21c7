//! What the join produces: a span in compact form, so that a long queue of them stays small.

use std::{net::SocketAddr, num::NonZeroU32, sync::Arc};

use kernspan_common::context::Attribution;

use crate::kernel::{Errno, Syscall, WallTime};

/// The process and service that a span belongs to. Spans of one service share one `Arc`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resource {
    /// `service.*`, `deployment.environment.name`, `host.name` and the like.
    pub attributes: Vec<(String, String)>,
    /// The pid in the agent's namespace.
    pub pid: u32,
    /// The pid in the process's own namespace.
    pub vpid: u32,
}

/// What a call acted on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    None,
    File(Arc<str>),
    Peer(SocketAddr),
    /// The path of a Unix socket's peer; an abstract name starts with `@`.
    UnixPeer(Arc<str>),
}

/// One system call, or `count` alike ones under one parent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSpan {
    pub resource: Arc<Resource>,
    pub trace_id: [u8; 16],
    pub parent_id: [u8; 8],
    pub call: Syscall,
    pub subject: Subject,
    pub attribution: Attribution,
    pub start: WallTime,
    pub end: WallTime,
    pub count: u32,
    pub total_ns: u64,
    pub max_ns: u64,
    /// Bytes moved if the call moves any, else its return value.
    pub value: u64,
    pub errno: Option<Errno>,
    /// `None` if the calls were made by several threads.
    pub tid: Option<NonZeroU32>,
}

impl KernelSpan {
    pub fn bytes(&self) -> Option<u64> {
        (self.errno.is_none() && self.call.moves_bytes()).then_some(self.value)
    }

    /// The return value, where it says something that the other attributes do not.
    pub fn result(&self) -> Option<i64> {
        let telling = self.count == 1 && self.errno.is_none() && self.call.has_telling_result();
        (telling && self.value != 0).then_some(self.value.cast_signed())
    }

    /// Whether the failure lost work, which makes the span an error.
    pub fn lost_work(&self) -> bool {
        self.errno.is_some_and(|errno| self.call.loses_work(errno))
    }
}
