//! Recognises CPython, in an executable or a library, by the symbols that it must export.

mod methods;
mod releases;
mod sdk;

use kernspan_common::context::python::{Layout, Libc};
use nix::unistd::Pid;
use procfs::process::MemoryMap;

use self::releases::Release;
use super::elf::Elf;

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
    version: Option<u64>,
    since_3_9: bool,
    since_3_10: bool,
    free_threaded: bool,
}

/// `None` if `file` does not hold CPython.
pub(super) fn inspect(file: &Elf) -> Result<Option<Binary>, super::Refusal> {
    let mut exports = Exports::default();
    file.exports(|name, address| match name {
        b"_PyRuntime" => exports.runtime = Some(address),
        b"PyContextVar_Type" => exports.variable_class = Some(address),
        // Exported from 3.11 on.
        b"Py_Version" => exports.version = Some(address),
        b"PyIter_Send" => exports.since_3_10 = true,
        b"PyCMethod_New" => exports.since_3_9 = true,
        b"_Py_DecRefShared" => exports.free_threaded = true,
        _ => {}
    })?;
    let Some(runtime) = exports.runtime else {
        return Ok(None);
    };
    if exports.free_threaded {
        return Err(Refusal::FreeThreaded.into());
    }
    let [major, minor, ..] = match exports.version {
        Some(address) => file.u32_at(address)?.to_be_bytes(),
        None if exports.since_3_10 => [3, 10, 0, 0],
        None if exports.since_3_9 => [3, 9, 0, 0],
        None => return Err(Refusal::Old.into()),
    };
    let start = file.start()?;
    Ok(Some(Binary {
        release: releases::find(major, minor).ok_or(Refusal::Unknown(major, minor))?,
        runtime: runtime.wrapping_sub(start),
        variable_class: exports
            .variable_class
            .map(|class| class.wrapping_sub(start)),
    }))
}

impl Binary {
    /// `first` is the lowest of the file's mappings among `maps`.
    pub fn loaded(self, pid: Pid, first: &MemoryMap, maps: &[MemoryMap]) -> Interpreter {
        let mut release = self.release;
        if maps.iter().any(is_musl) {
            release.layout.libc = Libc::MUSL;
        }
        Interpreter {
            pid,
            release,
            runtime: first.address.0.wrapping_add(self.runtime),
            variable_class: self
                .variable_class
                .map(|class| first.address.0.wrapping_add(class)),
        }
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
