//! The names of system calls and errors, and what their results mean.

use std::borrow::Cow;

use kernspan_common::{
    record::I386_CALL,
    uring::{OPERATIONS, URING_OPERATION},
};
use syscalls::{Errno as E, Sysno, x86};

/// A call's number, as records have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syscall(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub u16);

impl Syscall {
    /// A call newer than the table is `syscall_N`.
    pub fn name(self) -> Cow<'static, str> {
        if let Some((name, _)) = self.operation() {
            return format!("io_uring {name}").into();
        }
        let number = self.0 & !I386_CALL;
        let (name, unknown) = if number == self.0 {
            (self.native().map(|call| call.name()), "syscall")
        } else {
            (
                x86::Sysno::new(number as usize).map(|call| call.name()),
                "syscall_i386",
            )
        };
        name.map_or_else(|| format!("{unknown}_{number}").into(), Cow::from)
    }

    /// The 64-bit call that this is, or that this io_uring operation is like.
    fn native(self) -> Option<Sysno> {
        Sysno::new(self.0 as usize).or_else(|| self.operation()?.1.parse().ok())
    }

    fn operation(self) -> Option<(&'static str, &'static str)> {
        let opcode = u8::try_from(self.0 ^ URING_OPERATION).ok()?;
        let (_, name, like) = OPERATIONS.iter().find(|(own, ..)| *own == opcode)?;
        Some((name, like))
    }

    pub fn moves_bytes(self) -> bool {
        use Sysno::*;
        self.writes_bytes()
            || matches!(
                self.native(),
                Some(read | pread64 | readv | preadv | preadv2 | recvfrom | recvmsg | getrandom)
            )
    }

    fn writes_bytes(self) -> bool {
        use Sysno::*;
        matches!(
            self.native(),
            Some(
                write
                    | pwrite64
                    | writev
                    | pwritev
                    | pwritev2
                    | sendto
                    | sendmsg
                    | sendfile
                    | splice
                    | tee
                    | vmsplice
                    | copy_file_range
            )
        )
    }

    /// An address would give away the process's layout, and say nothing. A 32-bit call might return one.
    pub fn has_telling_result(self) -> bool {
        use Sysno::*;
        !self.moves_bytes()
            && !matches!(
                self.native(),
                None | Some(mmap | mremap | brk | shmat | map_shadow_stack)
            )
    }

    /// Whether this failure means that data or a connection was lost, rather than "not now" or "not there".
    pub fn loses_work(self, errno: Errno) -> bool {
        use Sysno::*;
        let errno = errno.known();
        if matches!(
            errno,
            E::EAGAIN | E::EINTR | E::EINPROGRESS | E::EALREADY | E::EISCONN | E::ENOENT
        ) {
            return false;
        }
        match self.native() {
            // Libraries try these, and fall back to read and write.
            Some(sendfile | splice | copy_file_range) => !matches!(
                errno,
                E::EINVAL | E::EXDEV | E::ENOSYS | E::EOPNOTSUPP | E::EBADF
            ),
            Some(connect | fsync | fdatasync | sync_file_range | syncfs | msync | sendmmsg) => true,
            _ => self.writes_bytes() || matches!(errno, E::EIO | E::ENOSPC | E::EDQUOT),
        }
    }
}

impl Errno {
    /// `None` for 0. The tracepoint sees an interrupted call's `ERESTART…`, which no process ever does.
    pub fn from_record(number: u16) -> Option<Self> {
        match number {
            0 => None,
            512..=514 | 516 => Some(Self(E::EINTR.into_raw() as u16)),
            _ => Some(Self(number)),
        }
    }

    pub fn name(self) -> Cow<'static, str> {
        self.known()
            .name()
            .map_or_else(|| format!("errno_{}", self.0).into(), Cow::from)
    }

    fn known(self) -> E {
        E::new(self.0.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(call: Sysno) -> Syscall {
        Syscall(call as u32)
    }

    fn errno(errno: E) -> Errno {
        Errno(errno.into_raw() as u16)
    }

    #[test]
    fn a_32_bit_call_is_named_from_its_own_table_and_not_decoded() {
        assert_eq!(Syscall(20).name(), "writev");
        assert_eq!(Syscall(20 | I386_CALL).name(), "getpid");
        assert!(!Syscall(20 | I386_CALL).moves_bytes());
    }

    #[test]
    fn every_io_uring_operation_is_like_a_system_call() {
        for &(opcode, name, _) in OPERATIONS {
            let operation = Syscall(URING_OPERATION | u32::from(opcode));
            assert_eq!(operation.name(), format!("io_uring {name}"));
            assert!(operation.native().is_some(), "{name}");
        }
    }

    #[test]
    fn unknown_numbers_are_spelled_out() {
        assert_eq!(Syscall(999).name(), "syscall_999");
        assert_eq!(Syscall(0x4000_0001).name(), "syscall_1073741825");
        assert_eq!(Syscall(999 | I386_CALL).name(), "syscall_i386_999");
        assert_eq!(Errno(4000).name(), "errno_4000");
    }

    #[test]
    fn a_restarted_call_was_interrupted() {
        assert_eq!(Errno::from_record(512).unwrap().name(), "EINTR");
    }

    #[test]
    fn only_lost_work_is_an_error() {
        assert!(call(Sysno::write).loses_work(errno(E::EPIPE)));
        assert!(call(Sysno::connect).loses_work(errno(E::ECONNREFUSED)));
        assert!(call(Sysno::read).loses_work(errno(E::EIO)));
        assert!(!call(Sysno::write).loses_work(errno(E::EAGAIN)));
        assert!(!call(Sysno::connect).loses_work(errno(E::ENOENT)));
        assert!(!call(Sysno::openat).loses_work(errno(E::EACCES)));
        assert!(!call(Sysno::copy_file_range).loses_work(errno(E::EXDEV)));
    }
}
