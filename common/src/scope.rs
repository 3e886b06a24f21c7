//! What the agent tells the kernel programs of its targets, and may change while they run.

use bytemuck::{Pod, Zeroable};

/// The most cgroups that can be targets at once.
pub const MAX_CGROUPS: u32 = 32;

/// Each is 1 or 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Switches {
    /// Repeated calls are folded.
    pub fold: u8,
    /// Every process in the agent's pid namespace is a target.
    pub all: u8,
    /// Some cgroup is a target.
    pub cgroups: u8,
}

/// What to do with one process.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Order(u8);

impl Order {
    pub const NONE: Self = Self(0);
    /// Make it a target, with its later descendants.
    pub const ADOPT: Self = Self(1);
    /// Undo that.
    pub const DISOWN: Self = Self(2);
    /// Give it a new identity, under which nothing has been noted.
    pub const RENEW: Self = Self(3);
}
