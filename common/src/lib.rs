//! What the kernel programs and the agent share.
//!
//! Most of this crate runs under the kernel's verifier. That is why it has no code that can panic, loops only
//! through [`memory::Memory::repeat`], and inlines its functions: BPF calls take five arguments and return one word.
#![cfg_attr(not(test), no_std)]

pub mod connection;
pub mod context;
pub mod kernel_offsets;
pub mod memory;
pub mod process;
pub mod record;
pub mod scope;
pub mod shape;
pub mod uring;

/// Stirs `word` into `hash`, to make one identity of several words.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let stirred = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    stirred ^ (stirred >> 32)
}
