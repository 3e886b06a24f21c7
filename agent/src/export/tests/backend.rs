//! A scripted OTLP backend on loopback, for both protocols.

use std::{
    collections::VecDeque,
    io::Read,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    body::Bytes,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{Html, IntoResponse, Response},
    routing::post,
};
use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{
            ExportMetricsServiceRequest, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    trace::v1::Span,
};
use prost::Message;
use tokio::net::{TcpListener, TcpSocket};
use tonic::{Code, Status, codec::CompressionEncoding::Gzip, service::Routes};
use tonic_types::{ErrorDetails, StatusExt};

pub const BUSY_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Reply {
    Accept,
    Reject(i64),
    /// Asks for a pause of `BUSY_FOR`.
    Busy,
    TooLarge,
    /// Quotes the `authorization` header.
    Unauthorised,
    WebPage,
    Hang,
}

#[derive(Default)]
pub struct Seen {
    script: VecDeque<Reply>,
    pub traces: Vec<ExportTraceServiceRequest>,
    pub metrics: Vec<ExportMetricsServiceRequest>,
    pub headers: Vec<HeaderMap>,
    pub times: Vec<Instant>,
}

#[derive(Clone)]
pub struct MockBackend {
    pub address: SocketAddr,
    pub seen: Arc<Mutex<Seen>>,
}

/// A port that refuses connections for as long as the socket is held.
pub fn dead_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

impl MockBackend {
    /// Answers trace requests by the script, whose last reply repeats.
    pub async fn start(script: &[Reply]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let backend = Self {
            address: listener.local_addr().unwrap(),
            seen: Arc::default(),
        };
        backend.seen.lock().unwrap().script.extend(script);
        let router = Routes::new(TraceServiceServer::new(backend.clone()).accept_compressed(Gzip))
            .add_service(MetricsServiceServer::new(backend.clone()))
            .into_axum_router()
            .route("/v1/{signal}", post(http).with_state(backend.clone()));
        tokio::spawn(axum::serve(listener, router).into_future());
        backend
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn spans(&self) -> Vec<Span> {
        super::spans_in(&self.seen.lock().unwrap().traces)
    }

    fn take(&self, request: ExportTraceServiceRequest, headers: &HeaderMap) -> Reply {
        let mut seen = self.seen.lock().unwrap();
        seen.traces.push(request);
        seen.headers.push(headers.clone());
        seen.times.push(Instant::now());
        match seen.script.len() {
            1 => seen.script[0],
            _ => seen.script.pop_front().unwrap(),
        }
    }

    fn take_metrics(&self, request: ExportMetricsServiceRequest, headers: HeaderMap) {
        let mut seen = self.seen.lock().unwrap();
        seen.metrics.push(request);
        seen.headers.push(headers);
    }
}

fn rejecting(rejected_spans: i64) -> ExportTraceServiceResponse {
    ExportTraceServiceResponse {
        partial_success: Some(ExportTracePartialSuccess {
            rejected_spans,
            error_message: "too old".into(),
        }),
    }
}

fn bad_token(headers: &HeaderMap) -> String {
    format!("bad token\n{:?}", headers["authorization"])
}

async fn http(backend: State<MockBackend>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let mut plain = body.to_vec();
    if headers.contains_key("content-encoding") {
        plain.clear();
        let mut decoder = flate2::read::GzDecoder::new(&*body);
        decoder.read_to_end(&mut plain).unwrap();
    }
    if uri.path() == "/v1/metrics" {
        backend.take_metrics(Message::decode(&*plain).unwrap(), headers);
        return ().into_response();
    }
    match backend.take(Message::decode(&*plain).unwrap(), &headers) {
        Reply::Accept => ().into_response(),
        Reply::Reject(spans) => rejecting(spans).encode_to_vec().into_response(),
        Reply::Busy => {
            let pause = [("retry-after", BUSY_FOR.as_secs().to_string())];
            (StatusCode::TOO_MANY_REQUESTS, pause).into_response()
        }
        Reply::TooLarge => StatusCode::PAYLOAD_TOO_LARGE.into_response(),
        Reply::Unauthorised => (StatusCode::UNAUTHORIZED, bad_token(&headers)).into_response(),
        Reply::WebPage => Html("<!doctype html>").into_response(),
        Reply::Hang => std::future::pending().await,
    }
}

#[tonic::async_trait]
impl TraceService for MockBackend {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> Result<tonic::Response<ExportTraceServiceResponse>, Status> {
        let headers = request.metadata().clone().into_headers();
        match self.take(request.into_inner(), &headers) {
            Reply::Accept => Ok(ExportTraceServiceResponse::default().into()),
            Reply::Reject(spans) => Ok(rejecting(spans).into()),
            Reply::Busy => {
                let pause = ErrorDetails::with_retry_info(Some(BUSY_FOR));
                Err(Status::with_error_details(
                    Code::ResourceExhausted,
                    "busy",
                    pause,
                ))
            }
            Reply::TooLarge => Err(Status::resource_exhausted("too large")),
            Reply::Unauthorised => Err(Status::unauthenticated(bad_token(&headers))),
            Reply::WebPage => Err(Status::unimplemented("")),
            Reply::Hang => std::future::pending().await,
        }
    }
}

#[tonic::async_trait]
impl MetricsService for MockBackend {
    async fn export(
        &self,
        request: tonic::Request<ExportMetricsServiceRequest>,
    ) -> Result<tonic::Response<ExportMetricsServiceResponse>, Status> {
        let headers = request.metadata().clone().into_headers();
        self.take_metrics(request.into_inner(), headers);
        Ok(ExportMetricsServiceResponse::default().into())
    }
}
