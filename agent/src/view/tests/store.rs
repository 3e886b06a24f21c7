use std::time::{Duration, Instant};

use super::*;
use crate::view::store::Store;

/// Feeds one trace by the schedule, and gives the second and the size of each drawing.
fn drawings(sdk_delay_ms: u64, arrivals: &[(u64, Span)]) -> Vec<(u64, usize)> {
    let (mut store, start) = (
        Store::new(Duration::from_millis(sdk_delay_ms)),
        Instant::now(),
    );
    let mut drawn = Vec::new();
    for second in 0..200 {
        let now = start + Duration::from_secs(second);
        drawn.extend(store.take_due(now).iter().map(|t| (second, t.spans.len())));
        for (_, span) in arrivals.iter().filter(|(at, _)| *at == second) {
            store.insert(1, span.clone(), now);
        }
    }
    drawn
}

fn root() -> Span {
    app(1, 0, "GET", 0..9)
}

fn read() -> Span {
    kernel(app(2, 1, "read", 1..2), "/a")
}

#[test]
fn a_trace_is_drawn_once_whichever_side_comes_first() {
    assert_eq!(drawings(200, &[(0, root()), (2, read())]), [(5, 2)]);
    assert_eq!(drawings(200, &[(0, read()), (5, root())]), [(8, 2)]);
    assert_eq!(drawings(5_000, &[(0, root()), (5, read())]), [(11, 2)]);
}

#[test]
fn an_open_parent_is_waited_for_but_not_for_ever() {
    assert_eq!(drawings(200, &[(0, read()), (25, root())]), [(28, 2)]);
    assert_eq!(drawings(200, &[(0, read())]), [(33, 1)]);
}

#[test]
fn a_caller_in_another_process_is_waited_for_briefly() {
    let mut server = app(1, 9, "GET", 0..9);
    server.remote_parent = true;
    assert_eq!(drawings(200, &[(0, server)]), [(6, 1)]);
}

#[test]
fn a_trace_that_never_falls_quiet_is_drawn_in_parts() {
    let arrivals: Vec<_> = (0..150).map(|second| (second, read())).collect();
    assert_eq!(drawings(200, &arrivals), [(120, 120), (182, 30)]);
}

#[test]
fn a_flood_of_calls_leaves_room_for_the_applications_spans() {
    let mut store = Store::new(Duration::ZERO);
    for span in std::iter::repeat_n(read(), 6_000).chain([root()]) {
        store.insert(1, span, Instant::now());
    }
    let trace = store.take_all().remove(0);
    assert_eq!((trace.spans.len(), trace.dropped), (5_001, 1_000));
}

#[test]
fn a_full_store_counts_what_it_drops_and_lets_traces_go_early() {
    let (mut store, now) = (Store::new(Duration::ZERO), Instant::now());
    (0..50_000).for_each(|trace| store.insert(trace, root(), now));
    let (early, rest) = (store.take_due(now).len(), store.take_all().len());
    assert!(early > 0 && rest > 0 && store.dropped > 0);
    assert_eq!(early + rest + store.dropped, 50_000);
}
