//! Who owns a stream socket, in a runtime whose current span can be read at every call.
//!
//! An event loop reads for whichever request is waiting, and a server writes its response after the span has ended:
//! the current span says nothing of either. Every use of a socket comes here, unsampled ones too, so that an owner
//! never outlasts its turn.

mod protocol;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};
pub use protocol::Bytes;

use crate::{
    context::{Parent, Witness},
    memory::Memory,
};

/// Who a thread is working as, by the addresses of the runtime's objects.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Worker {
    /// The thread's or the task's own context; 0 if it has none.
    pub task: u64,
    /// The current span, sampled or not; 0 if there is none, or it has ended.
    pub span: u64,
}

/// The maker of a call.
pub struct Caller<'a> {
    pub worker: Worker,
    pub thread: u32,
    /// The current span, if it is sampled and open.
    pub sampled: Option<(&'a Parent, &'a Witness)>,
}

/// The span that a task last made current while it had no sampled server span open.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Handled {
    pub when: u64,
    /// Zeros unless it is a sampled server span.
    pub parent: Parent,
    pub witness: Witness,
}

impl Handled {
    /// Whether it is a sampled server span that has yet to end.
    #[inline(always)]
    pub fn is_open(&self, memory: &impl Memory) -> bool {
        self.parent.span_id != 0 && self.witness.holds(memory)
    }
}

/// Which span a call on a connection goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whose {
    /// The caller's current span, if it has one.
    Caller,
    /// [`Connection::owner`].
    Owner,
    /// The owner, which has ended, provided that the call reads more of the reply.
    EndedOwner,
    Nobody,
    /// It may be for any of several requests.
    Shared,
}

/// What is known of one socket in one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    /// A span id of 0 stands for none.
    pub owner: Parent,
    witness: Witness,
    /// The span that connected. An event loop runs the connection's callbacks in its context.
    pub opener: u64,
    writer: Worker,
    /// On a server's side, when the first bytes of the request were read.
    request_read: u64,
    thread: u32,
    state: u32,
}

/// Nothing has been read since the last write.
const UNANSWERED: u32 = 1;
/// The last write did not take all of its bytes.
const BACKLOG: u32 = 1 << 1;
/// The task that ran the server span writes the response.
const LATE_RESPONSE: u32 = 1 << 2;
/// The reply is an HTTP/1 response, which may go on after the client's span has ended.
const HTTP_REPLY: u32 = 1 << 3;
/// The loop has bytes to write, and their writer has been noted.
const QUEUED: u32 = 1 << 7;
/// These last as long as the socket does.
const WRITTEN: u32 = 1 << 4;
const PIPELINED: u32 = 1 << 5;
const MULTIPLEXED: u32 = 1 << 6;

impl Connection {
    #[inline(always)]
    pub fn connect(&mut self, caller: &Caller) {
        self.opener = caller.sampled.map_or(0, |(parent, _)| parent.span_id);
    }

    /// Must come before each write; it asks for the bytes of the first only.
    #[inline(always)]
    pub fn recognise<'a, M: Memory + 'a>(&mut self, bytes: impl FnOnce() -> Option<Bytes<'a, M>>) {
        if !self.has(WRITTEN) {
            self.state |= WRITTEN;
            if bytes().is_some_and(|bytes| bytes.start_multiplexing()) {
                self.state |= MULTIPLEXED;
            }
        }
    }

    /// A write on a socket that this process connected.
    #[inline(always)]
    pub fn send_request(&mut self, caller: &Caller) -> Whose {
        if self.continues_write(caller) {
            return Whose::Owner;
        }
        if self.has(UNANSWERED) && self.writer.span != caller.worker.span {
            // Only a sampled write's outcome is seen, so this may be the rest of an unsampled one.
            if caller.worker.span == 0 && self.owner.span_id == 0 {
                return Whose::Nobody;
            }
            self.state |= PIPELINED;
        }
        self.written_by(caller)
    }

    /// A read on such a socket. `on_loop` says that an event loop watches it.
    #[inline(always)]
    pub fn receive_reply(&mut self, memory: &impl Memory, caller: &Caller, on_loop: bool) -> Whose {
        if self.has(MULTIPLEXED) || (on_loop && self.has(PIPELINED)) {
            return Whose::Shared;
        }
        self.state &= !UNANSWERED;
        if !on_loop {
            Whose::Caller
        } else if !self.is_owned_on(caller.thread) {
            Whose::Nobody
        } else if self.witness.holds(memory) {
            Whose::Owner
        } else if self.has(HTTP_REPLY) {
            Whose::EndedOwner
        } else {
            self.disown()
        }
    }

    /// Takes the bytes, if any, that a read for the owner gave, and says whether the read is the owner's.
    #[inline(always)]
    pub fn received<M: Memory>(&mut self, bytes: Option<Bytes<M>>, owner_ended: bool) -> bool {
        let starts_response = bytes.as_ref().is_some_and(Bytes::start_final_response);
        if !owner_ended {
            self.state |= u32::from(starts_response) * HTTP_REPLY;
        } else if starts_response {
            // Some servers send a 408 before they close an idle connection.
            self.disown();
        }
        !owner_ended || (bytes.is_some() && !starts_response)
    }

    /// A read on a socket that this process accepted. Unless a handler is reading the body, it is for a request
    /// that has no span yet.
    #[inline(always)]
    pub fn receive_request(
        &mut self,
        caller: &Caller,
        on_loop: bool,
        now: impl FnOnce() -> u64,
    ) -> Whose {
        if on_loop || caller.worker.span == 0 {
            if self.has(UNANSWERED) || self.request_read == 0 {
                self.request_read = now();
            }
            self.state &= !UNANSWERED;
            self.disown();
        }
        if self.has(MULTIPLEXED) {
            Whose::Shared
        } else if on_loop {
            Whose::Nobody
        } else {
            Whose::Caller
        }
    }

    /// Whether a write on such a socket would be the first of a response that no span covers.
    #[inline(always)]
    pub fn starts_late_response(&self, caller: &Caller) -> bool {
        caller.worker.span == 0 && !self.has(UNANSWERED | MULTIPLEXED) && self.request_read != 0
    }

    /// Whether the span was made current for the request that was read last.
    #[inline(always)]
    pub fn is_answered_by(&self, handled: &Handled) -> bool {
        self.request_read != 0 && handled.when > self.request_read
    }

    /// A write on such a socket. `handled` is for a caller with no span, and has passed [`Self::is_answered_by`].
    #[inline(always)]
    pub fn send_response(&mut self, caller: &Caller, handled: Option<&Handled>) -> Whose {
        let same_task = self.has(LATE_RESPONSE) && self.writer == caller.worker;
        if handled.is_none()
            && (self.continues_write(caller) || (same_task && self.is_owned_on(caller.thread)))
        {
            return Whose::Owner;
        }
        match (self.written_by(caller), handled) {
            (Whose::Caller, Some(handled)) if handled.parent.span_id != 0 => {
                self.owner = handled.parent;
                self.state |= LATE_RESPONSE;
                Whose::Owner
            }
            (whose, _) => whose,
        }
    }

    /// The loop has been given bytes to write later; `send` applies the rules as if it wrote them now.
    #[inline(always)]
    pub fn queue(&mut self, send: impl FnOnce(&mut Self)) {
        let trace = |this: &Self| {
            if this.owner.span_id == 0 {
                0
            } else {
                this.owner.trace_id[1]
            }
        };
        let earlier = self.has(QUEUED).then(|| trace(self));
        send(self);
        if earlier.is_some_and(|earlier| earlier != trace(self)) {
            self.disown();
        }
        self.state |= QUEUED;
    }

    /// Whose a write is, if it is of such bytes.
    #[inline(always)]
    pub fn flush(&mut self, thread: u32) -> Option<Whose> {
        let queued = self.has(QUEUED);
        self.state &= !QUEUED;
        queued.then(|| {
            if self.has(MULTIPLEXED) {
                Whose::Shared
            } else if self.is_owned_on(thread) {
                Whose::Owner
            } else {
                Whose::Nobody
            }
        })
    }

    /// Takes the outcome of a write that had a parent.
    #[inline(always)]
    pub fn sent(&mut self, all: bool) {
        self.state = (self.state & !BACKLOG) | (u32::from(!all) * BACKLOG);
    }

    /// An event loop writes what a socket did not take at once, in no span or in one that has ended.
    #[inline(always)]
    fn continues_write(&self, caller: &Caller) -> bool {
        caller.worker.span == 0 && self.has(BACKLOG) && self.is_owned_on(caller.thread)
    }

    #[inline(always)]
    fn written_by(&mut self, caller: &Caller) -> Whose {
        self.disown();
        self.state |= UNANSWERED;
        (self.thread, self.writer) = (caller.thread, caller.worker);
        if self.has(MULTIPLEXED) {
            return Whose::Shared;
        }
        if let Some((parent, witness)) = caller.sampled {
            (self.owner, self.witness) = (*parent, *witness);
        }
        Whose::Caller
    }

    /// A library's own threads read for all of its callers.
    #[inline(always)]
    pub fn is_owned_on(&self, thread: u32) -> bool {
        self.owner.span_id != 0 && self.thread == thread
    }

    #[inline(always)]
    fn disown(&mut self) -> Whose {
        self.owner.span_id = 0;
        self.state &= !(BACKLOG | LATE_RESPONSE | HTTP_REPLY);
        Whose::Nobody
    }

    #[inline(always)]
    fn has(&self, any: u32) -> bool {
        self.state & any != 0
    }
}
