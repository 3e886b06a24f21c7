//! The kernel programs: a file for each family of hooks, and the parts that they share.
//!
//! Newer kernels may preempt any of these programs, so none keeps data in per-CPU scratch space.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(unsafe_code, reason = "BPF helpers and map values are raw pointers")]

mod argument;
mod bpf;
mod connection;
mod descriptor;
mod fold;
mod go;
mod maps;
mod names;
mod path;
mod process;
mod python;
mod ring;
mod scope;
mod socket;
mod subprocess;
mod syscall;
mod task;
mod thread;
mod uring;

/// The kernel lends its tracing helpers to GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 4] = *b"GPL\0";

/// The verifier refuses a program that can get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
