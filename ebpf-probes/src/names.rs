//! Sends the text behind an id once, rather than with every call that uses it.

use aya_ebpf::{macros::map, maps::LruHashMap};
use kernspan_common::{
    context::{Miss, Service},
    mix,
    process::Facts,
    record::{Counter, Kind, Resource},
};

use crate::{
    bpf,
    maps::count,
    ring::{self, Written},
};

/// When each id's text was last sent. The agent remembers more ids than this.
#[map]
static SENT: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// A text is sent again after this long: a directory above a file may have been renamed.
const FRESH_NS: u64 = 2_000_000_000;

/// Calls `send` unless the agent has the text of `id` already.
#[inline(always)]
pub fn ensure_sent(id: u64, send: impl FnOnce() -> Written) {
    let now = bpf::now();
    // SAFETY: the value is copied out at once.
    if unsafe { SENT.get(id) }.is_some_and(|&sent| now < sent.wrapping_add(FRESH_NS)) {
        return;
    }
    if send() == Written::Yes {
        let _ = SENT.insert(id, now, 0);
    } else {
        count(Counter::NoteLost, 1);
    }
}

/// The service is read here, and not by the agent, as a short program is gone before the agent could look.
#[inline(always)]
pub fn ensure_resource_sent(
    process: &Facts,
    address: u64,
    read: impl FnOnce(&mut Service) -> Result<(), Miss>,
) {
    ensure_sent(mix(mix(0, process.id.bits()), address), || {
        ring::write(|record: &mut Resource| {
            record.kind = Kind::RESOURCE;
            record.process = process.id;
            record.address = address;
            record.pid = process.pid;
            record.vpid = process.vpid;
            record.service.count = 0;
            record.complete = read(&mut record.service).is_ok().into();
            true
        })
    });
}
