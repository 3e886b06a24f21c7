//! One attempt to send one request, over gRPC or HTTP, and what the answer means.

use std::{error::Error, io::Write, time::Duration};

use anyhow::Context;
use flate2::{Compression, write::GzEncoder};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
    trace_service_client::TraceServiceClient,
};
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use tonic::{
    Code,
    codec::CompressionEncoding,
    metadata::MetadataMap,
    transport::{Certificate, Channel, ClientTlsConfig, Identity},
};
use tonic_types::StatusExt;

use super::{
    peers,
    settings::{Backend, Protocol},
};

const USER_AGENT: &str = concat!("kernspan/", env!("CARGO_PKG_VERSION"));
const PROTOBUF: &str = "application/x-protobuf";
const RESPONSE_BYTES: usize = 64 << 10;
/// Lets the timeout in `send`, whose message is clearer, come before the channel's own.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(100);

/// Why a request was not accepted. The cause is raw: redact it before it is logged.
pub enum Failure {
    /// Worth another try, no sooner than `wait`.
    Unavailable {
        cause: String,
        wait: Duration,
    },
    Refused {
        cause: String,
    },
}

impl Failure {
    fn unavailable(cause: String) -> Self {
        let wait = Duration::ZERO;
        Self::Unavailable { cause, wait }
    }
}

type Answer = Result<ExportTraceServiceResponse, Failure>;

pub struct Transport {
    pub backend: Backend,
    client: Client,
}

enum Client {
    Grpc(Channel),
    Http(reqwest::Client),
}

impl Transport {
    /// Checks the settings; the connection is made with the first request.
    pub fn new(backend: Backend) -> anyhow::Result<Self> {
        let client = || {
            anyhow::Ok(match backend.protocol {
                Protocol::Grpc => Client::Grpc(grpc_channel(&backend)?),
                Protocol::HttpProtobuf => Client::Http(http_client(&backend)?.build()?),
            })
        };
        let client = client().with_context(|| format!("cannot set up the export to {backend}"))?;
        Ok(Self { backend, client })
    }

    pub async fn send(
        &self,
        request: ExportTraceServiceRequest,
    ) -> Result<ExportTracePartialSuccess, Failure> {
        let attempt = async {
            match &self.client {
                Client::Grpc(channel) => self.send_grpc(channel, request).await,
                Client::Http(client) => self.send_http(client, request).await,
            }
        };
        let limit = self.backend.timeout;
        let answer = tokio::time::timeout(limit, attempt).await;
        let answer = answer.map_err(|_| Failure::unavailable(format!("no answer in {limit:?}")))?;
        Ok(answer?.partial_success.unwrap_or_default())
    }

    async fn send_grpc(&self, channel: &Channel, request: ExportTraceServiceRequest) -> Answer {
        let mut client =
            TraceServiceClient::new(channel.clone()).max_decoding_message_size(RESPONSE_BYTES);
        if self.backend.gzip {
            let gzip = CompressionEncoding::Gzip;
            client = client.send_compressed(gzip).accept_compressed(gzip);
        }
        let mut request = tonic::Request::new(request);
        *request.metadata_mut() = MetadataMap::from_headers(self.backend.headers.clone());
        let response = client.export(request).await;
        Ok(response.map_err(|s| grpc_failure(&s))?.into_inner())
    }

    async fn send_http(
        &self,
        http: &reqwest::Client,
        request: ExportTraceServiceRequest,
    ) -> Answer {
        let mut post = http.post(self.backend.url.clone());
        let mut body = request.encode_to_vec();
        drop(request);
        if self.backend.gzip {
            post = post.header(CONTENT_ENCODING, "gzip");
            body = gzip(&body).map_err(|error| Failure::unavailable(error.to_string()))?;
        }
        let response = post.header(CONTENT_TYPE, PROTOBUF).body(body).send().await;
        http_answer(response.map_err(|e| Failure::unavailable(root_cause(&e.without_url())))?).await
    }
}

pub fn grpc_channel(backend: &Backend) -> anyhow::Result<Channel> {
    let mut endpoint = Channel::from_shared(backend.url.origin().ascii_serialization())?
        .user_agent(USER_AGENT)?
        .connect_timeout(backend.timeout)
        .timeout(backend.timeout + TIMEOUT_MARGIN);
    if backend.uses_tls() {
        let mut tls = match &backend.roots {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(identity) = &backend.identity {
            tls = tls.identity(Identity::from_pem(&identity.certificate, &identity.key));
        }
        endpoint = endpoint.tls_config(tls.timeout(backend.timeout))?;
    }
    Ok(endpoint.connect_lazy())
}

pub fn http_client(backend: &Backend) -> anyhow::Result<reqwest::ClientBuilder> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum keys, but is what tonic uses here"
    )]
    let provider = rustls::crypto::ring::default_provider();
    // This fails only if the provider is installed already.
    let _ = provider.install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .default_headers(backend.headers.clone())
        // A redirect would carry the headers to another host, or turn the POST into a GET.
        .redirect(reqwest::redirect::Policy::none());
    let known_peers = peers::without_lookup(&backend.url);
    if known_peers.iter().any(|peer| peer.ip().is_loopback()) {
        builder = builder.no_proxy();
    }
    if let Some(pem) = &backend.roots {
        builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem)?);
    } else if !backend.uses_tls() {
        // Plain HTTP must work in an image that has no system roots.
        builder = builder.tls_certs_only([]);
    }
    if let Some(identity) = &backend.identity {
        let pem = [&identity.certificate[..], b"\n", &identity.key].concat();
        builder = builder.identity(reqwest::Identity::from_pem(&pem)?);
    }
    Ok(builder)
}

fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    encoder.finish()
}

fn grpc_failure(status: &tonic::Status) -> Failure {
    // A status with a source was made here, from a failed connection.
    if let Some(source) = status.source() {
        return Failure::unavailable(root_cause(source));
    }
    let cause = format!("{:?}: {}", status.code(), status.message());
    let retry_info = status.get_details_retry_info();
    let retryable = match status.code() {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => true,
        Code::ResourceExhausted => retry_info.is_some(),
        _ => false,
    };
    if retryable {
        let wait = retry_info.and_then(|info| info.retry_delay);
        let wait = wait.unwrap_or_default();
        Failure::Unavailable { cause, wait }
    } else {
        Failure::Refused { cause }
    }
}

async fn http_answer(mut response: reqwest::Response) -> Answer {
    let mut body = Vec::new();
    while body.len() < RESPONSE_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend(chunk);
    }
    let header = |name| response.headers().get(name)?.to_str().ok();
    let content_type = header(CONTENT_TYPE).unwrap_or_default();
    let status = response.status();
    if status.is_success() {
        // A backend's web interface answers 200 to anything.
        if content_type.starts_with("text/html") && !body.is_empty() {
            let cause = "it answers with a web page, so this is not its OTLP port".into();
            return Err(Failure::Refused { cause });
        }
        return Ok(ExportTraceServiceResponse::decode(&*body).unwrap_or_default());
    }
    let explanation = match tonic_types::Status::decode(&*body) {
        Ok(status) => status.message,
        Err(_) if content_type.starts_with("text/html") => String::new(),
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    let cause = match explanation.trim() {
        "" => format!("HTTP {status}"),
        explanation => format!("HTTP {status}: {explanation}"),
    };
    if matches!(status.as_u16(), 429 | 502..=504) {
        let seconds = header(RETRY_AFTER).and_then(|value| value.parse().ok());
        let wait = Duration::from_secs(seconds.unwrap_or(0));
        Err(Failure::Unavailable { cause, wait })
    } else {
        Err(Failure::Refused { cause })
    }
}

/// The outer errors only say "transport error".
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
