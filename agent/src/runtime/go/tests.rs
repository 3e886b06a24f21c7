use std::io::Write;

use super::sample::{Linker, site};
use super::*;

const FUNCTIONS: [&str; 7] = [
    "go.opentelemetry.io/otel/sdk/trace.(*recordingSpan).EndTime",
    "example.com/net/http.(*Transport).roundTrip",
    START,
    STARTED,
    ENDED,
    GRPC_ROUND_TRIP,
    LOADS_G,
];

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn inspect_bytes(bytes: &[u8]) -> Result<Option<Binary>> {
    inspect(&file_of(bytes))
}

/// Why the sample is refused once its first `old` bytes are `new`.
fn refusal_after(old: &[u8], new: &[u8]) -> Refusal {
    let mut bytes = Linker::link(&FUNCTIONS, false);
    let at = memchr::memmem::find(&bytes, old).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new);
    inspect_bytes(&bytes).unwrap_err()
}

#[test]
fn functions_and_fields_are_found_by_their_whole_names() {
    let binary = inspect_bytes(&Linker::link(&FUNCTIONS, false));
    let binary = binary.unwrap().unwrap();
    assert_eq!(binary.go_version, "go1.99");
    assert_eq!(binary.sdk_version.as_deref(), Some("v1.2.3"));
    let sites = Sites {
        any_start: site(2),
        span_started: site(3),
        span_ended: site(4),
        unsampled_ended: None,
        round_trips: vec![site(5)],
        connection_taken: None,
    };
    assert_eq!(binary.sites, sites);
    let layout = binary.layout;
    assert_eq!((layout.tls_g, layout.g_m, layout.g_goid), (-16, 64, 128));
    assert_eq!((layout.span_context, layout.context_span_id), (192, 64));
    assert_eq!((layout.attribute_size, layout.attribute_string), (144, 128));
    assert_eq!(layout.resource_attributes, 128);
}

#[test]
fn pointers_left_to_relocations_give_the_same_answer() {
    let [in_place, relocated] = [false, true].map(|relocates| {
        let binary = inspect_bytes(&Linker::link(&FUNCTIONS, relocates));
        binary.unwrap().unwrap()
    });
    assert_eq!(in_place, relocated);
}

#[test]
fn other_files_are_not_go() {
    assert_eq!(inspect_bytes(b""), Ok(None));
    assert_eq!(inspect_bytes(&b"#!/bin/sh\n".repeat(20)), Ok(None));
    assert_eq!(inspect(&File::open("/proc/self/exe").unwrap()), Ok(None));
}

#[test]
fn no_sdk_is_told_from_an_sdk_that_lacks_a_function() {
    let refusal = |functions| inspect_bytes(&Linker::link(functions, false)).unwrap_err();
    assert!(matches!(refusal(&[LOADS_G]), Refusal::NoSdk { .. }));
    let partial = refusal(&[START, ENDED, LOADS_G]).to_string();
    assert!(partial.contains("runtimeTrace"), "{partial}");
}

#[test]
fn old_and_unknown_tables_and_other_machines_are_refused() {
    let magic = b"\xf1\xff\xff\xff";
    assert_eq!(refusal_after(magic, b"\xf0"), Refusal::OldGo);
    let unknown = Refusal::UnknownFormat { magic: 0xffff_fff2 };
    assert_eq!(refusal_after(magic, b"\xf2"), unknown);
    assert_eq!(refusal_after(b"\x3e\0", b"\xb7"), Refusal::Architecture);
}

#[test]
fn a_missing_field_or_one_of_another_kind_is_named() {
    let renamed = refusal_after(b"curg", b"gurc").to_string();
    assert!(renamed.contains("runtime.g.m.curg"), "{renamed}");
    let uint64 = b"\0\0\0\0\0\0\0\x0b";
    let retyped = refusal_after(uint64, b"\0\0\0\0\0\0\0\x18").to_string();
    assert!(retyped.contains("goid that is of kind Uint64"), "{retyped}");
}

#[test]
fn a_search_finds_a_match_across_two_reads_once() {
    for at in (64 << 10) - 4..=64 << 10 {
        let file = file_of(&[&vec![0; at as usize][..], b"name\0"].concat());
        let mut found = Vec::new();
        let searched = reader::Reader::new(&file).search(0..at + 5, &["name"], |_, offset| {
            found.push(offset);
            Ok(None::<()>)
        });
        assert_eq!((searched, found), (Ok(None), vec![at]));
    }
}

#[test]
fn corruption_never_panics_or_moves_a_site_into_another_function() {
    let mut rng = fastrand::Rng::with_seed(1);
    let extremes = [0, 1, u64::from(u32::MAX), 1 << 63, u64::MAX - 7, u64::MAX];
    let mut refused = 0;
    for _ in 0..2000 {
        let mut bytes = Linker::link(&FUNCTIONS, rng.bool());
        let at = rng.usize(..bytes.len());
        match rng.u8(..8) {
            0 => bytes.truncate(at),
            1..4 => bytes[at] = rng.u8(..),
            _ => {
                bytes[at & !7..][..8].copy_from_slice(&rng.choice(extremes).unwrap().to_le_bytes())
            }
        }
        match inspect_bytes(&bytes) {
            Ok(Some(binary)) => assert!((site(3) + 1..=site(4)).contains(&binary.sites.span_ended)),
            Ok(None) => {}
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 200, "only {refused} corruptions mattered");
}
