//! The agent's cost per record in each stage, on the records of requests that each open a file, write to it four
//! times, sync it and close it.

use std::{hint::black_box, sync::Arc};

use bytemuck::{Pod, Zeroable};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use kernspan::{
    export::encode,
    join::{Config, Detail, Join, KernelSpan, Naming, decode},
    kernel::Clock,
};
use kernspan_common::{
    context::{Attribution, Parent},
    record::{Call, Kind, Name, NameForm, Proviso, Resource, SubjectKind, Verdict},
};
use nix::libc;
use prost::Message;

const REQUESTS: u64 = 1000;

/// Words, as the ring aligns its records.
fn record(header: &impl Pod, tail: &[u8]) -> Vec<u64> {
    let mut bytes = [bytemuck::bytes_of(header), tail].concat();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes.chunks(8).map(bytemuck::pod_read_unaligned).collect()
}

fn records() -> Vec<Vec<u64>> {
    let (walk, path) = (b"orders.db\0data\0", b"/data/orders.db");
    let name = Name {
        kind: Kind::NAME,
        form: NameForm::WALK,
        id: 1,
        length: walk.len() as u32,
        ..Name::zeroed()
    };
    let mut records = vec![
        record(
            &Resource {
                kind: Kind::RESOURCE,
                ..Resource::zeroed()
            },
            b"",
        ),
        record(&name, walk),
    ];
    for request in 1..=REQUESTS {
        let (trace_id, span_id) = ([request, request], request);
        let mut call = Call {
            kind: Kind::CALL,
            tid: 1,
            count: 1,
            value: 512,
            last: 900,
            total_ns: 900,
            max_ns: 900,
            ..Call::zeroed()
        };
        call.key.parent = Parent {
            trace_id,
            span_id,
            resource: 0,
        };
        call.key.attribution = Attribution::Goroutine as u8;
        call.key.proviso = Proviso::SPAN_END;
        call.key.number = libc::SYS_openat as u32;
        records.push(record(
            &Call {
                tail_length: path.len() as u16,
                ..call
            },
            path,
        ));
        (call.key.subject.kind, call.key.subject.words[0]) = (SubjectKind::FILE, name.id);
        for number in [libc::SYS_write; 4]
            .into_iter()
            .chain([libc::SYS_fsync, libc::SYS_close])
        {
            call.key.number = number as u32;
            records.push(record(&call, b""));
        }
        records.push(record(
            &Verdict {
                kind: Kind::VERDICT,
                proviso: Proviso::SPAN_END,
                confirmed: 1,
                trace_id,
                span_id,
                ..Verdict::zeroed()
            },
            b"",
        ));
    }
    records
}

fn join(records: &[Vec<u64>], detail: Detail) -> Vec<KernelSpan> {
    let mut join = Join::new(
        Config {
            detail,
            naming: Naming::default(),
            otlp_peers: Vec::new(),
        },
        Arc::default(),
    );
    let (clock, mut spans) = (Clock::now(), Vec::new());
    for record in records {
        join.accept(bytemuck::cast_slice(record), clock, &mut spans);
    }
    join.finish(&mut spans);
    spans
}

fn stages(criterion: &mut Criterion) {
    let records = records();
    let mut group = criterion.benchmark_group("records");
    group.throughput(Throughput::Elements(records.len() as u64));
    group.bench_function("decode", |bencher| {
        bencher.iter(|| {
            records
                .iter()
                .for_each(|record| _ = black_box(decode(bytemuck::cast_slice(record))))
        });
    });
    for (name, detail) in [
        ("join folded", Detail::Folded),
        ("join calls", Detail::Calls),
    ] {
        group.bench_function(name, |bencher| bencher.iter(|| join(&records, detail)));
    }
    group.finish();

    let spans = join(&records, Detail::Calls);
    assert_eq!(spans.len() as u64, 7 * REQUESTS);
    let batch = &spans[..512];
    let mut group = criterion.benchmark_group("spans");
    group.throughput(Throughput::Elements(batch.len() as u64));
    group.bench_function("encode protobuf", |bencher| {
        bencher.iter(|| encode(batch).encode_to_vec())
    });
    group.bench_function("encode json", |bencher| {
        bencher.iter(|| serde_json::to_vec(&encode(batch)))
    });
    group.finish();
}

criterion_group!(benches, stages);
criterion_main!(benches);
