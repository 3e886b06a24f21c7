//! Finds the code of `ContextVar.set`, through the method table of its exported class: no symbol names it in a
//! stripped build.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result};
use kernspan_common::memory::{Memory, Prefix};
use procfs::process::{MMPermissions, Process};

use super::Interpreter;
use crate::runtime::memory::ProcessMemory;

/// `PyTypeObject.tp_methods`, and the size of a `PyMethodDef`, which starts with a name and a function.
const TP_METHODS: u32 = 232;
const METHOD_SIZE: u32 = 32;
const MOST_METHODS: u32 = 16;
/// The kernel emulates the jump or push that follows this, at a fifth of the cost of a single step.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

impl Interpreter {
    /// The file that holds that code, and the offset at which to probe it.
    pub fn variable_set(&self) -> Result<(File, u64)> {
        let address = self
            .method_address()
            .context("ContextVar.set cannot be found in this CPython")?;
        let process = Process::new(self.pid.as_raw())?;
        let maps = process.maps()?;
        let code = maps
            .iter()
            .filter(|map| map.perms.contains(MMPermissions::EXECUTE))
            .find(|map| (map.address.0..map.address.1).contains(&address))
            .context("ContextVar.set is outside this CPython's code")?;
        let (start, end) = code.address;
        let file = process.open_relative(format!("map_files/{start:x}-{end:x}"))?;
        let offset = code.offset + (address - start);
        let mut first = [0; 4];
        file.read_exact_at(&mut first, offset)?;
        Ok((file, if first == ENDBR64 { offset + 4 } else { offset }))
    }

    fn method_address(&self) -> Option<u64> {
        let memory = ProcessMemory(self.pid);
        let methods = memory.word(self.variable_class?, TP_METHODS).ok()?;
        (0..MOST_METHODS)
            .map_while(|index| memory.at::<[u64; 2]>(methods, index * METHOD_SIZE).ok())
            .take_while(|&[name, _]| name != 0)
            .find(|&[name, _]| memory.prefix(name, 4) == Ok(Prefix::of("set")))
            .map(|[_, function]| function)
    }
}
