//! Where spans and metrics end up: Jaeger, `watch`, and any OTLP server.

use kernspan_tests::{Account, Agent, Jaeger, Process, Program, Sink};
use opentelemetry_proto::tonic::{
    collector::{metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest},
    metrics::v1::{metric::Data, number_data_point::Value::AsInt},
};
use serde_json::{Value, json};

use crate::GO;

/// The application with a real exporter. Its span `save order` writes `order.db`.
fn checkout(protocol: &str) -> Program {
    Program::cached("go/plain/checkout").args([protocol])
}

fn assert_jaeger_joins_the_trace(protocol: &str) {
    let mut jaeger = Jaeger::start();
    let agent = Program::kernspan()
        .args([
            "run",
            "--endpoint",
            &jaeger.endpoint(protocol),
            "--protocol",
            protocol,
            "--",
        ])
        .wrapping(checkout(protocol))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &jaeger.endpoint(protocol));
    let exit = Process::complete(agent);
    exit.assert_success();
    let account = Account::parse(&exit.stderr);
    assert_eq!(account.lost, 0, "{account:?}");

    let trace = jaeger.trace(exit.stdout.trim(), 2 + account.sent);
    let spans = trace["spans"].as_array().unwrap();
    let child = |parent: &Value, name: &str| {
        let is_it = |span: &&Value| {
            span["operationName"] == name && span["references"][0]["spanID"] == parent["spanID"]
        };
        spans
            .iter()
            .find(is_it)
            .unwrap_or_else(|| panic!("no {name} in {trace:#}"))
    };
    let write = child(
        child(child(&Value::Null, "place order"), "save order"),
        "write",
    );
    let bytes = json!({"key": "kernel.bytes", "type": "int64", "value": 9});
    assert!(
        write["tags"].as_array().unwrap().contains(&bytes),
        "{write:#}"
    );
    for process in trace["processes"].as_object().unwrap().values() {
        assert_eq!(process["serviceName"], "checkout");
    }
}

#[test]
fn jaeger_returns_one_trace_with_both_kinds_of_span_by_grpc() {
    assert_jaeger_joins_the_trace("grpc");
}

#[test]
fn jaeger_returns_one_trace_with_both_kinds_of_span_by_http() {
    assert_jaeger_joins_the_trace("http/protobuf");
}

fn assert_watch_draws_the_trace(protocol: &str) {
    let watch = Program::kernspan()
        .args(["watch", "--"])
        .wrapping(checkout(protocol));
    let exit = Process::complete(watch);
    exit.assert_success().assert_says(&["write", "order.db"]);

    // Each is further down and further right than its parent.
    let places = ["place order", "save order", "openat"].map(|name| {
        let mut rows = exit.stdout.lines().enumerate();
        let place = rows.find_map(|(row, line)| {
            let (indent, _) = line.split_once(name)?;
            Some((row, indent.chars().count()))
        });
        place.unwrap_or_else(|| panic!("{name} is not drawn:\n{}", exit.stdout))
    });
    assert!(
        places.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1),
        "{}",
        exit.stdout
    );
}

#[test]
fn watch_draws_kernel_spans_under_those_of_a_grpc_exporter() {
    assert_watch_draws_the_trace("grpc");
}

#[test]
fn watch_draws_kernel_spans_under_those_of_an_http_exporter() {
    assert_watch_draws_the_trace("http/protobuf");
}

/// Traces one control call, and exports it to `sink`.
fn export_to(sink: &Sink, metrics_exporter: &str) -> Account {
    let mut app = Process::start(GO.app());
    let program = Program::kernspan()
        .args([
            "run",
            "--endpoint",
            &sink.url(),
            "--pid",
            &app.pid().to_string(),
        ])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &sink.url())
        .env("OTEL_METRICS_EXPORTER", metrics_exporter);
    let mut agent = Agent::start(program);
    app.run(GO.control());
    app.finish().assert_success();
    let report = agent.wait();
    report.exit.assert_success();

    let requests = sink.received::<ExportTraceServiceRequest>("/v1/traces");
    let scopes = requests
        .iter()
        .flat_map(|r| &r.resource_spans)
        .flat_map(|r| &r.scope_spans);
    let received: u64 = scopes.map(|scope| scope.spans.len() as u64).sum();
    assert!(received > 0);
    assert_eq!(report.account.sent, received);
    report.account
}

#[test]
fn the_agents_counters_go_out_as_metrics_when_asked_for() {
    let sink = Sink::start();
    let account = export_to(&sink, "otlp");

    let requests = sink.received::<ExportMetricsServiceRequest>("/v1/metrics");
    let last = requests.last().expect("metrics arrived");
    let scopes = last
        .resource_metrics
        .iter()
        .flat_map(|resource| &resource.scope_metrics);
    let sent = scopes
        .flat_map(|s| &s.metrics)
        .find(|metric| metric.name == "kernspan.spans.sent");
    let Some(Data::Sum(sum)) = sent.and_then(|metric| metric.data.as_ref()) else {
        panic!("no counter of sent spans: {last:#?}");
    };
    assert_eq!(
        sum.data_points[0].value,
        Some(AsInt(account.sent.cast_signed()))
    );
}

#[test]
fn no_metrics_go_out_unasked() {
    let sink = Sink::start();
    export_to(&sink, "");
    assert_eq!(
        sink.received::<ExportMetricsServiceRequest>("/v1/metrics"),
        []
    );
}
