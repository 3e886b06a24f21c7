use bytemuck::{Pod, Zeroable};
use kernspan_common::{
    context::Parent,
    record::{self, Kind, Name, NameForm, Proviso, SLOW_CALL_NS, SubjectKind, Verdict},
};

use super::*;
use crate::kernel::WallTime;

const GO: Attribution = Attribution::Goroutine;
const PYTHON: Attribution = Attribution::Context;

struct Rig {
    join: Join,
    account: Arc<Account>,
    spans: Vec<KernelSpan>,
}

fn process() -> ProcessId {
    ProcessId::first_of(1)
}

fn call(attribution: Attribution, span_id: u64) -> Call {
    let mut call = Call {
        kind: Kind::CALL,
        tid: 5,
        first: 10,
        last: 12,
        total_ns: 2,
        max_ns: 2,
        value: 3,
        count: 1,
        ..Call::zeroed()
    };
    call.key.process = process();
    call.key.parent = Parent {
        trace_id: [1, 2],
        span_id,
        resource: 0,
    };
    call.key.attribution = attribution as u8;
    if attribution == GO {
        call.key.proviso = Proviso::SPAN_END;
    }
    call
}

fn resource(complete: bool, attributes: &[(&str, &[u8], u32)]) -> record::Resource {
    let mut resource = record::Resource {
        kind: Kind::RESOURCE,
        complete: complete.into(),
        process: process(),
        ..Zeroable::zeroed()
    };
    resource.service.count = attributes.len() as u64;
    for (slot, &(key, value, width)) in resource.service.attributes.iter_mut().zip(attributes) {
        (slot.key_length, slot.value_length, slot.width) =
            (key.len() as u16, value.len() as u16, width);
        slot.key[..key.len()].copy_from_slice(key.as_bytes());
        slot.value[..value.len()].copy_from_slice(value);
    }
    resource
}

impl Rig {
    fn new(detail: Detail) -> Self {
        let account = Arc::new(Account::default());
        let config = Config {
            detail,
            naming: Naming::default(),
            otlp_peers: vec!["127.0.0.1:4318".parse().unwrap()],
        };
        let mut rig = Self {
            join: Join::new(config, Arc::clone(&account)),
            account,
            spans: Vec::new(),
        };
        rig.send(&resource(true, &[]), b"");
        rig
    }

    fn send(&mut self, header: &impl Pod, tail: &[u8]) {
        let bytes = [bytemuck::bytes_of(header), tail].concat();
        let mut aligned = vec![0u64; bytes.len().div_ceil(8)];
        let aligned = &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()];
        aligned.copy_from_slice(&bytes);
        self.join.accept(
            aligned,
            Clock::with_boot_at(WallTime(1000)),
            &mut self.spans,
        );
    }

    fn call_with_path(&mut self, call: Call, path: &[u8]) {
        self.send(
            &Call {
                tail_length: path.len() as u16,
                ..call
            },
            path,
        );
    }

    fn name(&mut self, id: u64, form: NameForm, text: &[u8], cut: bool) {
        self.send(
            &Name {
                kind: Kind::NAME,
                form,
                id,
                base: 0,
                length: text.len() as u32,
                cut: cut.into(),
            },
            text,
        );
    }

    fn end(&mut self, span_id: u64, confirmed: bool) {
        self.judge(&call(GO, span_id), confirmed);
    }

    fn judge(&mut self, Call { key, .. }: &Call, confirmed: bool) {
        self.send(
            &Verdict::on(
                (key.process, &key.parent),
                (key.proviso, key.batch),
                confirmed,
            ),
            b"",
        );
    }

    fn sweep(&mut self, times: u32) {
        (0..times).for_each(|_| self.send(&Kind::SWEPT, b""));
    }

    fn counts(&self) -> Vec<u32> {
        self.spans.iter().map(|span| span.count).collect()
    }

    fn missing(&self) -> Vec<(&str, u64)> {
        let all = [Class::Lost, Class::Withheld]
            .into_iter()
            .flat_map(|class| self.account.missing(class));
        all.map(|(reason, count)| (reason.name, count)).collect()
    }

    /// The subject of a call on the name `id`.
    fn subject(&mut self, kind: SubjectKind, id: u64, path: &[u8]) -> String {
        let mut call = call(PYTHON, 1);
        (call.key.subject.kind, call.key.subject.words[0]) = (kind, id);
        self.call_with_path(call, path);
        match self.spans.pop().unwrap().subject {
            Subject::File(text) | Subject::UnixPeer(text) => text.to_string(),
            other => format!("{other:?}"),
        }
    }
}

#[test]
fn repeats_fold_with_exact_totals_and_a_slow_call_stays_single() {
    let mut rig = Rig::new(Detail::Folded);
    rig.send(&call(PYTHON, 1), b"");
    rig.send(
        &Call {
            tid: 6,
            last: 90,
            count: 9,
            total_ns: 40,
            max_ns: 7,
            value: 30,
            ..call(PYTHON, 1)
        },
        b"",
    );
    rig.send(
        &Call {
            max_ns: SLOW_CALL_NS,
            ..call(PYTHON, 1)
        },
        b"",
    );
    assert_eq!(rig.counts(), [1]);
    rig.sweep(5);
    let fold = &rig.spans[1];
    assert_eq!(
        (fold.start, fold.end, fold.tid),
        (WallTime(1010), WallTime(1090), None)
    );
    assert_eq!(
        (fold.count, fold.total_ns, fold.max_ns, fold.value),
        (10, 42, 7, 33)
    );
    assert_eq!(rig.account.folded(), 9);
}

#[test]
fn a_busy_parent_is_released_every_few_seconds() {
    let mut rig = Rig::new(Detail::Folded);
    for _ in 0..50 {
        rig.send(&call(PYTHON, 1), b"");
        rig.sweep(1);
    }
    assert_eq!(rig.counts(), [25, 25]);
}

#[test]
fn go_calls_wait_for_the_end_and_for_folds_that_come_after_it() {
    let mut rig = Rig::new(Detail::Folded);
    rig.send(&call(GO, 1), b"");
    rig.sweep(100);
    rig.end(1, true);
    rig.send(
        &Call {
            count: 4,
            ..call(GO, 1)
        },
        b"",
    );
    assert!(rig.spans.is_empty());
    rig.sweep(2);
    assert_eq!(rig.counts(), [5]);
}

#[test]
fn the_calls_of_a_void_or_unended_go_span_are_counted_and_not_sent() {
    let mut rig = Rig::new(Detail::Calls);
    [1, 2, 2]
        .into_iter()
        .for_each(|span| rig.send(&call(GO, span), b""));
    rig.end(1, false);
    rig.join.notice(Notice::Ended(process()));
    rig.sweep(3);
    assert!(rig.spans.is_empty());
    assert_eq!(
        rig.missing(),
        [("span_not_confirmed", 1), ("span_not_ended", 2)]
    );
}

#[test]
fn a_go_span_with_too_many_calls_to_hold_keeps_its_totals_and_if_it_can_its_paths() {
    for paths in [3, 6000] {
        let mut rig = Rig::new(Detail::Calls);
        (0..6000).for_each(|index| {
            rig.call_with_path(call(GO, 1), format!("/{:4000}", index % paths).as_bytes())
        });
        rig.end(1, true);
        assert!(rig.spans.len() < 2000);
        assert_eq!(rig.counts().iter().sum::<u32>(), 6000);
        assert_eq!(rig.missing()[0].0, "detail_dropped");
        assert_eq!(
            rig.spans.iter().all(|span| span.subject != Subject::None),
            paths == 3
        );
    }
}

#[test]
fn spans_that_never_end_give_way_to_newer_ones_and_are_counted() {
    let mut rig = Rig::new(Detail::Calls);
    let leaked = (hold::BUDGET / 256) as u64;
    (0..leaked).for_each(|span| rig.send(&call(GO, span), b""));
    rig.sweep(1);
    rig.send(&call(GO, leaked), b"");
    (0..=leaked).for_each(|span| rig.end(span, true));
    let [("hold_full", lost)] = rig.missing()[..] else {
        panic!("{:?}", rig.missing())
    };
    assert_eq!(lost + rig.spans.len() as u64, leaked + 1);
    assert_eq!(rig.spans.last().unwrap().parent_id, leaked.to_ne_bytes());
}

#[test]
fn paths_are_whole_or_marked() {
    let mut rig = Rig::new(Detail::Calls);
    rig.name(1, NameForm::WALK, b"b\0a\0", false);
    rig.name(2, NameForm::WALK, b"", false);
    rig.name(3, NameForm::WALK, b"b\0", true);
    rig.name(4, NameForm::UNIX, b"/run/s\0junk", false);
    rig.name(5, NameForm::UNIX, b"\0bus", false);
    let file = SubjectKind::FILE;
    assert_eq!(rig.subject(file, 1, b""), "/a/b");
    assert_eq!(rig.subject(file, 1, b"./c//../d"), "/a/b/c/../d");
    assert_eq!(rig.subject(file, 1, b"/x\xff"), "/x\u{fffd}");
    assert_eq!(rig.subject(file, 2, b"."), "/");
    assert_eq!(rig.subject(file, 2, b"etc"), "/etc");
    assert_eq!(rig.subject(file, 3, b"c"), "…/b/c");
    assert_eq!(rig.subject(SubjectKind::NONE, 0, b"c"), "…/c");
    assert_eq!(rig.subject(SubjectKind::UNIX, 4, b""), "/run/s");
    assert_eq!(rig.subject(SubjectKind::UNIX, 5, b""), "@bus");
    assert_eq!(rig.subject(file, 6, b""), "None");
    assert_eq!(rig.missing(), [("path_unknown", 1)]);
}

#[test]
fn a_name_in_use_outlasts_any_number_of_others() {
    let mut rig = Rig::new(Detail::Calls);
    rig.name(0, NameForm::WALK, b"log\0", false);
    for id in 1..5000 {
        rig.name(id, NameForm::WALK, &[b'x'; 2000], false);
        assert_eq!(rig.subject(SubjectKind::FILE, 0, b""), "/log");
    }
    assert_eq!(rig.subject(SubjectKind::FILE, 1, b""), "None");
}

#[test]
fn calls_to_the_otlp_endpoint_are_left_out_in_either_address_family() {
    let mut rig = Rig::new(Detail::Calls);
    let mapped = std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
    let mut call = call(PYTHON, 1);
    for (kind, words) in [
        (SubjectKind::IPV4, [0x0100_007f, 0]),
        (SubjectKind::IPV6, bytemuck::cast(mapped)),
    ] {
        call.key.subject = record::Subject {
            kind,
            port: 4318,
            words,
        };
        rig.send(&call, b"");
    }
    assert_eq!(rig.missing(), [("sdk_export", 2)]);
}

#[test]
fn the_service_comes_from_the_sdk_and_then_from_the_environment() {
    let mut rig = Rig::new(Detail::Calls);
    let defaults = [("service.name", "env"), ("service.version", "9")];
    rig.join.notice(Notice::Started(
        process(),
        Surroundings {
            default_service: defaults
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
            container_id: None,
        },
    ));
    let mut service = |record: record::Resource| {
        rig.send(&record, b"");
        rig.send(&call(PYTHON, 1), b"");
        let resource = rig.spans.pop().unwrap().resource;
        Vec::from_iter(
            resource
                .attributes
                .iter()
                .skip(1)
                .map(|(key, value)| format!("{key}={value}")),
        )
    };
    assert_eq!(
        service(resource(true, &[("deployment.environment_key", b"x", 0)])),
        ["service.name=env"]
    );
    assert_eq!(
        service(resource(
            true,
            &[("service.name", &[0xe9, 0, 0x03, 0x26], 2)]
        )),
        ["service.name=é☃"]
    );
    assert_eq!(
        service(resource(false, &[])),
        ["service.name=é☃", "service.version=9"]
    );
}

#[test]
fn a_container_that_is_learned_after_the_service_is_added_to_it() {
    let mut rig = Rig::new(Detail::Calls);
    let surroundings = Surroundings {
        container_id: Some("c0ffee".into()),
        ..Surroundings::default()
    };
    rig.join.notice(Notice::Started(process(), surroundings));
    rig.send(&call(PYTHON, 1), b"");
    rig.send(&resource(true, &[]), b"");
    rig.send(&call(PYTHON, 1), b"");
    assert_eq!(
        rig.spans[0].resource.attributes[0],
        ("container.id".into(), "c0ffee".into())
    );
    assert!(Arc::ptr_eq(&rig.spans[0].resource, &rig.spans[1].resource));
}

#[test]
fn random_records_never_panic() {
    let mut rig = Rig::new(Detail::Folded);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let length = [0, 28, 60, 300, 4700][random.usize(..5)];
        let body: Vec<_> = (0..length)
            .map(|_| {
                if random.u8(..8) == 0 {
                    random.u8(..4)
                } else {
                    0
                }
            })
            .collect();
        rig.send(&random.u32(..7), &body);
    }
    assert!(rig.missing().iter().any(|&(name, _)| name == "bad_record"));
}

fn with_terms(attribution: Attribution, proviso: Proviso, batch: u64) -> Call {
    let mut call = call(attribution, 1);
    (call.key.proviso, call.key.batch) = (proviso, batch);
    call
}

#[test]
fn each_heir_has_its_own_verdict_and_the_confirmed_fold_together() {
    let mut rig = Rig::new(Detail::Folded);
    let heirs = [1, 2, 3, 4].map(|id| with_terms(Attribution::Inherited, Proviso::HEIR, id));
    heirs.iter().for_each(|heir| rig.send(heir, b""));
    rig.judge(&heirs[0], true);
    rig.judge(&heirs[1], false);
    rig.judge(&heirs[2], true);
    // The kernel writes a fold after the verdict.
    rig.send(&heirs[2], b"");
    rig.sweep(10);
    assert_eq!(rig.counts(), [3]);
    assert_eq!(rig.missing(), [("goroutine_outlived_span", 1)]);
}

#[test]
fn a_verdict_settles_a_call_that_comes_after_it_in_any_detail() {
    for detail in [Detail::Folded, Detail::Calls] {
        let mut rig = Rig::new(detail);
        rig.end(1, true);
        rig.send(&with_terms(Attribution::Socket, Proviso::SPAN_END, 0), b"");
        rig.sweep(10);
        assert_eq!(rig.counts(), [1]);
    }
}

#[test]
fn a_subprocess_has_the_lenders_service_and_its_own_pid_and_folds() {
    let mut rig = Rig::new(Detail::Folded);
    let mut borrowed = with_terms(Attribution::Inherited, Proviso::LOAN, 0);
    borrowed.key.subprocess = Subprocess { pid: 70, vpid: 7 };
    rig.send(&call(PYTHON, 1), b"");
    rig.send(&borrowed, b"");
    rig.judge(&borrowed, true);
    rig.sweep(10);
    rig.spans.sort_by_key(|span| span.resource.pid);
    let [own, borrowed] = [0, 1].map(|index| &rig.spans[index].resource);
    assert_eq!((borrowed.pid, borrowed.vpid), (70, 7));
    assert_eq!(borrowed.attributes, own.attributes);
}
