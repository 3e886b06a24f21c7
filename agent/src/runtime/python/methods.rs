//! Finds the code of C methods through their classes' method tables: no symbol names it in a stripped build.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result};
use kernspan_common::memory::{Memory, Prefix};
use procfs::process::{MMPermissions, Process};

use super::Interpreter;
use crate::runtime::memory::ProcessMemory;

/// `PyTypeObject.tp_methods`, and the size of a `PyMethodDef`, which starts with a name and a function.
const TP_METHODS: u32 = 232;
const METHOD_SIZE: u32 = 32;
const MOST_METHODS: u32 = 32;
/// The kernel emulates the jump or push that follows this, at a fifth of the cost of a single step.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// From this release on, uvloop writes at once.
const PROMPT_UVLOOP: [u32; 2] = [0, 23];

/// The file that holds a method's code, and the offset at which to probe it.
pub type Site = (File, u64);

impl Interpreter {
    pub fn variable_set(&self) -> Result<Site> {
        self.site(self.variable_class, "set")
            .context("ContextVar.set cannot be found in this CPython")
    }

    /// The methods that queue bytes, if the process has a uvloop that writes them later.
    pub fn queued_writes(&self) -> Result<Vec<Site>> {
        let Some((version, class)) = self.uvloop() else {
            return Ok(Vec::new());
        };
        let release = version
            .split('.')
            .map_while(|number| number.parse::<u32>().ok());
        let names = if release.lt(PROMPT_UVLOOP) {
            ["write", "writelines"].as_slice()
        } else {
            &[]
        };
        let sites = names.iter().map(|name| self.site(class, name));
        sites
            .collect::<Result<_>>()
            .context("this uvloop's write methods cannot be found; upgrade it to 0.23")
    }

    fn site(&self, class: Option<u64>, method: &str) -> Result<Site> {
        let address = class
            .and_then(|class| self.method_address(class, method))
            .context("no class has such a method")?;
        let process = Process::new(self.pid.as_raw())?;
        let maps = process.maps()?;
        let code = maps
            .iter()
            .filter(|map| map.perms.contains(MMPermissions::EXECUTE))
            .find(|map| (map.address.0..map.address.1).contains(&address))
            .context("its address is in no code")?;
        let (start, end) = code.address;
        let file = process.open_relative(format!("map_files/{start:x}-{end:x}"))?;
        let offset = code.offset.saturating_add(address - start);
        let mut first = [0; 4];
        file.read_exact_at(&mut first, offset)?;
        Ok((file, if first == ENDBR64 { offset + 4 } else { offset }))
    }

    fn method_address(&self, class: u64, method: &str) -> Option<u64> {
        let memory = ProcessMemory(self.pid);
        let methods = memory.word(class, TP_METHODS).ok()?;
        (0..MOST_METHODS)
            .map_while(|index| memory.at::<[u64; 2]>(methods, index * METHOD_SIZE).ok())
            .take_while(|&[name, _]| name != 0)
            .find(|&[name, _]| {
                memory.prefix(name, method.len() as u64 + 1) == Ok(Prefix::of(method))
            })
            .map(|[_, function]| function)
    }
}
