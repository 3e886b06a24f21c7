//! The path of an open file, by a bounded walk up its dentries. `bpf_d_path` is closed to tracepoints, and
//! `/proc/PID/fd` would race with `close`.

use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    context::Miss,
    memory::Memory,
    mix,
    record::{CallKey, Kind, Name, NameForm, SubjectKind},
};

use crate::{
    bpf::{self, Kernel},
    maps::offset,
    names,
    ring::{self, WithTail, Written},
    task::Task,
};

/// `NAME_MAX` and a zero byte.
const PART: usize = 256;
const STEP_LIMIT: u32 = 256;

/// `struct path`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Path {
    mount: u64,
    pub dentry: u64,
}

impl Path {
    /// Pipes, sockets and event descriptors hang in no directory.
    #[inline(always)]
    pub fn is_nameless(self) -> Result<bool, Miss> {
        Ok(
            Kernel.word(self.dentry, offset!(dentry_parent))? == self.dentry
                && !self.is_mount_root()?,
        )
    }

    #[inline(always)]
    fn is_mount_root(self) -> Result<bool, Miss> {
        Ok(Kernel.word(self.mount, offset!(vfsmount_root))? == self.dentry)
    }

    /// Makes this path the subject of a call.
    #[inline(always)]
    pub fn describe(self, inode: u64, call: &mut CallKey) -> Result<(), Miss> {
        if self.is_nameless()? {
            return Ok(());
        }
        // Addresses and inode numbers are reused; the name's hash, which is salted with its directory, changes
        // with a rename.
        let mut id = mix(mix(mix(0, call.process.bits()), self.mount), self.dentry);
        id = mix(
            id,
            Kernel.word(self.dentry, offset!(dentry_hash_and_length))?,
        );
        id = mix(id, Kernel.word(inode, offset!(inode_number))?);
        id = mix(
            id,
            Kernel.at::<u32>(inode, offset!(inode_generation))?.into(),
        );
        let root: Self = Kernel.at(Task::current().field(offset!(task_fs))?, offset!(fs_root))?;
        names::ensure_sent(id, || match self.send::<{ 128 + PART }>(id, root, false) {
            Written::Declined => self.send::<{ 4096 + PART }>(id, root, true),
            written => written,
        });
        call.subject.kind = SubjectKind::FILE;
        call.subject.words[0] = id;
        Ok(())
    }

    #[inline(always)]
    fn send<const N: usize>(self, id: u64, root: Self, may_cut: bool) -> Written {
        ring::write(|record: &mut WithTail<Name, N>| {
            record.header = Name {
                kind: Kind::NAME,
                form: NameForm::WALK,
                id,
                base: 0,
                length: 0,
                cut: 0,
            };
            let mut place = self;
            Kernel.repeat(STEP_LIMIT, &mut place, |place, _| {
                *place != root && place.step_up(record).is_ok()
            });
            record.header.cut = (place != root).into();
            may_cut || place == root
        })
    }

    /// Moves to the directory above, adding the name left behind, or to where this mount hangs.
    #[inline(always)]
    fn step_up<const N: usize>(&mut self, record: &mut WithTail<Name, N>) -> Result<(), Miss> {
        if self.is_mount_root()? {
            let mount = self.mount.wrapping_sub(offset!(mount_vfsmount).into());
            let parent = Kernel.word(mount, offset!(mount_parent))?;
            if parent == mount {
                return Err(Miss::Unreadable);
            }
            self.dentry = Kernel.word(mount, offset!(mount_point))?;
            self.mount = parent.wrapping_add(offset!(mount_vfsmount).into());
            return Ok(());
        }
        let parent = Kernel.word(self.dentry, offset!(dentry_parent))?;
        if parent == self.dentry {
            return Err(Miss::Unreadable);
        }
        let name = Kernel.word(self.dentry, offset!(dentry_name))?;
        let length = (Kernel.word(self.dentry, offset!(dentry_hash_and_length))? >> 32) + 1;
        let used =
            bpf::at_most(record.header.length.into(), (N - PART) as u64).ok_or(Miss::TooLarge)?;
        // SAFETY: `used` leaves room for a part. Slicing would add a check that only the verifier can drop.
        let part = unsafe {
            &mut *record
                .tail
                .as_mut_ptr()
                .add(used as usize)
                .cast::<[u8; PART]>()
        };
        Kernel.read_part(name, length, part)?;
        record.header.length += length as u32;
        self.dentry = parent;
        Ok(())
    }
}
