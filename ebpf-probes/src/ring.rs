//! Writes records to the ring, in place.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated::{bpf_ringbuf_discard, bpf_ringbuf_reserve, bpf_ringbuf_submit},
    macros::map,
    maps::RingBuf,
};

use kernspan_common::record::{Counter, Verdict};

use crate::maps::{count, setting};

/// The agent sets the size.
#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// The reader is woken each time this many more bytes wait; else it comes by itself. A power of two.
#[unsafe(no_mangle)]
static WAKE_BYTES: u64 = 0;

/// A record's header and its tail.
#[repr(C)]
pub struct WithTail<H, const N: usize> {
    pub header: H,
    pub tail: [u8; N],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Written {
    Yes,
    Declined,
    RingFull,
}

/// Reserves a `T` of plain data for `fill` to write, which keeps it by returning true.
#[inline(always)]
pub fn write<T>(fill: impl FnOnce(&mut T) -> bool) -> Written {
    const RECORD_HEADER: u64 = 8;
    let ring = core::ptr::from_ref(&RECORDS).cast_mut().cast();
    // SAFETY: the reservation is this program's alone until it is given back below. It holds the bytes of older
    // records, which are valid for plain data.
    unsafe {
        let record = bpf_ringbuf_reserve(ring, size_of::<T>() as u64, 0);
        let Some(value) = record.cast::<T>().as_mut() else {
            return Written::RingFull;
        };
        let keep = fill(value);
        let waiting = RECORDS.query(BPF_RB_AVAIL_DATA.into());
        let step = setting(&WAKE_BYTES);
        let crossed = waiting >= step
            && waiting & step.wrapping_sub(1) < size_of::<T>() as u64 + RECORD_HEADER;
        let wake = if crossed {
            BPF_RB_FORCE_WAKEUP
        } else {
            BPF_RB_NO_WAKEUP
        }
        .into();
        if keep {
            bpf_ringbuf_submit(record, wake);
            Written::Yes
        } else {
            bpf_ringbuf_discard(record, wake);
            Written::Declined
        }
    }
}

/// Writes a copy of `record`, and says whether there was room.
#[inline(always)]
pub fn push<T: Copy>(record: &T) -> bool {
    let written = write(|slot: &mut T| {
        *slot = *record;
        true
    });
    written == Written::Yes
}

#[inline(always)]
pub fn push_verdict(verdict: &Verdict) {
    if !push(verdict) {
        count(Counter::NoteLost, 1);
    }
}
