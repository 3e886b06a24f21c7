//! Where the running kernel keeps the fields that the programs read.
//!
//! rustc emits no CO-RE relocations, so the agent looks each field up in BTF and hands over the result.

use bytemuck::{Pod, Zeroable};

macro_rules! kernel_offsets {
    ($($field:ident: $path:literal,)*) => {
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        pub struct KernelOffsets {
            $(pub $field: u32,)*
        }

        impl KernelOffsets {
            pub const UNSET: Self = Self { $($field: 0,)* };

            /// `offset` is given a struct's name and the members that lead to a field, joined by dots; or the
            /// name of an enumerator, whose value it gives.
            pub fn resolve<E>(mut offset: impl FnMut(&'static str) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: offset($path)?,)* })
            }
        }
    };
}

kernel_offsets! {
    task_status: "task_struct.thread_info.status",
    task_thread_pointer: "task_struct.thread.fsbase",
    task_flags: "task_struct.flags",
    task_pid: "task_struct.pid",
    task_tgid: "task_struct.tgid",
    task_leader: "task_struct.group_leader",
    task_thread_pid: "task_struct.thread_pid",
    task_start: "task_struct.start_boottime",
    task_signal: "task_struct.signal",
    task_files: "task_struct.files",
    task_fs: "task_struct.fs",
    task_memory: "task_struct.mm",
    task_cgroups: "task_struct.cgroups",
    memory_code_pages: "mm_struct.exec_vm",
    cgroups_v2: "css_set.dfl_cgrp",
    cgroup_parent: "cgroup.self.parent",
    cgroup_node: "cgroup.kn",
    node_id: "kernfs_node.id",
    signal_live: "signal_struct.live",
    pid_level: "pid.level",
    pid_numbers: "pid.numbers",
    files_table: "files_struct.fdt",
    table_size: "fdtable.max_fds",
    table_files: "fdtable.fd",
    fs_root: "fs_struct.root",
    fs_cwd: "fs_struct.pwd",
    file_path: "file.f_path",
    file_private: "file.private_data",
    file_epoll: "file.f_ep",
    dentry_parent: "dentry.d_parent",
    dentry_hash_and_length: "dentry.d_name.hash_len",
    dentry_name: "dentry.d_name.name",
    dentry_inode: "dentry.d_inode",
    inode_mode: "inode.i_mode",
    inode_number: "inode.i_ino",
    inode_generation: "inode.i_generation",
    vfsmount_root: "vfsmount.mnt_root",
    mount_vfsmount: "mount.mnt",
    mount_parent: "mount.mnt_parent",
    mount_point: "mount.mnt_mountpoint",
    socket_type: "socket.type",
    socket_sock: "socket.sk",
    sock_backlog: "sock.sk_max_ack_backlog",
    sock_family: "sock.__sk_common.skc_family",
    sock_peer_port: "sock.__sk_common.skc_dport",
    sock_peer_v4: "sock.__sk_common.skc_daddr",
    sock_peer_v6: "sock.__sk_common.skc_v6_daddr",
    unix_peer: "unix_sock.peer",
    unix_address: "unix_sock.addr",
    unix_address_length: "unix_address.len",
    unix_address_name: "unix_address.name",
    uring_file: "io_kiocb.file",
    uring_opcode: "io_kiocb.opcode",
    uring_flags: "io_kiocb.flags",
    uring_user_data: "io_kiocb.cqe.user_data",
    uring_result: "io_kiocb.cqe.res",
    uring_accept_slot: "io_accept.file_slot",
    uring_open_slot: "io_open.file_slot",
    uring_close_slot: "io_close.file_slot",
    uring_close_descriptor: "io_close.fd",
    uring_connect_address: "io_connect.addr",
    uring_connect_length: "io_connect.addr_len",
    uring_multishot_bit: "REQ_F_APOLL_MULTISHOT_BIT",
}

/// Stands for a field of io_uring or of a socket family that this kernel lacks, or has as a module.
pub const ABSENT: u32 = u32::MAX;
