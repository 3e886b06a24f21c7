//! Notes what the readers read, by standing in for the C library's `pread64`. They need no hook of their own.

use std::{cell::RefCell, ffi::c_void, ops::Range};

use nix::libc;

thread_local! {
    static READS: RefCell<Vec<Range<u64>>> = const { RefCell::new(Vec::new()) };
}

#[expect(unsafe_code, reason = "it replaces a function of the C library")]
#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(file: i32, into: *mut c_void, length: usize, offset: u64) -> isize {
    READS.with_borrow_mut(|reads| reads.push(offset..offset.saturating_add(length as u64)));
    // SAFETY: the caller's arguments, passed on as the C library would.
    unsafe { libc::syscall(libc::SYS_pread64, file, into, length, offset) as isize }
}

/// What `work` gives, and the parts of files that it asked for.
pub fn noting<T>(work: impl FnOnce() -> T) -> (T, Vec<Range<u64>>) {
    READS.take();
    (work(), READS.take())
}
