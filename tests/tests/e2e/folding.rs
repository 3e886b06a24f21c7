//! Repeats of one call become one span, unless they are slow.

use std::time::Duration;

use kernspan_tests::{EVERY_CALL, Outcome, Span, Traced};

use crate::{GO, PYTHON};

const SLOW: Duration = Duration::from_millis(5);

/// The one span that holds all fast calls. On a busy machine any call can be slow.
fn the_fold<'a>(spans: &[&'a Span]) -> &'a Span {
    let is_slow_call = |span: &Span| span.count() == 1 && span.duration() >= SLOW;
    let rest: Vec<_> = spans.iter().filter(|span| !is_slow_call(span)).collect();
    let [fold] = rest[..] else {
        panic!("expected one fold: {rest:#?}")
    };
    let nanoseconds = |key| Duration::from_nanos(fold.number(key).unwrap().cast_unsigned());
    let (max, total) = (nanoseconds("kernel.max_ns"), nanoseconds("kernel.total_ns"));
    assert!(
        max < SLOW && max < total && total <= fold.duration(),
        "{fold:?}"
    );
    assert_eq!(fold.number("kernel.result"), None);
    fold
}

fn assert_writes_folded(outcome: &Outcome) {
    let mut writes = outcome.calls("writes", "write");
    // Go's runtime may write to wake its poller.
    writes.retain(|write| write.path() == Some(&outcome.path("writes.log")));
    let fold = the_fold(&writes);
    assert_eq!(writes.iter().map(|span| span.count()).sum::<u64>(), 10_000);
    assert_eq!(
        writes.iter().filter_map(|span| span.bytes()).sum::<i64>(),
        70_000
    );
    assert_eq!(fold.bytes(), Some(7 * fold.count().cast_signed()));
    let folded: u64 = outcome.spans.iter().map(|span| span.count() - 1).sum();
    assert_eq!(outcome.account.folded, folded);
}

#[test]
fn ten_thousand_writes_in_go_are_one_span_with_exact_totals() {
    assert_writes_folded(&Traced::through(GO, &[], &["writes 10000"]));
}

#[test]
fn ten_thousand_writes_in_python_are_one_span_with_exact_totals() {
    assert_writes_folded(&Traced::through(PYTHON, &[], &["calls.writes 10000"]));
}

#[test]
fn slow_calls_stay_single_among_folded_ones() {
    let outcome = Traced::through(
        PYTHON,
        &["--detail", "folded"],
        &["calls.fast_and_slow_sleeps"],
    );
    let sleeps = outcome.calls("sleeps", "clock_nanosleep");
    assert_eq!(sleeps.iter().map(|span| span.count()).sum::<u64>(), 153);
    assert!(the_fold(&sleeps).count() <= 150);
}

#[test]
fn detail_calls_gives_each_call_a_span() {
    for (runtime, scenario) in [(GO, "writes 10000"), (PYTHON, "calls.writes 10000")] {
        let outcome = Traced::through(runtime, EVERY_CALL, &[scenario]);
        let mut writes = outcome.calls("writes", "write");
        writes.retain(|write| write.bytes() == Some(7));
        assert_eq!(writes.len(), 10_000, "{runtime:?}");
        assert!(
            writes
                .iter()
                .all(|write| write.number("kernel.count").is_none())
        );
        assert_eq!(outcome.account.folded, 0);
    }
}
