use super::*;
use crate::export::settings::{Backend, Signal};

/// The backend as the log shows it, or the error.
fn resolved(options: &Options, variables: &[(&str, &str)], signal: Signal) -> String {
    match Backend::resolve(options, &otlp_env(variables), signal) {
        Ok(backend) => backend.to_string(),
        Err(error) => format!("{error:#}"),
    }
}

#[track_caller]
fn assert_resolves(variables: &[(&str, &str)], expected: &str) {
    let found = resolved(&Options::default(), variables, Signal::Traces);
    assert!(found.starts_with(expected), "{found}");
    assert!(!found.contains("hunter2"), "{found}");
}

#[test]
fn the_default_port_follows_the_protocol() {
    assert_resolves(&[], "http://localhost:4318/v1/traces (http/protobuf)");
    assert_resolves(&[("PROTOCOL", " GRPC ")], "http://localhost:4317 (grpc)");
}

#[test]
fn only_the_general_endpoint_gets_a_path_appended() {
    let general = ("ENDPOINT", " HTTPS://a.test/otlp/ ");
    assert_resolves(&[general], "https://a.test/otlp/v1/traces ");
    assert_resolves(
        &[general, ("TRACES_ENDPOINT", "http://b.test/in")],
        "http://b.test/in ",
    );
    assert_resolves(
        &[general, ("TRACES_ENDPOINT", "")],
        "https://a.test/otlp/v1/traces ",
    );
}

#[test]
fn flags_win_and_may_name_the_traces_path() {
    let variables = [("TRACES_ENDPOINT", "http://b.test"), ("PROTOCOL", "grpc")];
    for given in [
        "http://a.test",
        "http://a.test/",
        "http://a.test/v1/traces/",
    ] {
        let options = to_endpoint(given, Protocol::HttpProtobuf);
        for (signal, path) in [(Signal::Traces, "traces"), (Signal::Metrics, "metrics")] {
            let expected = format!("http://a.test/v1/{path} (http/protobuf)");
            assert_eq!(resolved(&options, &variables, signal), expected);
        }
    }
}

#[test]
fn insecure_decides_only_for_a_grpc_endpoint_without_a_scheme() {
    let (grpc, insecure) = (("PROTOCOL", "grpc"), ("INSECURE", "True"));
    assert_resolves(&[grpc, ("ENDPOINT", "a.test:1")], "https://a.test:1 ");
    assert_resolves(
        &[grpc, insecure, ("ENDPOINT", "a.test:1")],
        "http://a.test:1 ",
    );
    assert_resolves(
        &[grpc, insecure, ("ENDPOINT", "https://a.test")],
        "https://a.test ",
    );
}

#[test]
fn a_bad_setting_is_named_without_its_secrets() {
    for (name, value, cause) in [
        (
            "ENDPOINT",
            "a.test:4318",
            " \"a.test:4318\" is not a valid endpoint: it must start",
        ),
        (
            "ENDPOINT",
            "http://u:hunter2@a.test:x",
            " is not a valid endpoint: invalid port",
        ),
        (
            "ENDPOINT",
            "http://u:1/hunter2@a.test",
            " is not a valid endpoint: an @ follows",
        ),
        ("TRACES_HEADERS", "a=b,Bearer hunter2", ": entry 2 is not"),
        ("HEADERS", "a=hunter2%0A", ": entry 1 is not"),
        (
            "PROTOCOL",
            "http/json",
            " is \"http/json\"; use grpc or http/protobuf",
        ),
        (
            "TIMEOUT",
            "10s",
            " is \"10s\"; use a whole number of milliseconds",
        ),
        ("COMPRESSION", "zstd", " is \"zstd\"; use gzip or none"),
    ] {
        assert_resolves(
            &[(name, value)],
            &format!("OTEL_EXPORTER_OTLP_{name}{cause}"),
        );
    }
}

#[test]
fn unusable_tls_files_are_named() {
    for (name, value, cause) in [
        (
            "CERTIFICATE",
            "/no/such.pem",
            ": cannot read \"/no/such.pem\": No such file",
        ),
        (
            "CERTIFICATE",
            "/dev/null",
            ": \"/dev/null\" holds no certificate",
        ),
        ("CLIENT_KEY", "/dev/null", " is set alone"),
    ] {
        let variables = [("ENDPOINT", "https://a.test"), (name, value)];
        assert_resolves(&variables, &format!("OTEL_EXPORTER_OTLP_{name}{cause}"));
    }
}

#[test]
fn credentials_in_the_url_become_basic_authentication() {
    let options = to_endpoint("http://ann:p%40ss@a.test", Protocol::Grpc);
    let backend = Backend::resolve(&options, &Environment::default(), Signal::Traces).unwrap();
    assert_eq!(backend.headers["authorization"], "Basic YW5uOnBAc3M=");
    assert_eq!(backend.url.as_str(), "http://a.test/");
}
