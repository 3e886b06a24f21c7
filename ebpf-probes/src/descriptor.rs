//! From a descriptor of the current process to the file or socket behind it.

use bytemuck::{Pod, Zeroable};
use kernspan_common::{context::Miss, memory::Memory, mix, process::ProcessId, record::CallKey};

use crate::{
    bpf::Kernel,
    maps::offset,
    path::Path,
    socket::{self, Stream},
    task::Task,
};

const S_IFMT: u16 = 0o170_000;
const S_IFSOCK: u16 = 0o140_000;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct File {
    /// The `struct file`; 0 for the working directory, which has none.
    address: u64,
    path: Path,
}

impl File {
    #[inline(always)]
    pub fn of_descriptor(descriptor: u64) -> Result<Self, Miss> {
        let descriptor = descriptor as u32;
        let table = Kernel.word(
            Task::current().field(offset!(task_files))?,
            offset!(files_table),
        )?;
        if descriptor >= Kernel.at(table, offset!(table_size))? {
            return Err(Miss::NoSpan);
        }
        let files = Kernel.word(table, offset!(table_files))?;
        Self::at(Kernel.word(files.wrapping_add(u64::from(descriptor) << 3), 0)?)
    }

    #[inline(always)]
    pub fn at(address: u64) -> Result<Self, Miss> {
        Ok(Self {
            address,
            path: Kernel.at(address, offset!(file_path))?,
        })
    }

    #[inline(always)]
    pub fn working_directory() -> Result<Self, Miss> {
        let path = Kernel.at(Task::current().field(offset!(task_fs))?, offset!(fs_cwd))?;
        Ok(Self { address: 0, path })
    }

    #[inline(always)]
    pub fn is_watched_by_epoll(&self) -> bool {
        Kernel.word(self.address, offset!(file_epoll)) != Ok(0)
    }

    /// Whether it is a pipe, a socket or the like.
    #[inline(always)]
    pub fn is_channel(&self) -> bool {
        self.path.is_nameless() == Ok(true)
    }

    /// Fails for anything but a stream socket.
    #[inline(always)]
    pub fn stream(&self, process: ProcessId) -> Result<Stream, Miss> {
        let inode = Kernel.word(self.path.dentry, offset!(dentry_inode))?;
        if Kernel.at::<u16>(inode, offset!(inode_mode))? & S_IFMT != S_IFSOCK {
            return Err(Miss::NoSpan);
        }
        // Addresses are reused at once, and inode numbers after 2³² sockets.
        let number = Kernel.word(inode, offset!(inode_number))?;
        let key = mix(mix(mix(1, process.bits()), inode), number);
        Stream::new(
            *self,
            Kernel.word(self.address, offset!(file_private))?,
            key,
        )
    }

    /// Makes this file, or this socket's peer, the subject of a call.
    #[inline(always)]
    pub fn describe(&self, call: &mut CallKey) -> Result<(), Miss> {
        let inode = Kernel.word(self.path.dentry, offset!(dentry_inode))?;
        if Kernel.at::<u16>(inode, offset!(inode_mode))? & S_IFMT == S_IFSOCK
            && self.path.is_nameless()?
        {
            self.describe_socket(call)
        } else {
            self.path.describe(inode, call)
        }
    }

    #[inline(always)]
    pub fn describe_socket(&self, call: &mut CallKey) -> Result<(), Miss> {
        socket::describe_peer(Kernel.word(self.address, offset!(file_private))?, call)
    }
}
