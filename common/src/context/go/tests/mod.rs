mod heirs;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use super::*;
use crate::{memory::FakeMemory, record::Proviso};

#[derive(Default)]
pub(super) struct Tables {
    tops: RefCell<HashMap<Goroutine, SpanKey>>,
    frames: RefCell<HashMap<SpanKey, &'static Frame>>,
    births: RefCell<HashMap<SpanKey, &'static Births>>,
    pub verdicts: RefCell<Vec<(u64, bool)>>,
    pub memory: FakeMemory,
}

impl Notes for Tables {
    fn prepend(&self, first: &Cell<u64>, key: SpanKey, next: &Cell<u64>) -> bool {
        let open = first.get() != SpanKey::CLOSED.0;
        if open {
            next.set(first.replace(key.0));
        }
        open
    }
    fn take(&self, first: &Cell<u64>, rest: SpanKey) -> SpanKey {
        SpanKey(first.replace(rest.0))
    }
    fn top(&self, goroutine: Goroutine) -> Option<SpanKey> {
        self.tops.borrow().get(&goroutine).copied()
    }
    fn set_top(&self, goroutine: Goroutine, top: SpanKey) {
        self.tops.borrow_mut().insert(goroutine, top);
    }
    fn clear_top(&self, goroutine: Goroutine) {
        self.tops.borrow_mut().remove(&goroutine);
    }
    fn frame(&self, key: SpanKey) -> Option<&Frame> {
        self.frames.borrow().get(&key).copied()
    }
    fn open(&self, key: SpanKey, frame: Frame) -> bool {
        self.frames
            .borrow_mut()
            .insert(key, Box::leak(frame.into()))
            .is_none()
    }
    fn close(&self, frame: &Frame) -> bool {
        frame.ended.replace(1) == 0
    }
    fn forget(&self, key: SpanKey) {
        self.frames.borrow_mut().remove(&key);
    }
    fn judge(&self, heir: &Frame, confirmed: bool, _: Proviso) {
        self.verdicts
            .borrow_mut()
            .push((heir.goroutine.0, confirmed));
    }
    fn births(&self, key: SpanKey) -> Option<&Births> {
        self.births.borrow().get(&key).copied()
    }
    fn note_births(&self, key: SpanKey, fill: impl FnOnce(&mut Births)) {
        let births = Box::leak(bytemuck::zeroed::<Births>().into());
        fill(births);
        self.births.borrow_mut().insert(key, births);
    }
    fn forget_births(&self, key: SpanKey) {
        self.births.borrow_mut().remove(&key);
    }
}

type TestStack<'a> = Stack<'a, FakeMemory, Tables>;

impl Tables {
    pub fn is_empty(&self) -> bool {
        self.frames.borrow().is_empty()
            && self.tops.borrow().is_empty()
            && self.births.borrow().is_empty()
    }

    pub fn on(&self, goroutine: u64) -> TestStack<'_> {
        Stack {
            memory: &self.memory,
            notes: self,
            goroutine: Goroutine(goroutine),
            arming: Arming(1),
        }
    }
}

impl TestStack<'_> {
    pub fn start(&self, span: Started) -> Parent {
        self.any_start();
        self.push(&span);
        span.ids
    }

    pub fn call(&self) -> Result<u64, Miss> {
        self.current(true).map(|frame| frame.ids.span_id)
    }

    /// Ends a span, and says whether its calls are confirmed, if it has any.
    fn verdict(&self, ids: &Parent) -> Option<bool> {
        self.end(ids)
            .filter(|ending| ending.has_calls)
            .map(|ending| ending.confirmed)
    }
}

/// An internal span started by code of its own.
pub(super) fn span(trace: u64, id: u64, parent_id: u64) -> Started {
    let ids = Parent {
        trace_id: [trace, 7],
        span_id: id,
        resource: 0,
    };
    Started {
        ids,
        parent_id,
        site: id,
        kind: 1,
        remote_parent: false,
    }
}

#[test]
fn nested_spans_get_their_own_calls_at_any_depth_and_leave_nothing_behind() {
    let tables = Tables::default();
    let mut random = fastrand::Rng::with_seed(1);
    let mut open: [Vec<Parent>; 4] = Default::default();
    for id in 1..20_000 {
        let goroutine = random.usize(..open.len());
        let (stack, open) = (tables.on(goroutine as u64), &mut open[goroutine]);
        if id < 10_000 && random.u8(..5) < 3 {
            let (trace, parent) = open
                .last()
                .map_or((id, 0), |top| (top.trace_id[0], top.span_id));
            open.push(stack.start(span(trace, id, parent)));
        } else if let Some(top) = open.pop() {
            assert_eq!(stack.verdict(&top), Some(true));
        }
        assert_eq!(
            stack.call(),
            open.last().map(|top| top.span_id).ok_or(Miss::NoSpan)
        );
    }
    assert!(tables.is_empty());
}

#[test]
fn a_span_ended_elsewhere_is_void_and_uncovers_the_one_below() {
    let tables = Tables::default();
    let stack = tables.on(1);
    let request = stack.start(span(1, 1, 0));
    let handed_over = stack.start(span(1, 2, 1));
    assert_eq!(stack.call(), Ok(2));
    assert_eq!(tables.on(2).verdict(&handed_over), Some(false));
    assert_eq!(stack.verdict(&handed_over), None);
    assert_eq!(stack.call(), Ok(1));
    assert_eq!(stack.verdict(&request), Some(true));
}

#[test]
fn an_unsampled_start_silences_every_span_below() {
    let tables = Tables::default();
    let stack = tables.on(1);
    let batch = stack.start(span(1, 1, 0));
    assert_eq!(stack.call(), Ok(1));
    let step = stack.start(span(1, 2, 1));
    stack.any_start();
    assert_eq!(stack.call(), Err(Miss::Ambiguous));
    let child = stack.start(span(1, 3, 2));
    stack.end(&child);
    assert_eq!(stack.call(), Err(Miss::Ambiguous));
    stack.end(&step);
    assert_eq!(stack.call(), Err(Miss::Ambiguous));
    assert_eq!(stack.verdict(&batch), Some(true));
}

#[test]
fn a_span_of_another_trace_gets_its_calls_and_silences_the_one_below() {
    let tables = Tables::default();
    let stack = tables.on(1);
    stack.start(span(1, 1, 0));
    let message = stack.start(span(2, 2, 0));
    assert_eq!(stack.call(), Ok(2));
    assert_eq!(stack.verdict(&message), Some(true));
    assert_eq!(stack.call(), Err(Miss::Ambiguous));
}

#[test]
fn open_siblings_get_no_calls() {
    let tables = Tables::default();
    let by_parent = tables.on(1);
    by_parent.start(span(1, 2, 1));
    by_parent.start(span(1, 3, 1));
    assert_eq!(by_parent.call(), Err(Miss::Ambiguous));

    let by_site = tables.on(2);
    by_site.start(span(2, 4, 0));
    by_site.start(Started {
        site: 4,
        ..span(3, 5, 0)
    });
    assert_eq!(by_site.call(), Err(Miss::Ambiguous));

    let by_kind = tables.on(3);
    by_kind.start(span(4, 6, 60));
    by_kind.start(span(5, 7, 70));
    assert_eq!(by_kind.call(), Err(Miss::Ambiguous));
}

#[test]
fn an_end_out_of_order_voids_the_spans_above_however_many() {
    for above in [1, 200] {
        let tables = Tables::default();
        let stack = tables.on(1);
        let spans: Vec<_> = (1..=above + 1)
            .map(|id| (stack.start(span(id, id, 0)), stack.call()).0)
            .collect();
        stack.end(&spans[0]);
        assert!(stack.call().is_err());
        assert!(
            spans[1..]
                .iter()
                .rev()
                .all(|span| stack.verdict(span) == Some(false))
        );
    }
}

#[test]
fn the_end_of_an_older_unsampled_span_voids_the_top() {
    let tables = Tables::default();
    let stack = tables.on(1);
    let sampled = stack.start(span(1, 1, 0));
    assert_eq!(stack.call(), Ok(1));
    stack.end_unsampled();
    assert_eq!(stack.verdict(&sampled), Some(false));
}

#[test]
fn a_round_trip_mutes_a_client_span_alone() {
    let tables = Tables::default();
    let stack = tables.on(1);
    stack.start(span(1, 1, 0));
    stack.round_trip();
    let client = stack.start(Started {
        kind: 3,
        ..span(1, 2, 1)
    });
    stack.round_trip();
    assert_eq!(stack.call(), Err(Miss::Ambiguous));
    stack.end(&client);
    assert_eq!(stack.call(), Ok(1));
}

#[test]
fn only_a_server_root_and_its_children_do_without_the_probes_on_every_start() {
    for (kind, expected) in [(2, Ok(2)), (5, Err(Miss::Ambiguous))] {
        for (at_start, at_call) in [(0, 0), (0, 1), (1, 0), (1, 2)] {
            let tables = Tables::default();
            let on = |goroutine, arming| Stack {
                arming: Arming(arming),
                ..tables.on(goroutine)
            };
            on(1, at_start).push(&Started {
                kind,
                remote_parent: true,
                ..span(1, 1, 9)
            });
            on(2, at_start).push(&span(1, 2, 1));
            assert_eq!(on(2, at_call).call(), expected);
        }
    }
}

#[test]
fn a_sweep_frees_handed_over_spans_and_under_pressure_idle_ones() {
    let tables = Tables::default();
    let age = |span: Parent, full| {
        let frame = tables
            .frame(SpanKey::new(span.trace_id, span.span_id))
            .unwrap();
        frame.age(|key| tables.frame(key).is_some(), full)
    };
    let [request, on_top, alone] = [(1, span(1, 1, 0)), (1, span(1, 2, 1)), (2, span(1, 3, 1))]
        .map(|(on, span)| tables.on(on).start(span));
    tables.on(3).end(&on_top);
    tables.on(3).end(&alone);
    assert_eq!(
        [age(on_top, true), age(alone, false)],
        [Staleness::InUse; 2]
    );
    assert_eq!(
        [age(on_top, true), age(alone, false)],
        [Staleness::InUse, Staleness::Spent]
    );
    assert!((0..300).all(|_| age(request, false) == Staleness::InUse));
    assert_eq!(age(request, true), Staleness::Leaked);
    assert_eq!(tables.on(1).call(), Ok(1));
    assert_eq!(age(request, true), Staleness::InUse);
}

#[test]
fn a_thread_works_for_its_goroutine_on_g0_but_not_in_a_signal_handler() {
    let layout = Layout {
        tls_g: -8,
        g_m: 0,
        g_goid: 8,
        m_g0: 0,
        m_curg: 8,
        ..bytemuck::zeroed()
    };
    let mut memory = FakeMemory::default();
    let m = memory.add_words(&[0, 0]);
    let [g0, curg, signal] = [0, 42, 0].map(|id| memory.add_words(&[m, id]));
    memory.set(m, layout.m_g0, g0);
    memory.set(m, layout.m_curg, curg);
    let threads = [curg, g0, signal, 0].map(|g| memory.add_words(&[g]) + 8);
    let walker = Walker {
        memory: &memory,
        layout: &layout,
    };
    let (own, nobody) = (Ok(Goroutine(42)), Err(Miss::NoSpan));
    assert_eq!(
        threads.map(|thread| walker.running_g(thread).and_then(|g| walker.goroutine(g))),
        [own, own, nobody, nobody]
    );
}
