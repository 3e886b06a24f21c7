//! Safe forms of the helpers and instructions that aya leaves raw.

use core::{arch::asm, ffi::c_void, ptr};

use aya_ebpf::helpers::generated as helpers;
use bytemuck::Pod;
use kernspan_common::{context::Miss, memory::Memory};

/// The memory of the current process.
pub struct User;

/// The kernel's memory.
pub struct Kernel;

macro_rules! memory {
    ($memory:ty, $helper:ident) => {
        impl Memory for $memory {
            #[inline(always)]
            fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Miss> {
                // SAFETY: the helper writes no more than `into`, and survives any address.
                let status = unsafe {
                    helpers::$helper(into.as_mut_ptr().cast(), into.len() as u32, address as _)
                };
                if status == 0 {
                    Ok(())
                } else {
                    Err(Miss::Unreadable)
                }
            }

            #[inline(always)]
            fn read_part(&self, address: u64, length: u64, into: &mut [u8]) -> Result<(), Miss> {
                let length = at_most(length, into.len() as u64).ok_or(Miss::TooLarge)?;
                // SAFETY: as above, since `length` is within `into`.
                let status = unsafe {
                    helpers::$helper(into.as_mut_ptr().cast(), length as u32, address as _)
                };
                if status == 0 {
                    Ok(())
                } else {
                    Err(Miss::Unreadable)
                }
            }

            #[inline(always)]
            fn repeat<S: Pod>(
                &self,
                limit: u32,
                state: &mut S,
                step: impl FnMut(&mut S, u32) -> bool,
            ) {
                repeat(limit, state, step);
            }
        }
    };
}

memory!(User, bpf_probe_read_user);
memory!(Kernel, bpf_probe_read_kernel);

/// `value`, unless it is over `limit`. The compiler may test one copy of a value and use another, which the
/// verifier cannot follow; this bounds the register that is used.
#[inline(always)]
pub fn at_most(value: u64, limit: u64) -> Option<u64> {
    if value > limit {
        return None;
    }
    let mut bounded = value;
    // SAFETY: touches only its registers.
    unsafe {
        asm!(
            "if {value} <= {limit} goto +1",
            "{value} = 0",
            value = inout(reg) bounded,
            limit = in(reg) limit,
            options(nomem, nostack),
        );
    }
    Some(bounded)
}

#[inline(always)]
fn repeat<S: Pod, F: FnMut(&mut S, u32) -> bool>(limit: u32, state: &mut S, step: F) {
    struct Loop<S, F> {
        state: S,
        step: F,
    }
    extern "C" fn run<S, F: FnMut(&mut S, u32) -> bool>(index: u64, this: &mut Loop<S, F>) -> u64 {
        verdict(!(this.step)(&mut this.state, index as u32))
    }

    let mut this = Loop {
        state: S::zeroed(),
        step,
    };
    // SAFETY: the first helper copies one `S` to another, after which the verifier assumes nothing of its value.
    // The second calls `run` with the pointer that it is given.
    unsafe {
        let hidden = ptr::from_mut(&mut this.state).cast();
        helpers::bpf_probe_read_kernel(hidden, size_of::<S>() as u32, ptr::from_mut(state).cast());
        helpers::bpf_loop(
            limit,
            run::<S, F> as *mut c_void,
            ptr::from_mut(&mut this).cast(),
            0,
        );
    }
    *state = this.state;
}

/// A callback must return a value that the verifier can see to be 0 or 1.
#[inline(always)]
fn verdict(stop: bool) -> u64 {
    let mut value = u64::from(stop);
    // SAFETY: touches only its register.
    unsafe { asm!("{0} &= 1", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Copies a string of the process, with its zero byte, and gives its length without. A longer one is cut.
#[inline(always)]
pub fn read_string(address: u64, into: &mut [u8]) -> Option<usize> {
    // SAFETY: the helper writes no more than `into`, and survives any address.
    let copied = unsafe {
        helpers::bpf_probe_read_user_str(into.as_mut_ptr().cast(), into.len() as u32, address as _)
    };
    (copied > 0).then(|| copied as usize - 1)
}

/// The boot clock, which goes on through a suspend.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: takes no argument.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// Reads a word that other CPUs change.
#[inline(always)]
pub fn load(word: *const u64) -> u64 {
    // SAFETY: the verifier proves that `word` is a map's value.
    unsafe { word.read_volatile() }
}

/// Atomically adds, and gives the value before. `core` has no such operation for this target.
#[inline(always)]
pub fn fetch_add(word: *mut u64, mut value: u64) -> u64 {
    // SAFETY: the verifier proves that `word` is a map's value.
    unsafe {
        asm!("{1} = atomic_fetch_add((u64 *)({0} + 0), {1})", in(reg) word, inout(reg) value, options(nostack))
    };
    value
}

/// Atomically stores, and gives the value before.
#[inline(always)]
pub fn swap(word: *mut u64, mut value: u64) -> u64 {
    // SAFETY: the verifier proves that `word` is a map's value.
    unsafe {
        asm!("{1} = xchg_64({0} + 0, {1})", in(reg) word, inout(reg) value, options(nostack))
    };
    value
}

/// Atomically stores `value` if the word is `expected`, and gives the value before.
#[inline(always)]
pub fn compare_and_swap(word: *mut u64, mut expected: u64, value: u64) -> u64 {
    // SAFETY: the verifier proves that `word` is a map's value.
    unsafe {
        asm!("r0 = cmpxchg_64({0} + 0, r0, {1})", in(reg) word, in(reg) value, inout("r0") expected, options(nostack))
    };
    expected
}
