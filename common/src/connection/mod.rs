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
    /// The owner, provided that the call moves only the rest of its reply, or of its write.
    OwnerOfRest,
    Nobody,
    /// It may be for any of several requests.
    Shared,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Side(u64);

impl Side {
    pub const UNKNOWN: Self = Self(0);
    pub const CLIENT: Self = Self(1);
    pub const SERVER: Self = Self(2);
    /// An end of a socket pair, which gets no owner.
    pub const NEITHER: Self = Self(3);
}

/// What is known of one socket in one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    pub side: Side,
    /// A span id of 0 stands for none.
    pub owner: Parent,
    witness: Witness,
    /// The span that connected. An event loop runs the connection's callbacks in its context.
    pub opener: u64,
    writer: Worker,
    /// On a server's side, when the first bytes of the request were read.
    request_read: u64,
    /// The bytes that the owner's last write left over.
    backlog: u64,
    thread: u32,
    state: u32,
}

/// Nothing has been read since the last write.
const UNANSWERED: u32 = 1;
/// The task that ran the server span writes the response.
const LATE_RESPONSE: u32 = 1 << 1;
/// The reply is an HTTP/1 response, which may go on after the client's span has ended.
const HTTP_REPLY: u32 = 1 << 2;
/// The loop has bytes to write, and their writer has been noted.
const QUEUED: u32 = 1 << 3;
/// Every write so far was of a TLS handshake, whose last gets no answer.
const HANDSHAKE: u32 = 1 << 4;
/// These last as long as the socket does.
const WRITTEN: u32 = 1 << 5;
const PIPELINED: u32 = 1 << 6;
const OFFERED_HTTP2: u32 = 1 << 7;
const MULTIPLEXED: u32 = 1 << 8;

impl Connection {
    #[inline(always)]
    pub fn connect(&mut self, caller: &Caller) {
        self.opener = caller.sampled.map_or(0, |(parent, _)| parent.span_id);
    }

    /// Must come before each write; it asks for the bytes of the first few only.
    #[inline(always)]
    pub fn recognise<'a, M: Memory + 'a>(&mut self, bytes: impl FnOnce() -> Option<Bytes<'a, M>>) {
        let first = !self.has(WRITTEN);
        if !first && !self.has(HANDSHAKE) {
            return;
        }
        let after_handshake = if first { 0 } else { UNANSWERED };
        self.state = (self.state | WRITTEN) & !(HANDSHAKE | after_handshake);
        let Some(bytes) = bytes() else {
            return;
        };
        if bytes.start_tls_handshake() {
            self.state |=
                HANDSHAKE | (u32::from(first && bytes.offer_http2() == Ok(true)) * OFFERED_HTTP2);
        } else if first && bytes.start_http2() {
            self.state |= MULTIPLEXED;
        }
    }

    /// A write on a socket that this process connected.
    #[inline(always)]
    pub fn send_request(&mut self, caller: &Caller) -> Whose {
        if self.continues_write(caller) {
            return Whose::OwnerOfRest;
        }
        // A span that has ended leaves its address to the next.
        let span_id = caller.sampled.map_or(0, |(parent, _)| parent.span_id);
        let same_span = self.writer.span == caller.worker.span && self.owner.span_id == span_id;
        if self.has(UNANSWERED) && !same_span {
            // Only a sampled write's outcome is seen, so this may be the rest of an unsampled one.
            if caller.worker.span == 0 && self.owner.span_id == 0 {
                return Whose::Nobody;
            }
            self.state |= if self.has(OFFERED_HTTP2) {
                MULTIPLEXED
            } else {
                PIPELINED
            };
        }
        self.written_by(caller)
    }

    /// A read on such a socket. `on_loop` says that an event loop watches it.
    #[inline(always)]
    pub fn receive_reply(&mut self, memory: &impl Memory, caller: &Caller, on_loop: bool) -> Whose {
        if self.has(MULTIPLEXED) || (on_loop && self.has(PIPELINED | OFFERED_HTTP2)) {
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
            Whose::OwnerOfRest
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

    /// Whether a write with no span answers the request that the caller has handled. A task's address passes to later
    /// tasks, so the request must be unanswered, or have come with one that this task has answered.
    #[inline(always)]
    pub fn is_answered_by(&self, caller: &Caller, handled: &Handled) -> bool {
        (self.starts_late_response(caller) || self.is_late_writer(caller))
            && handled.when > self.request_read
    }

    /// A write on such a socket. `handled` is for a caller with no span, and has passed [`Self::is_answered_by`].
    #[inline(always)]
    pub fn send_response(&mut self, caller: &Caller, handled: Option<&Handled>) -> Whose {
        if handled.is_none() && self.is_late_writer(caller) {
            return if self.is_owned_on(caller.thread) {
                Whose::Owner
            } else {
                Whose::Nobody
            };
        }
        if handled.is_none() && self.continues_write(caller) {
            return Whose::OwnerOfRest;
        }
        let (Whose::Caller, Some(handled)) = (self.written_by(caller), handled) else {
            return if self.has(MULTIPLEXED) {
                Whose::Shared
            } else {
                Whose::Caller
            };
        };
        self.owner = handled.parent;
        self.state |= LATE_RESPONSE;
        if self.owner.span_id == 0 {
            Whose::Nobody
        } else {
            Whose::Owner
        }
    }

    #[inline(always)]
    fn is_late_writer(&self, caller: &Caller) -> bool {
        self.has(LATE_RESPONSE) && self.writer == caller.worker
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

    /// Takes the outcome of a write that had a parent, and says whether the write is that parent's. While bytes are
    /// left over, the loop adds later writers' to them with no call.
    #[inline(always)]
    pub fn sent(&mut self, offered: u64, moved: u64, is_rest: bool) -> bool {
        let own = if is_rest { self.backlog } else { offered };
        self.backlog = own.saturating_sub(moved);
        !is_rest || moved <= own
    }

    /// An event loop writes what a socket did not take at once, in no span or in one that has ended.
    #[inline(always)]
    fn continues_write(&self, caller: &Caller) -> bool {
        caller.worker.span == 0 && self.backlog != 0 && self.is_owned_on(caller.thread)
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
        (self.owner.span_id, self.backlog) = (0, 0);
        self.state &= !(LATE_RESPONSE | HTTP_REPLY);
        Whose::Nobody
    }

    #[inline(always)]
    fn has(&self, any: u32) -> bool {
        self.state & any != 0
    }
}
