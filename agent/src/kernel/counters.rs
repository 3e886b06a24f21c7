//! Carries what the kernel counted into the [`Account`].

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray},
    programs::Program,
};
use kernspan_common::record::Counter;

use crate::account::{
    Account,
    Class::{self, Lost, Withheld},
    Reason,
};

const fn reason(class: Class, name: &'static str, advice: &'static str) -> Reason {
    Reason {
        class,
        stage: "kernel",
        name,
        advice,
    }
}

const COUNTED: [(Counter, Reason); Counter::COUNT as usize] = [
    (
        Counter::RingFull,
        reason(
            Lost,
            "ring_full",
            "the ring buffer was full, and calls were dropped; raise --ring-mib, sample fewer traces, or give the agent more CPU",
        ),
    ),
    (
        Counter::NoteLost,
        reason(
            Lost,
            "note_lost",
            "the ring buffer had no room for a path, a service's name or a span's end; raise --ring-mib",
        ),
    ),
    (
        Counter::ThreadTableFull,
        reason(
            Lost,
            "thread_table_full",
            "more than 16,384 threads are being traced, and calls were dropped; name fewer targets",
        ),
    ),
    (
        Counter::ProcessTableFull,
        reason(
            Lost,
            "process_table_full",
            "there are more than 16,384 targets, and new processes are not traced; name fewer",
        ),
    ),
    (
        Counter::SpanTableFull,
        reason(
            Lost,
            "span_table_full",
            "more than 65,536 sampled Go spans are open, and some get no calls; look for spans that are never ended",
        ),
    ),
    (
        Counter::OperationUnseen,
        reason(
            Lost,
            "operation_unseen",
            "io_uring operations overflowed their completion queue, took over five minutes, or were more than 8,192 at once; enlarge that queue, or sample fewer traces",
        ),
    ),
    (
        Counter::Unreadable,
        reason(
            Lost,
            "context_unreadable",
            "a process's trace context was paged out or not laid out as expected; if this recurs, run `kernspan doctor --pid`",
        ),
    ),
    (
        Counter::TooLarge,
        reason(
            Lost,
            "context_too_large",
            "a Python context was too large to search; keep it under 5,000 variables and 256 OpenTelemetry keys",
        ),
    ),
    (
        Counter::Ambiguous,
        reason(
            Withheld,
            "ambiguous_span",
            "calls were left out, as their goroutine had spans open that were not nested in one trace",
        ),
    ),
    (
        Counter::Forked,
        reason(
            Withheld,
            "forked_span",
            "calls were left out, as their span was started by another process, before a fork",
        ),
    ),
    (
        Counter::UnknownSpan,
        reason(
            Withheld,
            "unknown_span",
            "calls were left out, as the current Python span was not one of the SDK's",
        ),
    ),
    (
        Counter::OutlivedParent,
        reason(
            Withheld,
            "outlived_parent",
            "calls were left out, as their span ended before they did",
        ),
    ),
    (
        Counter::EventLoopCallback,
        reason(
            Withheld,
            "event_loop_callback",
            "an event loop's reads, and the callbacks that they run, were left out, as they may be for any request",
        ),
    ),
    (
        Counter::SharedConnection,
        reason(
            Withheld,
            "shared_connection",
            "calls were left out, as their connection carries several requests at once",
        ),
    ),
    (
        Counter::OwnerTableFull,
        reason(
            Lost,
            "owner_table_full",
            "more than 16,384 Go connections are in use, or 256 spans of one process have subprocesses, and some get no calls; sample fewer traces",
        ),
    ),
];

const SKIPPED: Reason = reason(
    Lost,
    "program_skipped",
    "the kernel skipped runs of a program that was already running on that CPU; some may have been for a target",
);

pub struct Counters {
    map: PerCpuArray<MapData, u64>,
    reported: [u64; COUNTED.len()],
    reported_skips: u64,
}

impl Counters {
    pub fn new(map: PerCpuArray<MapData, u64>) -> Self {
        Self {
            map,
            reported: [0; _],
            reported_skips: 0,
        }
    }

    pub fn report(&mut self, programs: &Ebpf, account: &Account) -> Result<()> {
        let add = |reason, reported: &mut u64, total: u64| {
            account.add_missing(reason, total.saturating_sub(*reported));
            *reported = total.max(*reported);
        };
        for ((counter, reason), reported) in COUNTED.into_iter().zip(&mut self.reported) {
            add(
                reason,
                reported,
                self.map.get(&(counter as u32), 0)?.iter().sum(),
            );
        }
        let hooks = programs.programs().filter(|(name, _)| {
            ["sys_", "sched_", "io_uring_"]
                .iter()
                .any(|family| name.starts_with(family))
        });
        add(
            SKIPPED,
            &mut self.reported_skips,
            hooks.filter_map(|(_, program)| skips(program)).sum(),
        );
        Ok(())
    }
}

/// aya does not expose this figure.
fn skips(program: &Program) -> Option<u64> {
    let descriptor = program.fd().ok()?.as_fd().as_raw_fd();
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
    info.lines()
        .find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
}
