use std::cell::Cell;

use bytemuck::Zeroable;

use super::{super::*, Tables, span};
use crate::memory::FakeMemory;

const PARENT: u64 = 1;
const ANCHOR: u64 = 0;
const OWN_CODE: u64 = 0x1000;
const RUNNING: u64 = 2;
const DEAD: u64 = 6;
const SECOND: u64 = 1_000_000_000;

/// A runtime that gives out ids as Go does.
struct Runtime {
    tables: Tables,
    layout: Layout,
    processors: Vec<u64>,
    caches: Vec<[u64; 2]>,
    last_id: u64,
    orphans: Cell<u64>,
    barren_spans: Cell<u64>,
}

#[derive(Clone, Copy)]
struct Child {
    g: u64,
    id: u64,
}

impl Runtime {
    fn new(processor_count: usize) -> Self {
        let mut tables = Tables::default();
        let processors: Vec<_> = (0..processor_count)
            .map(|_| tables.memory.add_words(&[0, 0]))
            .collect();
        let array = tables.memory.add_words(&processors);
        let slice = tables.memory.add_words(&[array, processor_count as u64]);
        let mut layout = Layout::zeroed();
        layout.births = BirthLayout {
            g_parent_goid: 8,
            g_gopc: 16,
            g_status: 24,
            all_processors: slice as i32,
            spawner_count: 1,
            ..BirthLayout::zeroed()
        };
        layout.births.spawners[0] = CodeRange {
            start: OWN_CODE as i32,
            length: 16,
        };
        let mut runtime = Self {
            tables,
            layout,
            processors,
            caches: vec![[0; 2]; processor_count],
            last_id: 0,
            orphans: Cell::new(0),
            barren_spans: Cell::new(0),
        };
        assert_eq!(runtime.spawn(0, 0, 0).id, PARENT);
        runtime
    }

    fn spawn(&mut self, processor: usize, parent: u64, code: u64) -> Child {
        let [next, end] = &mut self.caches[processor];
        if next == end {
            (*next, *end) = (self.last_id + 1, self.last_id + 17);
            self.last_id += 16;
        }
        let id = *next;
        *next += 1;
        let memory = &mut self.tables.memory;
        memory.set(self.processors[processor], 0, *next);
        memory.set(self.processors[processor], 8, *end);
        Child {
            g: memory.add_words(&[id, parent, code, RUNNING]),
            id,
        }
    }

    fn with_heirs<T>(&self, work: impl FnOnce(Heirs<FakeMemory, Tables>) -> T) -> T {
        work(Heirs {
            walker: &Walker {
                memory: &self.tables.memory,
                layout: &self.layout,
            },
            notes: &self.tables,
            arming: Arming(1),
            anchor: ANCHOR,
            orphans: &self.orphans,
            barren_spans: &self.barren_spans,
        })
    }

    fn start(&self, id: u64, parent_id: u64) -> Parent {
        let ids = self.tables.on(PARENT).start(span(1, id, parent_id));
        self.with_heirs(|heirs| heirs.expect(SpanKey::of(&ids)));
        ids
    }

    fn call(&self, child: Child) -> Result<u64, Miss> {
        self.with_heirs(|heirs| heirs.inherit(child.g, Goroutine(child.id)))?;
        self.tables.on(child.id).call()
    }

    fn exit(&mut self, child: Child) {
        self.tables.memory.set(child.g, 24, DEAD);
    }

    fn end(&self, ids: &Parent) {
        let ending = self.tables.on(PARENT).end(ids).unwrap();
        self.with_heirs(|heirs| heirs.span_ended(ending, SECOND));
    }

    fn review(&self, now: u64) -> Vec<(u64, bool)> {
        self.with_heirs(|heirs| heirs.review_orphans(now));
        let mut verdicts = self.tables.verdicts.take();
        verdicts.sort_unstable();
        verdicts
    }
}

#[test]
fn a_goroutine_inherits_the_innermost_span_that_is_older_whatever_its_id() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let processors = random.usize(1..=64);
        let mut runtime = Runtime::new(processors);
        let (mut spans, mut children) = (Vec::new(), Vec::new());
        for _ in 0..200 {
            let depth = spans.len() as u64;
            if random.u8(..25) == 0 {
                spans.push(runtime.start(depth + 1, depth));
            } else {
                children.push((
                    runtime.spawn(random.usize(..processors), PARENT, OWN_CODE),
                    depth,
                ));
            }
        }
        children.iter().for_each(|&(child, depth)| {
            assert_eq!(
                runtime.call(child),
                if depth == 0 {
                    Err(Miss::NoSpan)
                } else {
                    Ok(depth)
                }
            );
            runtime.exit(child);
        });
        spans.iter().rev().for_each(|ids| runtime.end(ids));
        children.retain(|&(_, depth)| depth != 0);
        let verdicts = runtime.review(SECOND);
        assert!(verdicts.len() == children.len() && verdicts.iter().all(|verdict| verdict.1));
        assert!(runtime.tables.is_empty());
    }
}

#[test]
fn an_id_from_a_processor_that_was_not_noted_is_not_guessed() {
    let mut runtime = Runtime::new(65);
    runtime.spawn(64, PARENT, OWN_CODE);
    runtime.start(1, 0);
    let child = runtime.spawn(64, PARENT, OWN_CODE);
    assert_eq!(runtime.call(child), Err(Miss::Ambiguous));
}

#[test]
fn a_librarys_goroutine_and_a_heirs_own_inherit_nothing() {
    let mut runtime = Runtime::new(1);
    runtime.start(1, 0);
    let (library, heir) = (
        runtime.spawn(0, PARENT, OWN_CODE + 16),
        runtime.spawn(0, PARENT, OWN_CODE),
    );
    let grandchild = runtime.spawn(0, heir.id, OWN_CODE);
    let calls = [library, heir, grandchild].map(|child| runtime.call(child));
    assert_eq!(calls, [Err(Miss::NoSpan), Ok(1), Err(Miss::NoSpan)]);
}

#[test]
fn a_heir_may_finish_just_after_its_span_but_not_work_on_or_stay() {
    let mut runtime = Runtime::new(1);
    let request = runtime.start(1, 0);
    let [finishing, working, staying] = [(); 3].map(|()| runtime.spawn(0, PARENT, OWN_CODE));
    assert_eq!(
        [finishing, working, staying].map(|child| runtime.call(child)),
        [Ok(1); 3]
    );
    runtime.end(&request);
    assert_eq!(runtime.review(SECOND + 1), []);

    assert_eq!(runtime.call(working), Err(Miss::NoSpan));
    runtime.exit(working);
    // Its `g` goes to another goroutine.
    runtime.tables.memory.set(finishing.g, 0, 99);
    assert_eq!(
        runtime.review(SECOND + 2),
        [(finishing.id, true), (working.id, false)]
    );
    assert_eq!(runtime.review(2 * SECOND), [(staying.id, false)]);
    assert_eq!(runtime.call(staying), Err(Miss::NoSpan));
    assert!(runtime.tables.is_empty());
}

#[test]
fn births_are_not_noted_in_a_process_with_no_heirs_until_it_has_one() {
    let mut runtime = Runtime::new(1);
    (1..2000).for_each(|id| runtime.end(&runtime.start(id, 0)));
    for (id, inherited) in [(2000, Err(Miss::Ambiguous)), (2001, Ok(2001))] {
        let request = runtime.start(id, 0);
        let child = runtime.spawn(0, PARENT, OWN_CODE);
        assert_eq!(runtime.call(child), inherited);
        runtime.end(&request);
        (id * 10_000..id * 10_000 + 2000).for_each(|id| runtime.end(&runtime.start(id, 0)));
    }
}

#[test]
fn a_span_that_lasts_does_not_keep_the_heirs_that_are_gone() {
    let mut runtime = Runtime::new(1);
    runtime.start(1, 0);
    let staying = runtime.spawn(0, PARENT, OWN_CODE);
    for _ in 0..1000 {
        let child = runtime.spawn(0, PARENT, OWN_CODE);
        assert_eq!(
            [child, staying].map(|child| runtime.call(child)),
            [Ok(1); 2]
        );
        runtime.exit(child);
        assert!(runtime.tables.frames.borrow().len() < 70);
    }
    let verdicts = runtime.review(SECOND);
    assert!(verdicts.len() > 900 && verdicts.iter().all(|verdict| verdict.1));
}
