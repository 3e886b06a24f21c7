mod backend;
mod delivery;
mod encode;
mod file;
mod metrics;
mod queue;
mod settings;
mod tls;

use std::{
    num::NonZeroU32,
    sync::{Arc, Mutex},
    time::Duration,
};

use kernspan_common::context::Attribution;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use syscalls::Sysno;

use super::{Environment, Exporter, Options, Protocol};
use crate::{
    account::{Account, Class},
    join::{KernelSpan, Resource, Subject},
    kernel::{Syscall, WallTime},
};

const PROTOCOLS: [Protocol; 2] = [Protocol::Grpc, Protocol::HttpProtobuf];

/// A write of 64 bytes.
pub fn write_to(path: &str) -> KernelSpan {
    KernelSpan {
        resource: Arc::new(Resource {
            attributes: vec![("service.name".into(), "orders".into())],
            pid: 4100,
            vpid: 7,
        }),
        trace_id: [0xab; 16],
        parent_id: [0xcd; 8],
        call: call(Sysno::write),
        subject: Subject::File(path.into()),
        attribution: Attribution::Context,
        start: WallTime(1_000),
        end: WallTime(3_000),
        count: 1,
        total_ns: 2_000,
        max_ns: 2_000,
        value: 64,
        errno: None,
        tid: NonZeroU32::new(4101),
    }
}

fn call(number: Sysno) -> Syscall {
    Syscall(number.id().cast_unsigned())
}

fn writes(count: usize) -> Vec<KernelSpan> {
    vec![write_to("/data/orders.db"); count]
}

fn spans_in(requests: &[ExportTraceServiceRequest]) -> Vec<Span> {
    let groups = requests.iter().flat_map(|request| &request.resource_spans);
    let scopes = groups.flat_map(|group| &group.scope_spans);
    scopes.flat_map(|scope| scope.spans.clone()).collect()
}

/// Variables named without their `OTEL_EXPORTER_OTLP_`.
fn otlp_env(variables: &[(&str, &str)]) -> Environment {
    let full = |&(name, value): &(&str, &str)| (format!("OTEL_EXPORTER_OTLP_{name}"), value.into());
    variables.iter().map(full).collect()
}

fn to_endpoint(endpoint: &str, protocol: Protocol) -> Options {
    Options {
        endpoint: Some(endpoint.into()),
        protocol: Some(protocol),
        output: None,
    }
}

fn start(options: &Options, variables: &[(&str, &str)]) -> (Exporter, Arc<Account>) {
    log::set_logger(&LOG).ok();
    log::set_max_level(log::LevelFilter::Info);
    let account = Arc::new(Account::default());
    let exporter = Exporter::start(options, &otlp_env(variables), account.clone());
    (exporter.unwrap(), account)
}

/// Exports `count` spans and flushes.
async fn export(options: &Options, variables: &[(&str, &str)], count: usize) -> Arc<Account> {
    let (exporter, account) = start(options, variables);
    exporter.sink()(writes(count));
    exporter.finish().await;
    account
}

#[track_caller]
fn assert_account(account: &Account, sent: u64, lost: &[(&str, u64)]) {
    let losses = account.missing(Class::Lost);
    let losses: Vec<_> = losses.iter().map(|(r, count)| (r.name, *count)).collect();
    assert_eq!((account.sent(), &losses[..]), (sent, lost));
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(60), wait).await;
    waited.expect("the condition never held");
}

static LOG: Log = Log(Mutex::new(Vec::new()));

struct Log(Mutex<Vec<String>>);

/// The log lines about one endpoint or file; tests share the log.
fn logged(subject: &str) -> Vec<String> {
    let mut lines = LOG.0.lock().unwrap().clone();
    lines.retain(|line| line.contains(subject));
    lines
}

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}
