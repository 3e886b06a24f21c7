//! Sockets, and a call's peer: from its socket, or from the address that it was given or gave back.

use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    connection::Side,
    context::Miss,
    kernel_offsets::ABSENT,
    memory::Memory,
    mix,
    record::{CallKey, Kind, Name, NameForm, Subject, SubjectKind},
    shape::Peer,
};

use crate::{
    bpf::{Kernel, User},
    descriptor::File,
    maps::offset,
    names,
    ring::{self, WithTail},
    thread::Thread,
};

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// `sun_path` is 108 bytes, after the family.
const SUN_PATH: u64 = 2;
const SUN_PATH_SIZE: u64 = 108;

const SOCK_STREAM: u16 = 1;

/// A stream socket.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stream {
    pub file: File,
    socket: u64,
    /// Its identity in one process, whichever descriptor it is reached by.
    pub key: u64,
}

impl Stream {
    #[inline(always)]
    pub fn new(file: File, socket: u64, key: u64) -> Result<Self, Miss> {
        match Kernel.at(socket, offset!(socket_type))? {
            SOCK_STREAM => Ok(Self { file, socket, key }),
            _ => Err(Miss::NoSpan),
        }
    }

    /// A socket that came from `accept`, at any time and in any process, is a copy of its listener: it has that one's
    /// backlog or, for Unix, its address.
    #[inline(always)]
    pub fn side(self) -> Result<Side, Miss> {
        let sock = Kernel.word(self.socket, offset!(socket_sock))?;
        if Kernel.at::<u16>(sock, offset!(sock_family))? != AF_UNIX {
            let backlog: u32 = Kernel.at(sock, offset!(sock_backlog))?;
            return Ok(if backlog == 0 {
                Side::CLIENT
            } else {
                Side::SERVER
            });
        }
        if offset!(unix_peer) == ABSENT {
            return Err(Miss::NoSpan);
        }
        let has_address = |sock| {
            Kernel
                .word(sock, offset!(unix_address))
                .map(|address| address != 0)
        };
        let peer = Kernel.word(sock, offset!(unix_peer))?;
        Ok(if peer != 0 && has_address(peer)? {
            Side::CLIENT
        } else if has_address(sock)? {
            Side::SERVER
        } else {
            Side::NEITHER
        })
    }
}

/// Takes the peer from a `struct socket`, if it has one.
#[inline(always)]
pub fn describe_peer(socket: u64, call: &mut CallKey) -> Result<(), Miss> {
    let sock = Kernel.word(socket, offset!(socket_sock))?;
    let family: u16 = Kernel.at(sock, offset!(sock_family))?;
    if family == AF_UNIX && offset!(unix_peer) != ABSENT {
        let address = Kernel.word(
            Kernel.word(sock, offset!(unix_peer))?,
            offset!(unix_address),
        )?;
        let length: u32 = Kernel.at(address, offset!(unix_address_length))?;
        return describe_unix(
            &Kernel,
            address.wrapping_add(offset!(unix_address_name).into()),
            length.into(),
            call,
        );
    }
    let port = u16::from_be(Kernel.at(sock, offset!(sock_peer_port))?);
    if port != 0 && family == AF_INET {
        call.subject = ipv4(Kernel.at(sock, offset!(sock_peer_v4))?, port);
    } else if port != 0 && family == AF_INET6 && offset!(sock_peer_v6) != ABSENT {
        call.subject = ipv6(Kernel.at(sock, offset!(sock_peer_v6))?, port);
    }
    Ok(())
}

/// Takes the peer from the `sockaddr` among a finished call's arguments, if there is one.
#[inline(always)]
pub fn describe_address_argument(thread: &mut Thread) -> Result<(), Miss> {
    let peer = thread.shape.peer;
    let [_, second, third, _, fifth, sixth, ..] = thread.arguments;
    let call = &mut thread.call.key;
    let received = matches!(peer, Peer::RECVFROM | Peer::RECVMSG);
    if received && (call.errno != 0 || call.subject.kind != SubjectKind::NONE) {
        return Ok(());
    }
    let [address, length] = match peer {
        Peer::CONNECT => [second, third],
        Peer::SENDTO => [fifth, sixth],
        Peer::RECVFROM => [fifth, User.at::<u32>(sixth, 0)?.into()],
        // `struct msghdr` starts with the address and its length.
        _ => User.at(second, 0)?,
    };
    describe_address(address, u64::from(length as u32), call)
}

/// Takes the peer from a `sockaddr` in the process's memory.
#[inline(always)]
pub fn describe_address(address: u64, length: u64, call: &mut CallKey) -> Result<(), Miss> {
    if address == 0 || length <= SUN_PATH {
        return Ok(());
    }
    let [family, port] = User.at::<[u16; 2]>(address, 0)?;
    match family {
        AF_INET if length >= 8 => call.subject = ipv4(User.at(address, 4)?, u16::from_be(port)),
        AF_INET6 if length >= 24 => call.subject = ipv6(User.at(address, 8)?, u16::from_be(port)),
        AF_UNIX => describe_unix(&User, address, length, call)?,
        _ => {}
    }
    Ok(())
}

#[inline(always)]
fn ipv4(address: u32, port: u16) -> Subject {
    Subject {
        kind: SubjectKind::IPV4,
        port: port.into(),
        words: [address.into(), 0],
    }
}

#[inline(always)]
fn ipv6(words: [u64; 2], port: u16) -> Subject {
    Subject {
        kind: SubjectKind::IPV6,
        port: port.into(),
        words,
    }
}

/// `address` is a `sockaddr_un` of `length` bytes. Its id is a hash of its path.
#[inline(always)]
fn describe_unix(
    memory: &impl Memory,
    address: u64,
    length: u64,
    call: &mut CallKey,
) -> Result<(), Miss> {
    let length = length.saturating_sub(SUN_PATH).min(SUN_PATH_SIZE);
    let mut words = [0u64; 14];
    memory.read_part(
        address.wrapping_add(SUN_PATH),
        length,
        bytemuck::bytes_of_mut(&mut words),
    )?;
    let id = words.iter().fold(length, |id, &word| mix(id, word));
    names::ensure_sent(id, || {
        ring::write(|record: &mut WithTail<Name, 112>| {
            record.header = Name {
                kind: Kind::NAME,
                form: NameForm::UNIX,
                id,
                base: 0,
                length: length as u32,
                cut: 0,
            };
            record.tail = bytemuck::must_cast(words);
            true
        })
    });
    call.subject = Subject {
        kind: SubjectKind::UNIX,
        words: [id, 0],
        ..Subject::zeroed()
    };
    Ok(())
}
