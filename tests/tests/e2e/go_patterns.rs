//! Ordinary Go code in which a goroutine's innermost span, or a connection's last user, is the
//! wrong parent.

use kernspan_tests::{Agent, EVERY_CALL, Program, Sink, Traced};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

use crate::GO;

/// The journal says whose each call is, and a control call shows that the agent was listening.
fn assert_right_parent_or_silence(scenario: &str) {
    Traced::through(GO, EVERY_CALL, &[scenario]);
}

#[test]
fn a_span_handed_to_another_goroutine_takes_no_calls_of_its_starter() {
    assert_right_parent_or_silence("handed-over");
}

#[test]
fn a_span_that_never_ends_takes_no_later_calls() {
    assert_right_parent_or_silence("never-ended");
}

#[test]
fn a_batch_span_takes_no_calls_of_unsampled_messages() {
    assert_right_parent_or_silence("unsampled-inside");
}

#[test]
fn a_batch_span_takes_no_calls_of_messages_in_other_traces() {
    assert_right_parent_or_silence("other-trace-inside");
}

#[test]
fn a_span_that_records_without_being_sampled_makes_no_spans() {
    assert_right_parent_or_silence("record-only");
}

#[test]
fn siblings_that_are_open_at_once_take_no_calls_of_each_other() {
    assert_right_parent_or_silence("siblings");
}

#[test]
fn a_worker_born_in_a_span_gives_it_no_calls_of_other_requests() {
    assert_right_parent_or_silence("shared-goroutine");
}

#[test]
fn a_span_around_serve_takes_no_calls_of_the_requests() {
    assert_right_parent_or_silence("span-around-serve");
}

#[test]
fn a_client_span_with_an_unread_body_takes_no_later_calls() {
    assert_right_parent_or_silence("unread-body");
}

#[test]
fn a_pooled_connection_gives_no_calls_to_its_previous_user() {
    assert_right_parent_or_silence("pooled-connection");
}

#[test]
fn a_server_span_takes_no_calls_of_the_next_request_on_its_connection() {
    assert_right_parent_or_silence("keep-alive");
}

#[test]
fn traces_that_share_an_http2_connection_take_no_calls_of_each_other() {
    assert_right_parent_or_silence("multiplexed");
}

#[test]
fn a_server_that_turns_consumer_gives_its_batch_no_calls_of_unsampled_messages() {
    let mut traced = Traced::attach(GO.app(), EVERY_CALL);
    traced.app.run("server-spans 4000");
    traced.app.run("unsampled-inside");
    traced.agent.wait_until_tracing(&mut traced.app, GO);
    traced.app.run("unsampled-inside");
    traced.finish();
}

#[test]
fn the_export_of_a_simple_span_processor_makes_no_spans() {
    let sink = Sink::start();
    let app = Program::cached("go/plain/checkout").args(["http/protobuf"]);
    let app = app.env("OTEL_EXPORTER_OTLP_ENDPOINT", &sink.url());
    let report = Agent::spawn(Agent::program_for_command(EVERY_CALL, app)).wait();

    report.exit.assert_success();
    assert_eq!(
        sink.received::<ExportTraceServiceRequest>("/v1/traces")
            .len(),
        2
    );
    assert!(report.spans.iter().any(|span| span.name == "write"));
    for span in &report.spans {
        assert_ne!(
            span.number("network.peer.port"),
            Some(sink.port().into()),
            "{span:?}"
        );
    }
}
