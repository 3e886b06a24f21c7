//! Records are stamped by the boot clock, and spans by the wall clock.

use std::time::Duration;

use nix::time::ClockId;

/// Nanoseconds since boot, suspends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelTime(pub u64);

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub u64);

/// How the two clocks stand to each other. Slewing moves both; a step moves one, so take a new reading often.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    wall_offset: u64,
}

impl Clock {
    pub fn now() -> Self {
        // Being preempted between readings would skew the result, so keep the quickest of a few.
        let readings = (0..3).map(|_| {
            let (before, wall, after) = (
                read(ClockId::CLOCK_BOOTTIME),
                read(ClockId::CLOCK_REALTIME),
                read(ClockId::CLOCK_BOOTTIME),
            );
            (after - before, wall.wrapping_sub(before.midpoint(after)))
        });
        Self::with_boot_at(WallTime(readings.min().unwrap_or_default().1))
    }

    pub fn with_boot_at(boot: WallTime) -> Self {
        Self {
            wall_offset: boot.0,
        }
    }

    pub fn wall(self, time: KernelTime) -> WallTime {
        WallTime(time.0.wrapping_add(self.wall_offset))
    }

    pub(super) fn wall_offset(self) -> u64 {
        self.wall_offset
    }
}

fn read(clock: ClockId) -> u64 {
    clock
        .now()
        .map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
