//! Which arguments of a system call say what it acts on. The agent fills a table of these for the architecture.

use bytemuck::{Pod, Zeroable};

/// Numbers from here on have no shape.
pub const SHAPES: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Shape {
    pub operand: Operand,
    /// The index of the operand's first argument.
    pub argument: u8,
    pub peer: Peer,
    pub role: Role,
    pub buffer: Buffer,
    pub _padding: [u8; 3],
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Operand(u8);

impl Operand {
    pub const NONE: Self = Self(0);
    pub const DESCRIPTOR: Self = Self(1);
    pub const PATH: Self = Self(2);
    /// A directory's descriptor, then a path.
    pub const PATH_AT: Self = Self(3);
    /// A descriptor, unless the flags before it say that the mapping is anonymous.
    pub const MAPPED_FILE: Self = Self(4);
}

/// Where the bytes are that a call sends or receives.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Buffer(u8);

impl Buffer {
    pub const NONE: Self = Self(0);
    /// The second and third arguments are their address and length.
    pub const PLAIN: Self = Self(1);
    /// They are those of an array of `iovec`.
    pub const VECTOR: Self = Self(2);
    /// The second argument is a `msghdr`.
    pub const MESSAGE: Self = Self(3);
}

/// Where a call names its peer, other than through its descriptor.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer(u8);

impl Peer {
    pub const NONE: Self = Self(0);
    /// As the arguments of the call of that name do.
    pub const CONNECT: Self = Self(1);
    pub const SENDTO: Self = Self(2);
    pub const SENDMSG: Self = Self(3);
    pub const RECVFROM: Self = Self(4);
    pub const RECVMSG: Self = Self(5);
    /// Through the descriptor that it returns.
    pub const ACCEPT: Self = Self(6);
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Role(u8);

impl Role {
    pub const OTHER: Self = Self(0);
    /// Takes in what a peer sent; an event loop does this for whichever request is waiting.
    pub const RECEIVE: Self = Self(1);
    /// Replaces the memory that holds its path.
    pub const EXEC: Self = Self(2);
    /// Never returns to its caller, so it has no duration and makes no span.
    pub const NO_RETURN: Self = Self(3);
    /// Ends a turn of an event loop.
    pub const EPOLL_WAIT: Self = Self(4);
    /// Sends through the descriptor that is its operand.
    pub const SEND: Self = Self(5);
    pub const CONNECT: Self = Self(6);
    pub const CLOSE: Self = Self(7);
    /// Adds a descriptor to an event loop, or takes it off.
    pub const WATCH: Self = Self(8);
    pub const LISTEN: Self = Self(9);
    pub const EPOLL_CREATE: Self = Self(10);
}
