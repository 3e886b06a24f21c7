//! A change to a file in an image, even to its mode, makes overlayfs copy it up. A process that ran the file by then
//! keeps the one below, while every way to open it leads to the copy, so probes would go on a file that nothing runs.

use kernspan_common::memory::Memory;
use nix::{
    sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
    unistd::Pid,
};
use procfs::process::Process;

use super::{GoProgram, Refusal, entry_point, mapping_at, memory::ProcessMemory};

/// `int3`, which the kernel puts in place of a probed instruction.
const BREAKPOINT: u8 = 0xcc;

impl GoProgram {
    /// Fails if the probes that are on this file are not in the process.
    pub fn check_probes_reach(&self, pid: Pid) -> Result<(), Refusal> {
        let is_overlaid =
            fstatfs(&self.file).is_ok_and(|found| found.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        match is_overlaid.then(|| self.probed_byte(pid)).flatten() {
            None | Some(BREAKPOINT) => Ok(()),
            Some(_) => Err(Refusal::CopiedUp),
        }
    }

    fn probed_byte(&self, pid: Pid) -> Option<u8> {
        let process = Process::new(pid.as_raw()).ok()?;
        let maps = process.maps().ok()?.0;
        let code = mapping_at(&maps, entry_point(&process).ok()?)?;
        let into = self.binary.sites.span_started.checked_sub(code.offset)?;
        let address = code.address.0.checked_add(into);
        let address = address.filter(|&address| address < code.address.1)?;
        ProcessMemory(pid).at(address, 0).ok()
    }
}
