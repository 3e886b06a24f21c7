//! Spans bear the application's own identity, so that a backend shows one service.

use kernspan_tests::{Agent, Cgroup, Process, Runtime, Traced};

use crate::{GO, PYTHON};

fn assert_resource(runtime: Runtime, name_in_code: &str, options: &[&str], expected_name: &str) {
    let app = runtime.app().env("APP_SERVICE", name_in_code);
    // The SDK prefers the name in code, so the agent must too.
    let mut traced = Traced::attach(app.env("OTEL_SERVICE_NAME", "overruled"), options);
    traced.app.run(runtime.control());
    let outcome = traced.finish();

    let resource = &outcome.call("control", "openat").resource;
    assert_eq!(resource.text("service.name"), Some(expected_name));
    assert_eq!(resource.text("service.version"), Some("1.2.3"));
    assert_eq!(
        resource.text("deployment.environment.name"),
        Some("staging")
    );
    assert_eq!(
        resource.number("process.pid"),
        Some(outcome.app().pid().into())
    );
    assert_eq!(
        resource.text("host.name"),
        nix::unistd::gethostname().unwrap().to_str()
    );
}

#[test]
fn go_spans_bear_the_resource_set_in_code() {
    for name in ["orders", "café-注文"] {
        assert_resource(GO, name, &[], name);
    }
}

#[test]
fn python_spans_bear_the_resource_set_in_code() {
    // CPython has a string layout for ASCII, and one for each character width.
    for name in ["orders", "café", "注文", "orders-🛒"] {
        assert_resource(PYTHON, name, &[], name);
    }
}

#[test]
fn the_resource_is_read_on_the_oldest_and_newest_runtimes() {
    let runtimes = [
        Runtime::Go("old-sdk"),
        Runtime::Go("next-go"),
        Runtime::Python("3.9"),
        Runtime::Python("3.14"),
    ];
    for runtime in runtimes {
        assert_resource(runtime, "café", &[], "café");
    }
}

#[test]
fn the_service_name_option_replaces_only_the_name() {
    for runtime in [GO, PYTHON] {
        assert_resource(runtime, "orders", &["--service-name", "renamed"], "renamed");
    }
}

fn assert_own_services(runtime: Runtime, scenario: &str) {
    let outcome = Traced::through(runtime, &[], &[scenario]);
    for service in ["billing", "shipping"] {
        let calls = outcome.calls(service, "openat");
        assert!(!calls.is_empty());
        for call in calls {
            assert_eq!(call.resource.text("service.name"), Some(service));
        }
    }
}

#[test]
fn two_go_providers_in_one_process_keep_their_services() {
    assert_own_services(GO, "two-providers");
}

#[test]
fn two_python_providers_in_one_process_keep_their_services() {
    assert_own_services(PYTHON, "calls.two_providers");
}

#[test]
fn a_process_in_a_containers_cgroup_has_its_id() {
    let id = "0123456789abcdef".repeat(4);
    let pod = Cgroup::create();
    let container = pod.child_named(&format!("cri-containerd-{id}.scope"));
    for runtime in [GO, PYTHON] {
        let mut app = Process::start(runtime.app());
        container.add(&app);
        let agent = Agent::attach(&app, &[]);
        app.run(runtime.control());
        let outcome = Traced { agent, app }.finish();
        assert_eq!(
            outcome
                .call("control", "openat")
                .resource
                .text("container.id"),
            Some(&*id)
        );
    }
}
