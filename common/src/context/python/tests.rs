//! The walker on a heap laid out by hand. The end-to-end tests run it on every real release.

use super::*;
use crate::memory::FakeMemory;

const LAYOUT: Layout = Layout {
    thread_state_id: 0,
    thread_state_context: 8,
    tuple_items: 24,
    ascii_text: 40,
    unicode_text: 56,
    class_keys: 32,
    dict_values: 0,
    logarithmic_dicts: 1,
    tagged_integers: 1,
    instances: Instances::VALUES_OR_DICT_BEFORE,
    libc: Libc::GLIBC,
};
const UUID: &str = "00000000-0000-0000-0000-000000000000";
const TRACE: u128 = 0xf102_0304_0506_0708_090a_0b0c_0d0e_0f10;
const SPAN: u64 = 0x0000_0000_0000_1112;
const STARTED: u64 = 1_800_000_000_000_000_000;

struct Heap {
    memory: FakeMemory,
    random: fastrand::Rng,
}

struct Scene {
    flags: u128,
    ended: bool,
    suppressed: bool,
    other_variables: usize,
    /// No other key in the SDK's context, and no variable of the same name.
    alone: bool,
}

const OPEN: Scene = Scene {
    flags: 1,
    ended: false,
    suppressed: false,
    other_variables: 0,
    alone: false,
};

impl Heap {
    fn text(&mut self, text: &str) -> u64 {
        let header = [1, 0, text.len() as u64, 0, 0];
        self.memory
            .add(&[bytemuck::cast_slice(&header), text.as_bytes()].concat())
    }

    fn integer(&mut self, value: u128) -> u64 {
        let digits: Vec<_> = (0..5)
            .map(|index| value >> (30 * index))
            .take_while(|&rest| rest != 0)
            .map(|rest| rest as u32 & 0x3fff_ffff)
            .collect();
        let header = [1, self.class("int"), (digits.len() as u64) << 3];
        self.memory.add(
            &[
                bytemuck::cast_slice::<_, u8>(&header),
                bytemuck::cast_slice(&digits),
            ]
            .concat(),
        )
    }

    fn class(&mut self, name: &str) -> u64 {
        let size = if name == "NoneType" { 16 } else { 24 };
        let name = self.memory.add(format!("{name:\0<16}").as_bytes());
        self.memory.add_words(&[1, 0, 0, name, size])
    }

    fn dict(&mut self, entries: &[(&str, u64)]) -> u64 {
        // Eight bytes of indices, and keys that are all strings.
        let mut keys = vec![1, 3 << 8 | 1 << 16, 0, entries.len() as u64, 0];
        keys.extend(
            entries
                .iter()
                .flat_map(|&(key, value)| [self.text(key), value]),
        );
        let keys = self.memory.add_words(&keys);
        self.memory.add_words(&[1, 0, 0, 0, keys, 0])
    }

    fn variable(&mut self, name: &str, value: u64) -> (u32, u64, u64) {
        let (name, hash) = (self.text(name), self.random.u64(..));
        (
            (hash ^ hash >> 32) as u32,
            self.memory.add_words(&[1, 0, name, 0, 0, 0, 0, hash]),
            value,
        )
    }

    /// As CPython does, a node of more than 16 children is an array.
    fn node(&mut self, entries: &[(u32, u64, u64)], shift: u32) -> u64 {
        let slots: Vec<Vec<_>> = (0..32)
            .map(|slot| {
                entries
                    .iter()
                    .copied()
                    .filter(|entry| entry.0 >> shift & 31 == slot)
                    .collect()
            })
            .collect();
        let bitmap: u64 = (0..32)
            .filter(|&slot| !slots[slot].is_empty())
            .map(|slot| 1 << slot)
            .sum();
        let array = bitmap.count_ones() > 16;
        let mut words = if array {
            vec![1, 0]
        } else {
            vec![1, 0, u64::from(2 * bitmap.count_ones()), bitmap]
        };
        for slot in &slots {
            match (array, slot.as_slice()) {
                (true, []) => words.push(0),
                (true, _) => words.push(self.node(slot, shift + 5)),
                (false, []) => {}
                (false, [(_, variable, value)]) => words.extend([variable, value]),
                (false, _) => words.extend([0, self.node(slot, shift + 5)]),
            }
        }
        self.memory.add_words(&words)
    }

    fn span(&mut self, scene: &Scene) -> u64 {
        let items = [TRACE, SPAN.into(), 0, scene.flags].map(|value| self.integer(value));
        let context = self.memory.add_words(&[&[1, 0, 4][..], &items].concat());
        let (start, none) = (self.integer(STARTED.into()), self.class("NoneType"));
        let end = if scene.ended {
            start
        } else {
            self.memory.add_words(&[1, none])
        };
        let dict = self.dict(&[
            ("_context", context),
            ("_start_time", start),
            ("_end_time", end),
            ("_resource", 99),
        ]);
        let class = self.class("_Span");
        self.memory.add_words(&[0, dict, 0, 0, 1, class]) + 32
    }

    /// Gives the thread pointer.
    fn thread(&mut self, scene: &Scene) -> u64 {
        let (span_key, suppress_key) = (
            format!("current-span-{UUID}"),
            format!("suppress_instrumentation-{UUID}"),
        );
        let mut entries = vec![("baggage", 1), (span_key.as_str(), self.span(scene))];
        entries.extend(scene.suppressed.then_some((suppress_key.as_str(), 1)));
        entries.drain(..usize::from(scene.alone));
        let (sdk_context, lookalike) = (self.dict(&entries), self.dict(&[("user", 1)]));
        let mut variables = vec![
            self.variable("current_context", sdk_context),
            self.variable("current_context", lookalike),
        ];
        variables.truncate(if scene.alone { 1 } else { 2 });
        variables.extend((0..scene.other_variables).map(|_| self.variable("other", 1)));

        let root = self.node(&variables, 0);
        let hamt = self
            .memory
            .add_words(&[1, 0, root, 0, variables.len() as u64]);
        let context = self.memory.add_words(&[1, 0, 0, hamt]);
        let thread = self.memory.add(&[0; 0x520]);
        let (foreign, state) = (
            self.memory.add_words(&[5, 5]),
            self.memory.add_words(&[thread, context]),
        );
        self.memory.set(thread, thread::GLIBC_VALUES, foreign);
        self.memory
            .set(thread, thread::GLIBC_VALUES + 3 * thread::GLIBC_STEP, state);
        thread
    }

    fn walk(&self, thread: u64, born: u64, route: &mut Route) -> Result<Parent, Miss> {
        let walker = Walker {
            memory: &self.memory,
            layout: &LAYOUT,
        };
        let (mut parent, mut witness) = (Parent::zeroed(), Witness::zeroed());
        let room = Current {
            parent: &mut parent,
            witness: &mut witness,
        };
        walker.current((thread, born), route, &mut Worker::zeroed(), || Ok(room))?;
        Ok(parent)
    }
}

fn build(scene: &Scene, seed: u64) -> (Heap, u64) {
    let mut heap = Heap {
        memory: FakeMemory::default(),
        random: fastrand::Rng::with_seed(seed),
    };
    let thread = heap.thread(scene);
    (heap, thread)
}

fn walk(scene: &Scene, born: u64) -> Result<Parent, Miss> {
    let (heap, thread) = build(scene, 1);
    heap.walk(thread, born, &mut Route::zeroed())
}

#[test]
fn the_span_is_found_among_any_number_of_variables_with_and_without_a_route() {
    let expected = Parent {
        trace_id: bytemuck::cast(TRACE.to_be_bytes()),
        span_id: SPAN.to_be(),
        resource: 99,
    };
    for (seed, other_variables) in (0..60).zip([0, 3, 14, 40, 300, 5000].into_iter().cycle()) {
        let (heap, thread) = build(
            &Scene {
                other_variables,
                alone: seed % 12 < 6,
                ..OPEN
            },
            seed,
        );
        let route = &mut Route::zeroed();
        assert_eq!(
            [heap.walk(thread, 0, route), heap.walk(thread, 0, route)],
            [Ok(expected); 2],
            "seed {seed}"
        );
    }
}

#[test]
fn an_unsampled_ended_or_suppressed_span_is_no_parent() {
    for scene in [
        Scene { flags: 0, ..OPEN },
        Scene { flags: 2, ..OPEN },
        Scene {
            ended: true,
            ..OPEN
        },
        Scene {
            suppressed: true,
            alone: true,
            ..OPEN
        },
    ] {
        assert_eq!(walk(&scene, 0), Err(Miss::NoSpan));
    }
    assert!(walk(&Scene { flags: 3, ..OPEN }, 0).is_ok());
}

#[test]
fn a_span_older_than_its_process_is_a_forked_copy() {
    assert_eq!(walk(&OPEN, STARTED + 1), Err(Miss::Forked));
}

#[test]
fn corrupt_memory_never_panics_or_hangs_the_walker() {
    let mut missed = 0;
    for seed in 0..3000 {
        let (mut heap, thread) = build(
            &Scene {
                other_variables: 3,
                ..OPEN
            },
            seed,
        );
        let objects: Vec<_> = heap
            .memory
            .objects
            .iter()
            .map(|(&address, bytes)| (address, bytes.len() / 8))
            .filter(|object| object.1 > 0)
            .collect();
        for _ in 0..4 {
            let mut pick = || objects[heap.random.usize(..objects.len())];
            let ((object, words), (other, _)) = (pick(), pick());
            let word = [0, u64::MAX, other, heap.random.u64(..)][heap.random.usize(..4)];
            heap.memory
                .set(object, 8 * heap.random.u32(..words as u32), word);
        }
        missed += u32::from(heap.walk(thread, 0, &mut Route::zeroed()).is_err());
    }
    assert!(
        (300..2700).contains(&missed),
        "the corruption must matter sometimes, not always: {missed}"
    );
}
