//! Damages real executables where the agent reads them. Whatever it is given, a reader must answer without a panic,
//! and within its bounds on memory and time.
//!
//! Damage that leads to a new answer, or to it by another number of reads, is kept and built upon. The suite makes a
//! short run with a fixed seed; `cargo xtask fuzz` makes a long one.

mod damage;
mod reads;

use std::{
    collections::HashSet,
    env,
    fs::File,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    path::Path,
    time::{Duration, Instant},
};

use fastrand::Rng;
use kernspan::runtime::{Contents, go::Landmarks};
use kernspan_tests::{Program, Runtime, libpython};

use self::damage::{Damage, Specimen};

const SHORT_RUN: u32 = 400;
const LONGEST_READ: u64 = 8 << 20;
/// The Go reader's budget, for each of its two passes.
const MOST_READ: u64 = 2 << 30;
/// Bounds on what is kept to build upon.
const MOST_KEPT: usize = 1000;
const MOST_READS_KEPT: usize = 4000;

struct Case {
    damages: Vec<Damage>,
    reads: Vec<Range<u64>>,
}

fn answer(file: &File) -> String {
    match Contents::of(file) {
        Ok(Contents::Go(_)) => match Landmarks::read(file) {
            Ok(_) => "Go".into(),
            Err(refusal) => format!("Go, with no services: {refusal}"),
        },
        Ok(Contents::Python(_)) => "CPython".into(),
        Ok(Contents::Other) => "neither".into(),
        Err(refusal) => refusal
            .to_string()
            .replace(|c: char| c.is_ascii_digit(), ""),
    }
}

fn try_case(specimen: &Specimen, damages: Vec<Damage>) -> (String, Case) {
    let inspect = || specimen.with(&damages, |file| reads::noting(|| answer(file)));
    let (answer, reads) = panic::catch_unwind(AssertUnwindSafe(inspect))
        .unwrap_or_else(|_| panic!("a reader panicked after {damages:x?}"));
    let lengths = || reads.iter().map(|read| read.end - read.start);
    assert!(
        lengths().all(|length| length <= LONGEST_READ) && lengths().sum::<u64>() <= MOST_READ,
        "a reader read too much after {damages:x?}"
    );
    (answer, Case { damages, reads })
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect(name))
}

fn fuzz(path: &Path, sound_answer: &str) {
    let mut rng = Rng::with_seed(setting("KERNSPAN_FUZZ_SEED").unwrap_or(1));
    let time = setting("KERNSPAN_FUZZ_MILLISECONDS").map(Duration::from_millis);
    let specimen = Specimen::of(path);
    let (answer, sound) = try_case(&specimen, Vec::new());
    assert_eq!(answer, sound_answer);

    let (mut kept, mut seen) = (vec![sound], HashSet::new());
    let (start, mut runs, mut slowest) = (Instant::now(), 0, Duration::ZERO);
    while runs < SHORT_RUN || time.is_some_and(|time| start.elapsed() < time) {
        let parent = &kept[if rng.bool() {
            0
        } else {
            rng.usize(..kept.len())
        }];
        let mut damages = parent.damages.clone();
        damages.extend((0..rng.u8(1..=4)).map(|_| specimen.choose_damage(&parent.reads, &mut rng)));
        let before = Instant::now();
        let (answer, mut case) = try_case(&specimen, damages);
        (runs, slowest) = (runs + 1, slowest.max(before.elapsed()));
        if seen.insert((answer, case.reads.len())) && kept.len() < MOST_KEPT {
            case.reads = case.reads.into_iter().take(MOST_READS_KEPT).collect();
            kept.push(case);
        }
    }

    let answers: HashSet<_> = seen.iter().map(|(answer, _)| answer).collect();
    let (answers, routes) = (answers.len(), seen.len());
    println!("{runs} files, {answers} answers by {routes} routes, slowest {slowest:.0?}");
    assert!(answers >= 3, "the damage hardly mattered: {seen:?}");
}

fn fuzz_go(variant: &'static str) {
    fuzz(Runtime::Go(variant).app().executable(), "Go");
}

#[test]
fn a_damaged_go_executable_is_survived() {
    fuzz_go("plain");
}

#[test]
fn a_damaged_position_independent_go_executable_is_survived() {
    fuzz_go("pie");
}

#[test]
fn a_damaged_cgo_executable_is_survived() {
    fuzz_go("musl");
}

#[test]
fn a_damaged_executable_of_the_next_go_is_survived() {
    fuzz_go("next-go");
}

#[test]
fn a_damaged_cpython_executable_is_survived() {
    fuzz(Program::python("3.13").executable(), "CPython");
}

#[test]
fn a_damaged_libpython_is_survived() {
    fuzz(
        &libpython(Program::cached("python-musl").executable()),
        "CPython",
    );
}
