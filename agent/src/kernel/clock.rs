//! Records are stamped by the boot clock, and spans by the wall clock.

use std::{fs, sync::LazyLock, time::Duration};

use nix::time::ClockId;

/// Nanoseconds since boot, suspends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelTime(pub u64);

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub u64);

/// How far the agent's time namespace sets its boot clock ahead of the kernel's, which the programs read. It is fixed
/// once a process has entered. A kernel with no time namespaces has no such file.
static BOOT_CLOCK_LEAD: LazyLock<i64> = LazyLock::new(|| {
    let offsets = fs::read_to_string("/proc/self/timens_offsets");
    boot_clock_lead(&offsets.unwrap_or_default()).unwrap_or(0)
});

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
        let (_, boot) = readings.min().unwrap_or_default();
        Self::with_boot_at(WallTime(boot.wrapping_add_signed(*BOOT_CLOCK_LEAD)))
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

/// Each line is a clock, signed seconds, and nanoseconds to add to them.
fn boot_clock_lead(offsets: &str) -> Option<i64> {
    let line = offsets
        .lines()
        .find_map(|line| line.strip_prefix("boottime"))?;
    let mut numbers = line
        .split_whitespace()
        .map(|number| number.parse::<i64>().ok());
    let (seconds, nanoseconds) = (numbers.next()??, numbers.next()??);
    seconds.checked_mul(1_000_000_000)?.checked_add(nanoseconds)
}

fn read(clock: ClockId) -> u64 {
    clock
        .now()
        .map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_negative_lead_has_its_nanoseconds_added() {
        let offsets = "monotonic          77         0\nboottime           -2 500000000\n";
        assert_eq!(super::boot_clock_lead(offsets), Some(-1_500_000_000));
    }
}
