use std::{io::Write, time::Duration};

use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{ExportMetricsServiceRequest, metrics_service_client::MetricsServiceClient},
        trace::v1::trace_service_client::TraceServiceClient,
    },
    trace::v1 as otlp,
};
use prost::Message;
use tonic::{Code, codec::CompressionEncoding::Gzip};

use crate::{
    export::{encode, tests::write_to},
    view::{Viewer, receiver::BODY_BYTES, span::Span},
};

const PROTOBUF: &str = "application/x-protobuf";

async fn serve() -> (Viewer, String) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let viewer = Viewer::new(Duration::ZERO);
    tokio::spawn(viewer.clone().serve(listener));
    (viewer, url)
}

fn received(viewer: &Viewer) -> Vec<Span> {
    let traces = viewer.store().take_all();
    traces.into_iter().flat_map(|trace| trace.spans).collect()
}

/// Posts with gzip, and returns the status.
async fn post(url: String, content_type: &str, body: &[u8]) -> u16 {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(body).unwrap();
    #[expect(deprecated, reason = "ring is the only provider that is built")]
    let tls = rustls::ClientConfig::builder()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_backend_preconfigured(tls);
    let request = (client.build().unwrap().post(url))
        .header("content-type", content_type)
        .header("content-encoding", "gzip")
        .body(gzip.finish().unwrap());
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn one_port_takes_grpc_and_http() {
    let (viewer, url) = serve().await;
    let client = TraceServiceClient::connect(url.clone()).await.unwrap();
    let mut client = client.send_compressed(Gzip);
    client.export(encode(&[write_to("/grpc")])).await.unwrap();
    let body = encode(&[write_to("/http")]).encode_to_vec();
    assert_eq!(post(url + "/v1/traces", PROTOBUF, &body).await, 200);

    let calls = received(&viewer).into_iter().map(|span| span.call.unwrap());
    let calls: Vec<_> = calls
        .map(|c| format!("{} {}", c.subject, c.bytes))
        .collect();
    assert_eq!(calls, ["/grpc 64", "/http 64"]);
}

#[tokio::test]
async fn sparse_json_is_read_and_spans_without_ids_are_skipped() {
    let (viewer, url) = serve().await;
    let body = br#"{"resourceSpans": [{"scopeSpans": [{"spans": [
        {"traceId": "0102030405060708090A0B0C0D0E0F10", "spanId": "00000000000000ff", "name": "GET",
         "kind": 2, "startTimeUnixNano": 9, "endTimeUnixNano": "5", "status": {"code": 2}, "new": 1},
        {"traceId": "01", "spanId": "00000000000000fe"}]}]}]}"#;
    let json = "Application/JSON; charset=utf-8";
    assert_eq!(post(url + "/v1/traces", json, body).await, 200);
    let [span] = &received(&viewer)[..] else {
        panic!("one span is valid");
    };
    assert_eq!((span.id, &*span.name, span.busy_ns()), (0xff, "GET", 0));
    assert!(span.failed && span.remote_parent && span.call.is_none());
}

#[tokio::test]
async fn metrics_and_logs_are_accepted() {
    let (_viewer, url) = serve().await;
    for path in ["/v1/metrics", "/v1/logs"] {
        assert_eq!(post(url.clone() + path, PROTOBUF, b"").await, 200);
    }
    let mut client = MetricsServiceClient::connect(url).await.unwrap();
    assert!(
        client
            .export(ExportMetricsServiceRequest::default())
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn bad_and_oversized_bodies_are_refused() {
    let (viewer, url) = serve().await;
    let empty_groups = [0x0a, 0].repeat(1 << 20);
    let empty_objects = format!(r#"{{"resourceSpans":[{}{{}}]}}"#, "{},".repeat(1 << 20));
    for (content_type, body, status) in [
        (PROTOBUF, &b"\xff\xff"[..], 400),
        ("application/json", b"{", 400),
        ("text/plain", b"{}", 415),
        (PROTOBUF, &vec![0; BODY_BYTES + 1], 413),
        (PROTOBUF, &empty_groups, 413),
        ("application/json", empty_objects.as_bytes(), 413),
    ] {
        assert_eq!(
            post(url.clone() + "/v1/traces", content_type, body).await,
            status
        );
    }

    let mut request = encode(&[write_to("/a")]);
    request.resource_spans[0].scope_spans[0]
        .spans
        .push(otlp::Span {
            name: "x".repeat(BODY_BYTES),
            ..Default::default()
        });
    let client = TraceServiceClient::connect(url).await.unwrap();
    let refusal = client
        .send_compressed(Gzip)
        .export(request)
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(received(&viewer).is_empty());
}
