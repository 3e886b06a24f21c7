//! The io_uring operations that make spans: those that do the work of a system call.

/// In a record's call number, marks the rest as an opcode.
pub const URING_OPERATION: u32 = 1 << 29;

// From `enum io_uring_op`, which is part of the kernel's stable interface.
pub const ACCEPT: u8 = 13;
pub const CONNECT: u8 = 16;
pub const OPENAT: u8 = 18;
pub const CLOSE: u8 = 19;
pub const SEND: u8 = 26;
pub const OPENAT2: u8 = 28;

/// Each opcode, its name, and the system call whose rules for bytes and errors it shares.
pub const OPERATIONS: &[(u8, &str, &str)] = &[
    (1, "readv", "readv"),
    (2, "writev", "writev"),
    (3, "fsync", "fsync"),
    (4, "read_fixed", "read"),
    (5, "write_fixed", "write"),
    (8, "sync_file_range", "sync_file_range"),
    (9, "sendmsg", "sendmsg"),
    (10, "recvmsg", "recvmsg"),
    (ACCEPT, "accept", "accept"),
    (CONNECT, "connect", "connect"),
    (17, "fallocate", "fallocate"),
    (OPENAT, "openat", "openat"),
    (CLOSE, "close", "close"),
    (21, "statx", "statx"),
    (22, "read", "read"),
    (23, "write", "write"),
    (24, "fadvise", "fadvise64"),
    (25, "madvise", "madvise"),
    (SEND, "send", "sendto"),
    (27, "recv", "recvfrom"),
    (OPENAT2, "openat2", "openat2"),
    (30, "splice", "splice"),
    (33, "tee", "tee"),
    (34, "shutdown", "shutdown"),
    (35, "renameat", "renameat"),
    (36, "unlinkat", "unlinkat"),
    (37, "mkdirat", "mkdirat"),
    (38, "symlinkat", "symlinkat"),
    (39, "linkat", "linkat"),
    (41, "fsetxattr", "fsetxattr"),
    (42, "setxattr", "setxattr"),
    (43, "fgetxattr", "fgetxattr"),
    (44, "getxattr", "getxattr"),
    (45, "socket", "socket"),
    (47, "send_zc", "sendto"),
    (48, "sendmsg_zc", "sendmsg"),
    (55, "ftruncate", "ftruncate"),
    (56, "bind", "bind"),
    (57, "listen", "listen"),
    (60, "readv_fixed", "readv"),
    (61, "writev_fixed", "writev"),
];

#[inline(always)]
pub fn makes_span(opcode: u8) -> bool {
    const OPCODES: u64 = {
        let (mut opcodes, mut rest) = (0, OPERATIONS);
        while let [(opcode, ..), tail @ ..] = rest {
            opcodes |= 1 << *opcode;
            rest = tail;
        }
        opcodes
    };
    OPCODES
        .checked_shr(opcode.into())
        .is_some_and(|bits| bits & 1 != 0)
}
