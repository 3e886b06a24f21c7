//! Finds out which runtime a process runs, and how to read its spans. Each file is inspected once.

mod cache;
mod elf;
mod examine;
pub mod go;
mod memory;
mod overlay;
pub mod python;

use std::{
    fs::File,
    hash::{DefaultHasher, Hasher},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
};

use nix::unistd::Pid;
use procfs::process::{MMapPath, MemoryMap, Process};

use self::{cache::Cache, elf::Elf};
pub use self::{
    elf::Flaw,
    examine::{Examination, Language, Sdk},
};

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
    #[error("its executable or libpython {0}")]
    Flawed(#[from] Flaw),
    #[error(
        "its executable was changed on overlayfs while it ran (by chmod, chown or touch), and can no longer be probed; restart it"
    )]
    CopiedUp,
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
        self.is_no_sdk() || matches!(self, Self::Unreadable(_) | Self::Busy | Self::Flawed(_))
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
    /// A hash of the first page, which has the headers and the build id. An image that is mounted where another was
    /// can repeat all the rest: a reproducible build has fixed times, and device numbers are reused.
    first_page: u64,
}

impl FileIdentity {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let (mut page, mut hasher) = ([0; 4096], DefaultHasher::new());
        let length = file.read_at(&mut page, 0)?;
        hasher.write(&page[..length]);
        Ok(Self {
            first_page: hasher.finish(),
            device: metadata.dev(),
            inode: metadata.ino(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

#[derive(Clone)]
pub enum Contents {
    Go(Arc<go::Binary>),
    Python(python::Binary),
    Other,
}

impl Contents {
    pub fn of(file: &File) -> Result<Self, Refusal> {
        match go::inspect(file) {
            Ok(Some(binary)) => Ok(Self::Go(binary.into())),
            Ok(None) => match Elf::open(file)? {
                Some(elf) => Ok(python::inspect(&elf)?.map_or(Self::Other, Self::Python)),
                None => Ok(Self::Other),
            },
            Err(go::Refusal::Unreadable { cause }) => Err(Refusal::Unreadable(cause)),
            Err(refusal) => Err(refusal.into()),
        }
    }
}

#[derive(Default)]
pub struct Inspector {
    files: Cache<Contents>,
}

impl Inspector {
    /// Files are opened through the links in `/proc`, never by name. So they are reached in any mount namespace, and
    /// after an upgrade has deleted or replaced them.
    pub fn process(&self, pid: Pid) -> Result<Found, Refusal> {
        let process = Process::new(pid.as_raw())?;
        let file = process.open_relative("exe")?;
        let otherwise = match self.contents(&file) {
            Ok((identity, Contents::Go(binary))) => {
                return Ok(Found::Go(GoProgram {
                    binary,
                    identity,
                    file,
                }));
            }
            Ok((_, Contents::Python(binary))) => {
                let maps = process.maps()?.0;
                let first = first_mapping(&maps, entry_point(&process)?).ok_or(Refusal::Gone)?;
                return Ok(Found::Python(binary.loaded(pid, first, &maps)));
            }
            Ok((_, Contents::Other)) => Refusal::NoRuntime,
            Err(flawed @ Refusal::Flawed(_)) => flawed,
            Err(refusal) => return Err(refusal),
        };
        let maps = process.maps()?.0;
        for mapping in maps
            .iter()
            .filter(|map| map.offset == 0 && is_named(map, "libpython"))
        {
            let (start, end) = mapping.address;
            let library = match process.open_relative(format!("map_files/{start:x}-{end:x}")) {
                // The loader splits a mapping just after it makes it.
                Err(procfs::ProcError::NotFound(_)) => continue,
                library => library?,
            };
            if let (_, Contents::Python(binary)) = self.contents(&library)? {
                return Ok(Found::Python(binary.loaded(pid, mapping, &maps)));
            }
        }
        Err(otherwise)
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
        let contents = self.files.get_or_read(identity, || Contents::of(file));
        Ok((identity, contents?))
    }
}

/// The address at which the process's executable started to run.
fn entry_point(process: &Process) -> Result<u64, Refusal> {
    let entry = process.auxv()?.remove(&nix::libc::AT_ENTRY);
    entry.ok_or(Refusal::Gone)
}

fn mapping_at(maps: &[MemoryMap], address: u64) -> Option<&MemoryMap> {
    (maps.iter()).find(|map| (map.address.0..map.address.1).contains(&address))
}

/// The lowest mapping of the file that is mapped at `address`. Mappings are compared only with each other: on
/// overlayfs and btrfs their device and inode numbers are not those that `stat` gives.
fn first_mapping(maps: &[MemoryMap], address: u64) -> Option<&MemoryMap> {
    let at = mapping_at(maps, address)?;
    (maps.iter())
        .find(|map| (map.dev, map.inode, &map.pathname) == (at.dev, at.inode, &at.pathname))
}

fn is_named(mapping: &MemoryMap, prefix: &str) -> bool {
    let MMapPath::Path(path) = &mapping.pathname else {
        return false;
    };
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
