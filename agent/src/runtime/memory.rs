use std::io::IoSliceMut;

use kernspan_common::{context::Miss, memory::Memory};
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

/// Another process's memory, read without stopping it.
pub struct ProcessMemory(pub Pid);

impl Memory for ProcessMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Miss> {
        let remote = RemoteIoVec {
            base: address as usize,
            len: into.len(),
        };
        match process_vm_readv(self.0, &mut [IoSliceMut::new(into)], &[remote]) {
            Ok(read) if read == remote.len => Ok(()),
            _ => Err(Miss::Unreadable),
        }
    }
}
