use std::{fs, path::Path};

use nix::unistd::Pid;

use super::*;
use crate::join::Detail;

fn load(flags: &[&str], variables: &[(&str, &str)], file: impl AsRef<[u8]>) -> Result<Config> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("k.toml");
    fs::write(&path, file).unwrap();
    let config = [("KERNSPAN_CONFIG", path.to_str().unwrap())];
    let env = variables.iter().copied().chain(config).collect();
    let flags = parser().try_get_matches_from(flags).unwrap();
    Sources::new(&parser(), &flags, env)?.load()
}

fn error(variables: &[(&str, &str)], file: impl AsRef<[u8]>) -> String {
    format!("{:#}", load(&[], variables, file).err().unwrap())
}

#[test]
fn a_flag_wins_over_its_variable_and_that_over_the_file() {
    let file = "ring-mib = 1\nservice-name = 'file'\ndetail = 'calls'\nall = true\npid = [7, 8]";
    let variables = [
        ("KERNSPAN_RING_MIB", "2"),
        ("KERNSPAN_SERVICE_NAME", " a,b "),
        ("KERNSPAN_DETAIL", ""),
        ("KERNSPAN_ALL", "False"),
        ("KERNSPAN_PID", "5, 6,"),
    ];
    let flags = ["--ring-mib", "4", "--", "ls", "--all"];
    let options = load(&flags, &variables, file).unwrap().options.tracing;
    assert_eq!(options.ring_mib, 4);
    assert_eq!(options.service_name.as_deref(), Some("a,b"));
    assert_eq!(options.detail, Detail::Calls);
    assert!(!options.all);
    assert_eq!(options.pids, [5, 6].map(Pid::from_raw));
    assert_eq!(options.command, ["ls", "--all"]);
}

#[test]
fn a_target_above_the_file_sets_aside_the_files_targets() {
    for flags in [["--pid", "5"], ["--", "ls"]] {
        let options = load(&flags, &[], "all = true\ncgroup = '/a'")
            .unwrap()
            .options
            .tracing;
        assert!(!options.all && options.cgroups.is_empty());
    }
}

#[test]
fn a_variable_lists_its_values_by_commas_or_lines() {
    let options = load(&[], &[("KERNSPAN_PID", "5,6\r\n7\n")], "")
        .unwrap()
        .options
        .tracing;
    assert_eq!(options.pids, [5, 6, 7].map(Pid::from_raw));
}

#[test]
fn a_file_means_the_same_as_editors_and_users_save_it() {
    let file =
        "\u{feff}Ring_MiB = 0x10\r\ncgroup = ' /a,b '\r\ndetail = 'CALLS'\r\noutput = ''\r\n";
    let options = load(&[], &[], file).unwrap().options;
    assert_eq!(options.tracing.ring_mib, 16);
    assert_eq!(options.tracing.cgroups, [Path::new("/a,b")]);
    assert_eq!(options.tracing.detail, Detail::Calls);
    assert_eq!(options.export.output, None);
}

#[test]
fn a_fault_in_the_file_is_given_with_its_line() {
    for (line, says) in [
        (
            "detial = 'calls'",
            "detial is an unknown key; the keys are all, ",
        ),
        ("[export]", "export is an unknown key"),
        ("config = 'other.toml'", "config is an unknown key"),
        ("detail = 'all'", "[possible values: folded, calls]"),
        ("ring-mib = 3", "a power of two"),
        ("protocol = 'json'", "grpc"),
        ("exclude = ['orders']", "exe=GLOB"),
        ("go-every-span = 'maybe'", "neither true nor false"),
        ("output = ['a', 'b']", "one value"),
        ("headers = { a = 'b' }", "must be text"),
        ("ALL = false", "set twice"),
        ("all = false", "duplicate"),
        ("detail = calls", "quote"),
    ] {
        let error = error(&[], format!("# A comment\nall = true\n{line}\n"));
        assert!(error.contains("k.toml, line 3: "), "{error}");
        assert!(error.contains(says), "{error}");
    }
}

#[test]
fn a_broken_line_is_not_quoted() {
    let error = error(&[], "headers = \"authorization=s3cret");
    assert!(
        error.contains("line 1") && !error.contains("s3cret"),
        "{error}"
    );
}

#[test]
fn a_file_that_is_no_configuration_is_refused() {
    assert!(error(&[], b"\xff\xfea\0").contains("not UTF-8"));
    assert!(error(&[], vec![b'\n'; 2 << 20]).contains("over 1 MiB"));
}

#[test]
fn a_bad_variable_is_named() {
    let error = error(&[("KERNSPAN_RING_MIB", "3")], "");
    assert!(error.starts_with("KERNSPAN_RING_MIB: "), "{error}");
}

#[test]
fn only_a_real_change_that_no_reload_applies_needs_a_restart() {
    let at_start = load(&[], &[], "all = true").unwrap();
    let changed = |file| load(&[], &[], file).unwrap().needing_restart(&at_start);
    assert!(changed("pid = 1\nring-mib = 8\ngo-every-span = false").is_empty());
    assert_eq!(
        changed("ring-mib = 16\ngo-every-span = true"),
        ["go-every-span", "ring-mib"]
    );
}

#[test]
fn the_example_is_sound_with_all_of_its_lines_in_force() {
    let example = include_str!("../../../deploy/kernspan.toml").replace("\n#", "\n");
    let lines = example.lines().filter(|line| !line.starts_with([' ', '#']));
    let config = load(&[], &[], Vec::from_iter(lines).join("\n")).unwrap();
    assert!(config.options.tracing.all && !config.options.tracing.filter.is_empty());
}
