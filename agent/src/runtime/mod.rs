//! Finds out which runtime a process runs, and how to read its spans. Each file is inspected once.

mod cache;
pub mod go;
mod memory;
pub mod python;

use std::{fs::File, io, os::unix::fs::MetadataExt, sync::Arc};

use nix::unistd::Pid;
use procfs::process::{MMapPath, MemoryMap, Process};

use self::cache::Cache;

pub enum Found {
    Go(GoProgram),
    Python(python::Interpreter),
}

pub struct GoProgram {
    pub binary: Arc<go::Binary>,
    pub file: File,
    pub identity: FileIdentity,
}

/// Why a process cannot be traced.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it has no OpenTelemetry SDK that kernspan can read: it runs neither Go nor CPython")]
    NoRuntime,
    #[error(transparent)]
    Go(#[from] go::Refusal),
    #[error(transparent)]
    Python(#[from] python::Refusal),
    #[error("it has exited, or is a kernel thread")]
    Gone,
    #[error("it cannot be inspected: {0}; run kernspan as root")]
    Unreadable(String),
    #[error("its executable has yet to be read; check the file system that holds it")]
    Busy,
}

impl Refusal {
    /// Whether it may be otherwise later: the loader maps an interpreter after the exec, and errors pass.
    pub fn may_pass(&self) -> bool {
        self.is_no_sdk() || matches!(self, Self::Unreadable(_) | Self::Busy)
    }

    /// Whether there is simply nothing to trace, as in most processes.
    pub fn is_no_sdk(&self) -> bool {
        matches!(
            self,
            Self::NoRuntime | Self::Gone | Self::Go(go::Refusal::NoSdk { .. })
        )
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(nix::libc::ESRCH)
        {
            Self::Gone
        } else {
            Self::Unreadable(error.to_string())
        }
    }
}

impl From<procfs::ProcError> for Refusal {
    fn from(error: procfs::ProcError) -> Self {
        match error {
            procfs::ProcError::NotFound(_) => Self::Gone,
            procfs::ProcError::Io(error, _) => error.into(),
            other => Self::Unreadable(other.to_string()),
        }
    }
}

/// A file as it is now: rewriting it changes its identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

impl FileIdentity {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

#[derive(Clone)]
enum Contents {
    Go(Arc<go::Binary>),
    Python(python::Binary),
    Other,
}

#[derive(Default)]
pub struct Inspector {
    files: Cache<Contents>,
}

impl Inspector {
    pub fn process(&self, pid: Pid) -> Result<Found, Refusal> {
        let process = Process::new(pid.as_raw())?;
        let file = process.open_relative("exe")?;
        let (identity, contents) = self.contents(&file)?;
        if let Contents::Go(binary) = contents {
            return Ok(Found::Go(GoProgram {
                binary,
                identity,
                file,
            }));
        }
        let maps = process.maps()?.0;
        if let Contents::Python(binary) = contents {
            let mapping = maps
                .iter()
                .find(|map| map.inode == identity.inode)
                .ok_or(Refusal::Gone)?;
            return Ok(Found::Python(binary.loaded(pid, mapping, &maps)?));
        }
        for mapping in maps
            .iter()
            .filter(|map| map.offset == 0 && is_named(map, "libpython"))
        {
            // This reaches the library in any mount namespace, and after an upgrade has replaced it.
            let (start, end) = mapping.address;
            // The loader splits a mapping just after it makes it.
            let Ok(library) = process.open_relative(format!("map_files/{start:x}-{end:x}")) else {
                continue;
            };
            if let (_, Contents::Python(binary)) = self.contents(&library)? {
                return Ok(Found::Python(binary.loaded(pid, mapping, &maps)?));
            }
        }
        Err(Refusal::NoRuntime)
    }

    /// For a program that has yet to start.
    pub fn go_program(&self, file: File) -> Option<GoProgram> {
        match self.contents(&file) {
            Ok((identity, Contents::Go(binary))) => Some(GoProgram {
                binary,
                identity,
                file,
            }),
            _ => None,
        }
    }

    fn contents(&self, file: &File) -> Result<(FileIdentity, Contents), Refusal> {
        let identity = FileIdentity::of(file)?;
        let contents = self
            .files
            .get_or_read(identity, || match go::inspect(file) {
                Ok(Some(binary)) => Ok(Contents::Go(binary.into())),
                Ok(None) => python::inspect(file)
                    .map(|binary| binary.map_or(Contents::Other, Contents::Python))
                    .map_err(Refusal::from),
                Err(go::Refusal::Unreadable { cause }) => Err(Refusal::Unreadable(cause)),
                Err(refusal) => Err(refusal.into()),
            });
        Ok((identity, contents?))
    }
}

fn is_named(mapping: &MemoryMap, prefix: &str) -> bool {
    let MMapPath::Path(path) = &mapping.pathname else {
        return false;
    };
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
