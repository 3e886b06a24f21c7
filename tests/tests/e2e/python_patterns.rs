//! Ordinary Python code in which the context's span, or a connection's last user, is the wrong
//! parent.

use kernspan_tests::{EVERY_CALL, Sink, Traced};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

use crate::PYTHON;

/// The journal says whose each call is, and a control call shows that the agent was listening.
fn assert_right_parent_or_silence(scenario: &str) {
    Traced::through(PYTHON, EVERY_CALL, &[scenario]);
}

#[test]
fn an_asyncio_stream_gives_no_later_reads_to_the_span_that_opened_it() {
    assert_right_parent_or_silence("connections.streams");
}

#[test]
fn a_uvloop_stream_gives_no_later_reads_to_the_span_that_opened_it() {
    assert_right_parent_or_silence("connections.streams_on_uvloop");
}

#[test]
fn an_aiohttp_connection_gives_no_later_reads_to_the_span_that_opened_it() {
    assert_right_parent_or_silence("connections.aiohttp_session");
}

#[test]
fn aiohttp_on_uvloop_gives_no_later_reads_to_the_span_that_connected() {
    assert_right_parent_or_silence("connections.aiohttp_session_on_uvloop");
}

#[test]
fn a_protocols_callback_gives_no_calls_to_the_span_that_connected() {
    assert_right_parent_or_silence("connections.protocol_callback");
}

#[test]
fn a_span_dated_before_its_process_gets_its_calls() {
    assert_right_parent_or_silence("contexts.backdated_span");
}

#[test]
fn a_pool_forked_in_a_span_gives_it_no_calls_of_later_requests() {
    assert_right_parent_or_silence("contexts.forked_pool");
}

#[test]
fn a_workers_first_span_gets_its_calls_after_a_long_start_with_none() {
    assert_right_parent_or_silence("contexts.first_span_after_a_long_start");
}

#[test]
fn a_remote_span_takes_no_calls() {
    assert_right_parent_or_silence("contexts.remote_span");
}

#[test]
fn an_ended_span_that_is_still_current_takes_no_calls() {
    assert_right_parent_or_silence("contexts.ended_span");
}

#[test]
fn a_call_that_outlives_its_span_is_not_its_child() {
    assert_right_parent_or_silence("contexts.outlived_span");
}

#[test]
fn a_span_that_records_without_being_sampled_makes_no_spans() {
    assert_right_parent_or_silence("contexts.record_only");
}

#[test]
fn a_batch_span_takes_no_calls_of_unsampled_messages() {
    assert_right_parent_or_silence("contexts.unsampled_inside");
}

#[test]
fn an_executors_thread_gives_no_calls_to_its_previous_user() {
    assert_right_parent_or_silence("contexts.executors");
}

#[test]
fn a_blocking_pooled_connection_gives_each_user_its_own_reads() {
    let outcome = Traced::through(PYTHON, EVERY_CALL, &["connections.blocking_pool"]);
    let reads = outcome.calls("request", "recvfrom");
    for request in outcome
        .journal
        .spans
        .iter()
        .filter(|span| span.name == "request")
    {
        let own = reads
            .iter()
            .filter(|read| read.parent_span_id == request.id);
        let received: i64 = own.filter_map(|read| read.bytes()).sum();
        assert!(
            Some(received) > request.payload,
            "{received} bytes under {request:?}"
        );
    }
}

#[test]
fn the_export_of_a_simple_span_processor_makes_no_spans() {
    let sink = Sink::start();
    let scenario = format!("contexts.simple_processor {}", sink.url());
    let outcome = Traced::through(PYTHON, EVERY_CALL, &[&scenario]);

    assert_eq!(
        sink.received::<ExportTraceServiceRequest>("/v1/traces")
            .len(),
        2
    );
    assert_eq!(outcome.calls("request", "socket").len(), 0);
    for span in &outcome.spans {
        assert_ne!(
            span.number("network.peer.port"),
            Some(sink.port().into()),
            "{span:?}"
        );
    }
}
