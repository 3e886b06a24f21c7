//! What the kernel programs and the agent share.
#![cfg_attr(not(test), no_std)]

pub mod context;
