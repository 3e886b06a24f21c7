//! A call's path argument. It is read at the exit, when the kernel has paged it in; exec's at the entry.

use bytemuck::Zeroable;
use kernspan_common::{
    context::Miss,
    memory::Memory,
    mix,
    record::{Call, Counter, Kind, Name, NameForm, Subject, SubjectKind},
    shape::Operand,
};

use crate::{
    bpf::{self, User},
    descriptor::File,
    maps::count,
    ring::{self, WithTail, Written},
    thread::Thread,
};

const AT_FDCWD: i32 = -100;

/// Most paths fit the short tail. The long one has room to tell `PATH_MAX` bytes from more.
const SHORT_TAIL: usize = 160;
const LONG_TAIL: usize = 4096 + 8;

#[inline(always)]
fn path_address(thread: &Thread) -> u64 {
    let after_directory = u8::from(thread.shape.operand == Operand::PATH_AT);
    thread.argument(thread.shape.argument.wrapping_add(after_directory))
}

/// The directory that the path starts from, unless the path is known to be absolute.
#[inline(always)]
pub fn start_of_path(thread: &Thread) -> Result<File, Miss> {
    if User.at::<u8>(path_address(thread), 0) == Ok(b'/') {
        return Err(Miss::NoSpan);
    }
    let directory = thread.argument(thread.shape.argument);
    if thread.shape.operand == Operand::PATH_AT && directory as i32 != AT_FDCWD {
        File::of_descriptor(directory)
    } else {
        File::working_directory()
    }
}

/// Writes the finished call with its path, unless it has none: it then acts on its descriptor, or on nothing.
#[inline(always)]
pub fn write_call_with_path(thread: &mut Thread) -> bool {
    let address = path_address(thread);
    match User.at::<u8>(address, 0) {
        Ok(1..) => {}
        first => {
            let directory = thread.argument(thread.shape.argument) as i32;
            let has_descriptor = thread.shape.operand == Operand::PATH_AT && directory != AT_FDCWD;
            if !has_descriptor || (first.is_err() && address != 0) {
                thread.call.key.subject = Subject::zeroed();
            }
            return false;
        }
    }
    let written = match write_call::<SHORT_TAIL>(&thread.call, address) {
        Written::Declined => write_call::<LONG_TAIL>(&thread.call, address),
        written => written,
    };
    match written {
        Written::Yes => {}
        Written::RingFull => count(Counter::RingFull, 1),
        Written::Declined => thread.call.key.subject = Subject::zeroed(),
    }
    written != Written::Declined
}

#[inline(always)]
fn write_call<const N: usize>(call: &Call, address: u64) -> Written {
    ring::write(|record: &mut WithTail<Call, N>| {
        let Some(length) = bpf::read_string(address, &mut record.tail) else {
            return false;
        };
        let cut = length == N - 1;
        record.header = *call;
        record.header.tail_length = length as u16;
        record.header.tail_cut = cut.into();
        !cut || N == LONG_TAIL
    })
}

/// Sends the path as a name of its own, and makes that the call's subject.
#[inline(always)]
pub fn name_path_now(thread: &mut Thread) {
    let address = path_address(thread);
    let id = mix(bpf::now(), thread.call.tid.into());
    let subject = &mut thread.call.key.subject;
    let base = if subject.kind == SubjectKind::FILE {
        subject.words[0]
    } else {
        0
    };
    let written = ring::write(|record: &mut WithTail<Name, LONG_TAIL>| {
        let Some(length) = bpf::read_string(address, &mut record.tail) else {
            return false;
        };
        let cut = (length == LONG_TAIL - 1).into();
        record.header = Name {
            kind: Kind::NAME,
            form: NameForm::ARGUMENT,
            id,
            base,
            length: length as u32,
            cut,
        };
        true
    });
    *subject = Subject::zeroed();
    match written {
        Written::Yes => (subject.kind, subject.words[0]) = (SubjectKind::FILE, id),
        Written::RingFull => count(Counter::NoteLost, 1),
        Written::Declined => {}
    }
}
