//! An OTLP receiver. Each port serves gRPC, HTTP with protobuf and HTTP with JSON alike.

use std::{future::ready, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Request, State},
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::post,
};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::bytes::Buf;
use tokio::sync::Semaphore;
use tonic::{
    Status,
    codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder},
};
use tower_http::decompression::RequestDecompressionLayer;

use super::wire::{self, Undecodable};
use crate::{export::Warning, text::printable};

/// After decompression. The Collector's default for gRPC.
pub const BODY_BYTES: usize = 4 << 20;
const REQUESTS_AT_ONCE: usize = 4;
/// A client that stalls gives up its turn after this long.
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";

struct Receiver {
    accept: Box<dyn Fn(&ExportTraceServiceRequest) + Send + Sync>,
    turns: Semaphore,
    warning: Warning,
}

impl Receiver {
    fn warn(&self, cause: &str) {
        let cause: String = printable(cause).chars().take(200).collect();
        let message = format_args!("refused an application's spans: {cause}");
        self.warning.raise(message);
    }
}

/// Hands traces to `accept`. Metrics and logs are taken and dropped, so that SDKs stay quiet.
pub fn router(accept: impl Fn(&ExportTraceServiceRequest) + Send + Sync + 'static) -> Router {
    let receiver = Arc::new(Receiver {
        accept: Box::new(accept),
        turns: Semaphore::new(REQUESTS_AT_ONCE),
        warning: Warning::default(),
    });
    let method = |service| format!("/opentelemetry.proto.collector.{service}/Export");
    Router::new()
        .route("/v1/traces", post(http_traces))
        .route("/v1/metrics", post(http_discard))
        .route("/v1/logs", post(http_discard))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .layer(RequestDecompressionLayer::new())
        .route(&method("trace.v1.TraceService"), post(grpc_traces))
        .route(&method("metrics.v1.MetricsService"), post(grpc_discard))
        .route(&method("logs.v1.LogsService"), post(grpc_discard))
        .layer(middleware::from_fn_with_state(receiver.clone(), take_turn))
        .with_state(receiver)
}

async fn take_turn(receiver: State<Arc<Receiver>>, request: Request, next: Next) -> Response {
    let _turn = receiver.turns.acquire().await;
    let response = tokio::time::timeout(REQUEST_LIMIT, next.run(request)).await;
    response.unwrap_or_else(|_| StatusCode::SERVICE_UNAVAILABLE.into_response())
}

async fn http_traces(
    receiver: State<Arc<Receiver>>,
    headers: HeaderMap,
    body: Result<Bytes, axum::extract::rejection::BytesRejection>,
) -> Response {
    let refuse = |status: StatusCode, cause: String| {
        receiver.warn(&cause);
        (status, cause).into_response()
    };
    let decoded = match (media_type(&headers).as_str(), body) {
        (_, Err(rejection)) => return refuse(rejection.status(), rejection.body_text()),
        (PROTOBUF, Ok(body)) => wire::from_protobuf(&body),
        (JSON, Ok(body)) => wire::from_json(&body),
        _ => {
            let cause = format!("the content type must be {PROTOBUF} or {JSON}");
            return refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause);
        }
    };
    match decoded {
        Ok(request) => {
            (receiver.accept)(&request);
            http_success(&headers)
        }
        Err(error @ Undecodable::TooLarge) => {
            refuse(StatusCode::PAYLOAD_TOO_LARGE, error.to_string())
        }
        Err(error) => refuse(StatusCode::BAD_REQUEST, error.to_string()),
    }
}

/// The body is read, since a client that cannot finish writing it reports an error.
async fn http_discard(headers: HeaderMap, _body: Bytes) -> Response {
    http_success(&headers)
}

fn http_success(request_headers: &HeaderMap) -> Response {
    match media_type(request_headers).as_str() {
        JSON => ([(CONTENT_TYPE, JSON)], "{}").into_response(),
        _ => ([(CONTENT_TYPE, PROTOBUF)], "").into_response(),
    }
}

fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(CONTENT_TYPE).and_then(|v| v.to_str().ok());
    let essence = value.and_then(|value| value.split(';').next());
    essence.unwrap_or_default().trim().to_ascii_lowercase()
}

async fn grpc_traces(receiver: State<Arc<Receiver>>, request: Request) -> Response {
    let response = grpc(request, |body| {
        let decoded = wire::from_protobuf(body).map_err(|error| match error {
            Undecodable::TooLarge => Status::resource_exhausted(error.to_string()),
            _ => Status::invalid_argument(error.to_string()),
        })?;
        (receiver.accept)(&decoded);
        Ok(())
    })
    .await;
    // Only a failure has its status in the headers.
    if let Some(status) = Status::from_header_map(response.headers()) {
        receiver.warn(status.message());
    }
    response
}

async fn grpc_discard(request: Request) -> Response {
    grpc(request, |_| Ok(())).await
}

async fn grpc(request: Request, take: impl Fn(&[u8]) -> Result<(), Status>) -> Response {
    let service = tower::service_fn(|message: tonic::Request<Bytes>| {
        ready(take(message.get_ref()).map(tonic::Response::new))
    });
    let mut server = tonic::server::Grpc::new(Undecoded)
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(BODY_BYTES);
    server.unary(service, request).await.into_response()
}

/// Leaves a request as bytes, and answers with the empty message, which is success for any signal.
struct Undecoded;

impl Codec for Undecoded {
    type Encode = ();
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Undecoded {
    type Item = ();
    type Error = Status;

    fn encode(&mut self, (): (), _: &mut EncodeBuf<'_>) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}
