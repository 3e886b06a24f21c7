//! Recognises CPython, in an executable or a library, by the symbols that it must export.

mod methods;
mod releases;
mod sdk;

use std::{fs::File, os::unix::fs::FileExt};

use kernspan_common::context::python::{Layout, Libc};
use nix::unistd::Pid;
use object::{
    Endianness::Little,
    ReadCache, elf,
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};
use procfs::process::MemoryMap;

use self::releases::Release;

/// The largest table of dynamic symbols, or of their names, that is read.
const TABLE_LIMIT: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this is CPython 3.8 or older, which is not supported; use CPython 3.9 to 3.14")]
    Old,
    #[error("CPython {0}.{1} is not supported; use CPython 3.9 to 3.14, or upgrade kernspan")]
    Unknown(u8, u8),
    #[error("free-threaded CPython is not supported; use a build with the GIL")]
    FreeThreaded,
    #[error("this CPython has not imported the OpenTelemetry SDK (opentelemetry.sdk.trace)")]
    NoSdk,
    #[error(
        "this CPython's modules cannot be found: it is starting, kernspan may not read its memory, or it is an unusual build"
    )]
    Unreadable,
}

#[derive(Clone, Copy, Debug)]
pub struct Binary {
    release: Release,
    /// `_PyRuntime`, from the start of the file's first mapping.
    runtime: u64,
    /// `PyContextVar_Type`, likewise.
    variable_class: Option<u64>,
}

/// CPython in a running process.
#[derive(Clone, Copy, Debug)]
pub struct Interpreter {
    pid: Pid,
    release: Release,
    runtime: u64,
    variable_class: Option<u64>,
}

#[derive(Default)]
struct Exports {
    runtime: Option<u64>,
    variable_class: Option<u64>,
    version: Option<u32>,
    since_3_9: bool,
    since_3_10: bool,
    free_threaded: bool,
}

/// `None` if `file` does not hold CPython for x86-64.
pub fn inspect(file: &File) -> Result<Option<Binary>, Refusal> {
    let Some(
        exports @ Exports {
            runtime: Some(runtime),
            ..
        },
    ) = exports(file)
    else {
        return Ok(None);
    };
    let [major, minor, ..] = match exports {
        Exports {
            free_threaded: true,
            ..
        } => return Err(Refusal::FreeThreaded),
        Exports {
            version: Some(version),
            ..
        } => version.to_be_bytes(),
        Exports {
            since_3_10: true, ..
        } => [3, 10, 0, 0],
        Exports {
            since_3_9: true, ..
        } => [3, 9, 0, 0],
        _ => return Err(Refusal::Old),
    };
    let release = releases::find(major, minor).ok_or(Refusal::Unknown(major, minor))?;
    Ok(Some(Binary {
        release,
        runtime,
        variable_class: exports.variable_class,
    }))
}

fn exports(file: &File) -> Option<Exports> {
    let data = &ReadCache::new(file);
    let header = elf::FileHeader64::<object::Endianness>::parse(data).ok()?;
    if header.e_machine(Little) != elf::EM_X86_64
        || header.e_shnum(Little) == 0
        || header.e_phnum(Little) == elf::PN_XNUM
    {
        return None;
    }
    let sections = header.section_headers(Little, data).ok()?;
    let symbols = sections
        .iter()
        .find(|section| section.sh_type(Little) == elf::SHT_DYNSYM)?;
    let names = sections.get(symbols.sh_link(Little) as usize)?;
    if symbols.sh_size(Little).max(names.sh_size(Little)) > TABLE_LIMIT {
        return None;
    }
    let names = names.data(Little, data).ok()?;
    let segments = header.program_headers(Little, data).ok()?;
    let loaded = || {
        segments
            .iter()
            .filter(|segment| segment.p_type(Little) == elf::PT_LOAD)
    };
    let first = loaded().next()?;
    let start = first.p_vaddr(Little).wrapping_sub(first.p_offset(Little));
    let word_at = |address: u64| {
        let offset = loaded().find_map(|segment| {
            let within = address
                .checked_sub(segment.p_vaddr(Little))
                .filter(|&within| within < segment.p_filesz(Little))?;
            segment.p_offset(Little).checked_add(within)
        })?;
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, offset).ok()?;
        Some(u32::from_le_bytes(bytes))
    };

    let mut exports = Exports::default();
    let symbols: &[elf::Sym64<object::Endianness>] = symbols.data_as_array(Little, data).ok()?;
    for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(Little)) {
        let name = names.get(symbol.st_name(Little) as usize..)?;
        match name
            .get(..32)
            .unwrap_or(name)
            .split(|&byte| byte == 0)
            .next()?
        {
            b"_PyRuntime" => exports.runtime = Some(symbol.st_value(Little).wrapping_sub(start)),
            b"PyContextVar_Type" => {
                exports.variable_class = Some(symbol.st_value(Little).wrapping_sub(start))
            }
            // Exported from 3.11 on.
            b"Py_Version" => exports.version = Some(word_at(symbol.st_value(Little))?),
            b"PyIter_Send" => exports.since_3_10 = true,
            b"PyCMethod_New" => exports.since_3_9 = true,
            b"_Py_DecRefShared" => exports.free_threaded = true,
            _ => {}
        }
    }
    Some(exports)
}

impl Binary {
    /// `first` is the lowest of the file's mappings among `maps`.
    pub fn loaded(
        self,
        pid: Pid,
        first: &MemoryMap,
        maps: &[MemoryMap],
    ) -> Result<Interpreter, Refusal> {
        let mut release = self.release;
        if maps.iter().any(is_musl) {
            release.layout.libc = Libc::MUSL;
        }
        Ok(Interpreter {
            pid,
            release,
            runtime: first.address.0.wrapping_add(self.runtime),
            variable_class: self
                .variable_class
                .map(|class| first.address.0.wrapping_add(class)),
        })
    }
}

/// musl's loader is its C library too, so the kernel has mapped it by the end of the exec. Alpine names the file
/// after the one and musl's own makefile after the other; glibc's `libc.so` is a linker script, and never mapped.
fn is_musl(mapping: &MemoryMap) -> bool {
    super::is_named(mapping, "ld-musl")
        || super::is_named(mapping, "libc.so") && !super::is_named(mapping, "libc.so.")
}

impl Interpreter {
    pub fn layout(&self) -> Layout {
        self.release.layout
    }

    pub fn version(&self) -> String {
        format!("3.{}", self.release.minor)
    }
}
