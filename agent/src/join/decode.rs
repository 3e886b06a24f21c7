//! From the ring's bytes to typed records, with no copy.

use bytemuck::Pod;
use kernspan_common::record::{Call, Kind, Name, Resource, Verdict};

pub enum Record<'a> {
    /// With its path argument, or an empty tail.
    Call(&'a Call, &'a [u8]),
    Name(&'a Name, &'a [u8]),
    Resource(&'a Resource),
    Verdict(&'a Verdict),
    Swept,
}

/// `bytes` must be aligned to 8, as the ring's are.
pub fn decode(bytes: &[u8]) -> Option<Record<'_>> {
    Some(match *split::<Kind>(bytes)?.0 {
        Kind::CALL => {
            let (call, tail) = split::<Call>(bytes)?;
            Record::Call(call, tail.get(..call.tail_length.into())?)
        }
        Kind::NAME => {
            let (name, tail) = split::<Name>(bytes)?;
            Record::Name(name, tail.get(..name.length as usize)?)
        }
        Kind::RESOURCE => Record::Resource(split(bytes)?.0),
        Kind::VERDICT => Record::Verdict(split(bytes)?.0),
        Kind::SWEPT => Record::Swept,
        _ => return None,
    })
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(&T, &[u8])> {
    let (head, tail) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::try_from_bytes(head).ok()?, tail))
}
