//! Which argument of each system call is its path, descriptor or peer.

use kernspan_common::shape::{Buffer, Operand, Peer, Role, SHAPES, Shape};
use syscalls::Sysno::{self, *};

pub fn table() -> [Shape; SHAPES] {
    std::array::from_fn(|number| {
        Sysno::new(number).map_or(bytemuck::zeroed(), |call| {
            let (operand, argument) = operand(call);
            Shape {
                operand,
                argument,
                peer: peer(call),
                role: role(call),
                buffer: buffer(call),
                _padding: [0; 3],
            }
        })
    })
}

/// Of a call's two paths this is the first, and of its two descriptors the one written to. For `symlink` it is
/// the link, whose content need be no path.
#[rustfmt::skip]
fn operand(call: Sysno) -> (Operand, u8) {
    match call {
        read | write | pread64 | pwrite64 | readv | writev | preadv | pwritev | preadv2 | pwritev2 | lseek | close
        | dup | dup2 | dup3 | ioctl | fcntl | flock | fsync | fdatasync | sync_file_range | syncfs | ftruncate
        | fallocate | fadvise64 | readahead | fstat | fstatfs | fchdir | fchmod | fchown | getdents | getdents64
        | fgetxattr | fsetxattr | flistxattr | fremovexattr | cachestat | sendfile | vmsplice
        | connect | accept | accept4 | sendto | recvfrom | sendmsg | recvmsg | sendmmsg | recvmmsg | shutdown
        | bind | listen | getsockname | getpeername | setsockopt | getsockopt => (Operand::DESCRIPTOR, 0),
        tee => (Operand::DESCRIPTOR, 1),
        splice | copy_file_range | epoll_ctl => (Operand::DESCRIPTOR, 2),
        mmap => (Operand::MAPPED_FILE, 4),

        open | creat | stat | lstat | statfs | access | truncate | chdir | chroot | rename | link | unlink | mkdir
        | rmdir | mknod | readlink | chmod | chown | lchown | utime | utimes | getxattr | lgetxattr | setxattr
        | lsetxattr | listxattr | llistxattr | removexattr | lremovexattr | umount2 | execve => (Operand::PATH, 0),
        symlink | mount | inotify_add_watch => (Operand::PATH, 1),

        openat | openat2 | newfstatat | statx | faccessat | faccessat2 | renameat | renameat2 | linkat | unlinkat
        | mkdirat | mknodat | readlinkat | fchmodat | fchmodat2 | fchownat | futimesat | utimensat | getxattrat
        | setxattrat | listxattrat | removexattrat | file_getattr | file_setattr | name_to_handle_at | open_tree
        | execveat => (Operand::PATH_AT, 0),
        symlinkat => (Operand::PATH_AT, 1),

        _ => (Operand::NONE, 0),
    }
}

fn peer(call: Sysno) -> Peer {
    match call {
        connect => Peer::CONNECT,
        sendto => Peer::SENDTO,
        sendmsg => Peer::SENDMSG,
        recvfrom => Peer::RECVFROM,
        recvmsg => Peer::RECVMSG,
        accept | accept4 => Peer::ACCEPT,
        _ => Peer::NONE,
    }
}

fn role(call: Sysno) -> Role {
    match call {
        read | readv | recvfrom | recvmsg | recvmmsg | accept | accept4 => Role::RECEIVE,
        write | writev | sendto | sendmsg | sendmmsg | sendfile => Role::SEND,
        connect => Role::CONNECT,
        close => Role::CLOSE,
        listen => Role::LISTEN,
        epoll_create | epoll_create1 => Role::EPOLL_CREATE,
        epoll_ctl => Role::WATCH,
        execve | execveat => Role::EXEC,
        exit | exit_group | rt_sigreturn => Role::NO_RETURN,
        epoll_wait | epoll_pwait | epoll_pwait2 => Role::EPOLL_WAIT,
        _ => Role::OTHER,
    }
}

fn buffer(call: Sysno) -> Buffer {
    match call {
        read | write | recvfrom | sendto => Buffer::PLAIN,
        readv | writev => Buffer::VECTOR,
        recvmsg | sendmsg => Buffer::MESSAGE,
        _ => Buffer::NONE,
    }
}
