use console::measure_text_width;

use super::*;
use crate::{
    export::{encode, tests::write_to},
    view::{
        span::{self, Fold},
        store::Trace,
        tree::{self, MOST_ROWS},
        waterfall::{self, Canvas},
    },
};

fn draw_on(spans: Vec<Span>, width: Option<usize>, colour: bool) -> String {
    let trace = Trace {
        id: 0xabc,
        spans,
        dropped: 0,
    };
    waterfall::draw(trace, Canvas { width, colour })
}

fn draw(spans: Vec<Span>) -> String {
    draw_on(spans, Some(80), false)
}

fn order() -> Vec<Span> {
    let mut writes = kernel(app(3, 2, "write", 4..16), "/data/orders.db");
    let call = writes.call.as_mut().unwrap();
    call.bytes = 13_568;
    call.fold = Some(Fold {
        count: 212,
        total_ns: 1_900_000,
    });
    let mut connect = kernel(app(6, 5, "connect", 41..41), "[::1]:25");
    connect.call.as_mut().unwrap().errno = "ECONNREFUSED".into();
    connect.failed = true;
    let mut mail = app(5, 1, "notify", 40..47);
    mail.service = "mail".into();
    vec![
        connect,
        writes,
        kernel(app(4, 2, "fsync", 16..38), "/data/orders.db"),
        app(2, 1, "save", 2..39),
        mail,
        app(1, 0, "POST /orders", 0..48),
    ]
}

#[test]
fn kernel_spans_are_drawn_under_their_parents_in_time_order() {
    let expected = "\
trace 00000000000000000000000000000abc  48.0 ms
POST /orders  [orders]                      48.0 ms  ███████████████████████████
├─ save                                     37.0 ms   ████████████████████▉
│  ├─ write ×212  /data/orders.db  13.6 kB  1.90 ms    ░░░░░░
│  └─ fsync  /data/orders.db                22.0 ms           ████████████▍
└─ notify  [mail]                           7.00 ms                        ████
   └─ connect  [::1]:25  ECONNREFUSED          0 ns                         ▏

";
    assert_eq!(draw(order()), expected);
}

#[test]
fn colour_changes_nothing_but_the_colour() {
    let coloured = draw_on(order(), Some(80), true);
    assert!(coloured.contains('\x1b'));
    assert_eq!(console::strip_ansi_codes(&coloured), draw(order()));
}

#[test]
fn a_long_path_keeps_its_end_in_a_terminal_and_is_whole_in_a_pipe() {
    let path = format!("{}/orders.db", "/folder".repeat(40));
    let spans = vec![kernel(app(1, 0, "read", 0..1), &path)];
    assert!(draw(spans.clone()).contains("/folder/orders.db  1.00 ms"));
    assert!(draw_on(spans, None, false).contains(&path));
}

#[test]
fn hostile_text_stays_text() {
    let hostile = format!("\x1b[2J\r\n\u{202e}{}", "x".repeat(9_000));
    let spans = span::read(&encode(&[write_to(&hostile)]));
    let drawing = draw_on(spans.into_iter().map(|(_, s)| s).collect(), None, false);
    assert!(
        drawing.contains(r"write  \u{1b}[2J\r\n\u{202e}xxx"),
        "{drawing}"
    );
    assert!(drawing.len() < 2_000);
}

#[test]
fn calls_whose_parent_never_came_hang_under_a_stand_in() {
    let drawing = draw(vec![kernel(app(2, 0xf00, "read", 0..1), "/a")]);
    let lines: Vec<_> = drawing.lines().collect();
    assert!(lines[1].starts_with("(span 0000000000000f00 not received)  [orders]"));
    assert!(lines[2].starts_with("└─ read  /a"));
}

#[test]
fn cycles_and_repeats_show_each_span_once() {
    let links = [(1, 2), (2, 1), (2, 1), (3, 3), (4, 2)];
    let tree = tree::arrange(links.map(|(id, parent)| app(id, parent, "", 0..1)).into());
    let rows: Vec<_> = tree
        .rows
        .iter()
        .map(|r| (r.span.id, r.continues.len()))
        .collect();
    assert_eq!(rows, [(1, 0), (2, 1), (4, 2), (3, 0)]);
}

#[test]
fn a_huge_trace_keeps_what_was_slow_or_failed() {
    let mut spans: Vec<_> = (10..5_000).map(|id| app(id, 1, "quick", 1..3)).collect();
    spans.extend([
        app(1, 0, "root", 0..99),
        app(2, 1, "slow", 9..90),
        app(3, 1, "broken", 5..5),
    ]);
    spans.last_mut().unwrap().failed = true;
    let drawing = draw(spans);
    for expected in ["slow", "broken  error", "… 4793 shorter spans not shown"] {
        assert!(drawing.contains(expected), "{drawing}");
    }
}

#[test]
fn a_very_deep_trace_stays_readable() {
    let drawing = draw(
        (1..=10_000)
            .map(|id| app(id, id - 1, "recurse", 0..1))
            .collect(),
    );
    assert_eq!(drawing.matches("recurse").count(), MOST_ROWS);
    assert!(drawing.contains("…199 └─ recurse"), "{drawing}");
}

#[test]
fn any_trace_fits_any_width_and_loses_no_span() {
    let mut rng = fastrand::Rng::with_seed(7);
    for width in 0..200 {
        let count = rng.u64(1..20);
        let span = |id| {
            let (name, path) = (
                "界e\u{301}".repeat(rng.usize(..40)),
                "/語".repeat(rng.usize(..40)),
            );
            let mut span = kernel(app(id, rng.u64(..25), &name, 0..0), &path);
            span.start_ns = rng.u64(..) >> rng.u32(..64);
            span.end_ns = rng.u64(span.start_ns..);
            span
        };
        let spans: Vec<_> = (1..=count).map(span).collect();
        assert_eq!(tree::arrange(spans.clone()).hidden, 0);
        for line in draw_on(spans, Some(width), width % 2 == 0).lines() {
            assert!(measure_text_width(line) <= width, "{width}: {line}");
        }
    }
}
