//! Programs that are linked with musl, as on Alpine, get the same answers as those on glibc.

use std::fs;

use kernspan_tests::{EVERY_CALL, Runtime, Traced};

pub const MUSL_PYTHON: Runtime = Runtime::Python("musl");

fn maps(traced: &Traced) -> String {
    fs::read_to_string(format!("/proc/{}/maps", traced.app.pid())).unwrap()
}

#[test]
fn cpython_on_musl_is_read_in_threads_and_tasks() {
    let mut traced = Traced::attach(MUSL_PYTHON.app(), EVERY_CALL);
    let maps = maps(&traced);
    assert!(maps.contains("musl/libc.so") && !maps.contains("libc.so.6"));
    traced.app.run("oracle.threads 16 4");
    traced.app.run("oracle.tasks 16 4");
    assert!(traced.finish().journal.required() > 1_000);
}

#[test]
fn go_on_musl_is_read_with_its_calls_from_c() {
    for (variant, is_shared) in [("musl", true), ("musl-static", false)] {
        let mut traced = Traced::attach(Runtime::Go(variant).app(), EVERY_CALL);
        let maps = maps(&traced);
        assert_eq!(maps.contains("musl/libc.so"), is_shared);
        assert!(!maps.contains("libc.so.6"));
        assert!(traced.app.run("build").ends_with("true"), "it has no C");
        traced.app.run("oracle 16 4");
        assert!(traced.finish().journal.required() > 500);
    }
}
