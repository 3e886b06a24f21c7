//! The reading end of the ring of records.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct Ring(RingBuf<MapData>);

impl Ring {
    pub(super) fn new(ring: RingBuf<MapData>) -> Self {
        Self(ring)
    }

    /// Sleeps until the ring is filling or `bell` is readable, or for `longest`: the programs send no wake-up for a few records.
    pub fn wait(&self, longest: Duration, bell: BorrowedFd) {
        let timeout = PollTimeout::try_from(longest).unwrap_or(PollTimeout::MAX);
        // A signal only ends the wait early.
        let _ = poll(
            &mut [self.0.as_fd(), bell].map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
            timeout,
        );
    }

    /// Gives `take` up to `limit` records, and says whether more may be waiting.
    pub fn drain(&mut self, limit: usize, mut take: impl FnMut(&[u8])) -> bool {
        (0..limit).all(|_| self.0.next().map(|record| take(&record)).is_some())
    }
}
