//! Ordinary Go code in which a goroutine's innermost span, or a connection's last user, is the
//! wrong parent.

use kernspan_tests::{Agent, EVERY_CALL, Journal, Process, Program, Sink, Traced};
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
fn spans_of_other_names_and_traces_from_one_loop_take_no_calls_of_each_other() {
    assert_right_parent_or_silence("topics");
}

#[test]
fn twenty_thousand_open_spans_all_get_their_calls() {
    assert_right_parent_or_silence("many-open 20000");
}

#[test]
fn spans_that_are_handed_over_do_not_crowd_out_a_slow_request() {
    assert_right_parent_or_silence("many-handed-over 40000");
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

/// Attaches to each application in turn, and runs its scenario. Returns once the agent has taken the probes on every
/// start off the last, by when it would have taken them off the others too.
fn until_the_last_is_taken_for_a_server(scenarios: &[&str]) -> (Vec<Process>, Agent) {
    let mut apps: Vec<_> = scenarios.iter().map(|_| Process::start(GO.app())).collect();
    let pids: Vec<_> = apps.iter().map(|app| app.pid().to_string()).collect();
    let agent = Agent::program(&["--detail", "calls", "--pid", &pids.join(",")]);
    let mut agent = Agent::start(agent.env("KERNSPAN_LOG", "debug"));
    for (app, scenario) in apps.iter_mut().zip(scenarios) {
        app.run(scenario);
    }
    agent.wait_for_message(&format!(
        "pid {} has server spans alone",
        pids[pids.len() - 1]
    ));
    (apps, agent)
}

#[test]
fn a_server_seen_to_mix_sampling_keeps_the_probes_on_unsampled_spans() {
    let (mut apps, mut agent) =
        until_the_last_is_taken_for_a_server(&["pushed-batch", "server-spans 2"]);
    apps[0].run("pushed-batch");
    apps[0].run("server-spans 2");
    apps.iter_mut()
        .for_each(|app| _ = app.finish().assert_success());
    let mut spans = agent.wait().spans;
    spans.retain(|span| span.resource.number("process.pid") == Some(apps[0].pid().into()));
    Journal::of(&apps[0]).assert_matches(&spans);
}

#[test]
fn a_server_that_turns_consumer_gives_its_batch_no_calls_of_unsampled_messages() {
    let (mut apps, agent) = until_the_last_is_taken_for_a_server(&["server-spans 2"]);
    let mut traced = Traced {
        app: apps.remove(0),
        agent,
    };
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
