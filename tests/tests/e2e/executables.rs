//! The kernel runs files that cannot be inspected. `run` and `ps` skip each with its reason, and go on.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use kernspan_tests::{Agent, Image, Journal, Process, Program, Traced, forked_pid, libpython};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{GO, failures::idle_python, musl::MUSL_PYTHON, ps::row};

/// Sparse, so it takes no room; far more than could be read in a test's time.
const HUGE: u64 = 1 << 40;
/// In `Elf64_Ehdr`, and in `Elf64_Shdr`.
const E_SHOFF: usize = 40;
const E_SHNUM: u64 = 60;
const SH_TYPE: usize = 4;
const SH_SIZE: usize = 32;
const SHT_DYNSYM: u8 = 11;

/// A folder with a copy of `original`, under the same name, that `damage` has changed.
fn damaged(original: &Path, damage: impl FnOnce(&File, &[u8])) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let draft = folder.path().join("draft");
    fs::copy(original, &draft).unwrap();
    damage(
        &File::options().write(true).open(&draft).unwrap(),
        &fs::read(original).unwrap(),
    );
    // A file that this process has written cannot be run while another test's fork holds the descriptor.
    let copy = folder.path().join(original.file_name().unwrap());
    let last = Program::new("cp")
        .args(["--sparse=always"])
        .args([draft, copy]);
    Process::complete(last).assert_success();
    folder
}

fn cut_the_end(file: &File, bytes: &[u8]) {
    file.set_len(bytes.len() as u64 - 100).unwrap();
}

/// Both commands give `reason`, and a sound process beside it is traced.
fn assert_skipped(pid: u32, reason: &str) {
    let row = row(pid);
    assert_eq!(row["traceable"], false);
    assert!(row["reason"].as_str().unwrap().contains(reason), "{row}");

    let mut sound = Process::start(GO.app());
    let mut agent = Agent::start(Agent::program(&[
        "--pid",
        &format!("{pid},{}", sound.pid()),
    ]));
    agent.wait_for_message(reason);
    sound.run(GO.control());
    sound.finish().assert_success();
    let report = agent.stop(Signal::SIGTERM);
    report.exit.assert_says(&[&format!("pid {pid}"), reason]);
    Journal::of(&sound).assert_matches(&report.spans);
}

fn assert_go_is_skipped(damage: impl FnOnce(&File, &[u8]), reason: &str) {
    let folder = damaged(GO.app().executable(), damage);
    let mut app = Process::start(Program::new(folder.path().join("scenarios")));
    assert_skipped(app.pid(), reason);
    app.run(GO.control());
}

fn assert_libpython_is_skipped(damage: impl FnOnce(&File, &[u8]), reason: &str) {
    let python = MUSL_PYTHON.app();
    let folder = damaged(
        &libpython(python.executable().ancestors().nth(2).unwrap()),
        damage,
    );
    let app =
        Process::start(idle_python("musl").env("LD_LIBRARY_PATH", folder.path().to_str().unwrap()));
    assert_skipped(app.pid(), reason);
}

#[test]
fn a_truncated_executable_or_library_is_skipped() {
    assert_go_is_skipped(cut_the_end, "truncated");
    assert_libpython_is_skipped(cut_the_end, "truncated");
}

#[test]
fn an_executable_with_no_section_headers_or_too_many_is_skipped() {
    for (count, reason) in [(0u16, "no section headers"), (60_000, "too large")] {
        let set_count =
            |file: &File, _: &[u8]| file.write_all_at(&count.to_le_bytes(), E_SHNUM).unwrap();
        assert_go_is_skipped(set_count, reason);
    }
}

#[test]
fn a_huge_table_of_symbols_is_not_read() {
    let inflate = |file: &File, bytes: &[u8]| {
        let table = usize::from_le_bytes(bytes[E_SHOFF..][..8].try_into().unwrap());
        let symbols = (table..)
            .step_by(64)
            .find(|at| bytes[at + SH_TYPE] == SHT_DYNSYM)
            .unwrap();
        file.write_all_at(&(HUGE / 2).to_le_bytes(), (symbols + SH_SIZE) as u64)
            .unwrap();
        file.set_len(HUGE).unwrap();
    };
    assert_libpython_is_skipped(inflate, "too large");
}

#[test]
fn an_executable_that_is_only_huge_is_traced() {
    let folder = damaged(GO.app().executable(), |file, _| file.set_len(HUGE).unwrap());
    let mut traced = Traced::attach(Program::new(folder.path().join("scenarios")), &[]);
    assert_eq!(row(traced.app.pid())["traceable"], true);
    traced.app.run(GO.control());
    traced.finish();
}

#[test]
fn an_executable_that_is_no_longer_elf_is_skipped() {
    let image = Image::of(GO);
    let app = Process::start(image.container());
    // The kernel guards the running file on the overlay, but not the layer below it.
    let below = File::options()
        .write(true)
        .open(image.layer().join(&image.runtime_file));
    below.unwrap().write_all_at(b"junk", 0).unwrap();
    assert_skipped(forked_pid(&app), "not an ELF file");
}

#[test]
fn a_command_that_is_a_script_is_run_and_said_to_have_no_sdk() {
    let write = r#"printf '#!/bin/sh\nread -r _; exit 7\n' > job; chmod +x job; exec "$@""#;
    let agent = Agent::program_for_command(&[], Program::new("./job"));
    let mut agent = Agent::spawn(Program::shell(write).wrapping(agent));
    agent.wait_for_message("neither Go nor CPython");
    let exit = agent.process.finish();
    assert_eq!(exit.status.code(), Some(7));
    assert!(!exit.stderr.contains("ELF"), "{exit:#?}");
}

#[test]
fn a_command_that_is_too_damaged_to_start_has_its_reason() {
    for (write, reason) in [
        (r#"head -c 100000 "$SOUND""#, "truncated"),
        (r"printf 'MZ\0\0'", "not an ELF file"),
    ] {
        let script = format!(r#"{write} > job; chmod +x job; exec "$@""#);
        let agent = Agent::program_for_command(&[], Program::new("./job"));
        let sound = GO.app();
        let shell = Program::shell(&script).env("SOUND", sound.executable().to_str().unwrap());
        Process::complete(shell.wrapping(agent))
            .assert_failure()
            .assert_says(&["job", reason]);
    }
}
