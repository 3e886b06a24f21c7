//! The account as OTLP metrics, when `OTEL_METRICS_EXPORTER` asks for them.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use opentelemetry::{
    KeyValue,
    metrics::{AsyncInstrument, MeterProvider},
};
use opentelemetry_otlp::{
    Compression, MetricExporter, RetryPolicy, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    metrics::{SdkMeterProvider, Temporality, data::ResourceMetrics, exporter::PushMetricExporter},
};
use opentelemetry_semantic_conventions::attribute as semconv;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tonic::metadata::MetadataMap;

use super::{
    delivery::Warning,
    detached, ledger, names,
    settings::{Backend, Environment, Options, Protocol, Signal},
    transport,
};
use crate::account::{Account, Class, Reason};

const LAST_EXPORT_LIMIT: Duration = Duration::from_secs(2);

pub struct Metrics(Option<(SdkMeterProvider, Current)>);

/// The exporter of the moment. A reload keeps the provider, so that the series go on.
#[derive(Clone)]
struct Current(Arc<Mutex<Arc<Reporting>>>);

impl Metrics {
    pub async fn start(
        options: &Options,
        env: &Environment,
        account: &Arc<Account>,
    ) -> anyhow::Result<Self> {
        let mut exporters = env.get("OTEL_METRICS_EXPORTER").unwrap_or("").split(',');
        if !exporters.any(|name| name.trim().eq_ignore_ascii_case("otlp")) {
            return Ok(Self(None));
        }
        let current = Current(Arc::new(Mutex::new(Reporting::start(options, env).await?)));
        let provider = SdkMeterProvider::builder()
            .with_resource(resource())
            .with_periodic_exporter(current.clone())
            .build();
        observe(&provider, account);
        Ok(Self(Some((provider, current))))
    }

    /// Sends later exports as these settings say, or fails and changes nothing.
    pub async fn redirect(&self, options: &Options, env: &Environment) -> anyhow::Result<()> {
        if let Some((_, current)) = &self.0 {
            let exporter = Reporting::start(options, env).await?;
            *current.0.lock() = exporter;
        }
        Ok(())
    }

    /// Exports the final totals.
    pub async fn finish(mut self) {
        let Some((provider, current)) = self.0.take() else {
            return;
        };
        drop(current);
        let last = detached("metrics-stop", move || provider.shutdown());
        if tokio::time::timeout(LAST_EXPORT_LIMIT, last).await.is_err() {
            log::warn!("the last metrics got no answer in {LAST_EXPORT_LIMIT:?}");
        }
    }
}

impl Drop for Metrics {
    /// The provider's own drop waits for the backend, which must not delay an error message.
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}

/// The agent's own identity. `OTEL_SERVICE_NAME` is left to the command, which inherits it.
fn resource() -> Resource {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let instance = format!("{:032x}", fastrand::u128(..));
    Resource::builder()
        .with_service_name(names::SCOPE)
        .with_attributes([
            KeyValue::new(semconv::SERVICE_VERSION, env!("CARGO_PKG_VERSION")),
            KeyValue::new(semconv::SERVICE_INSTANCE_ID, instance),
            KeyValue::new(semconv::HOST_NAME, host.to_string_lossy().into_owned()),
        ])
        .build()
}

fn observe(provider: &SdkMeterProvider, account: &Arc<Account>) {
    type Read = fn(&Account, &dyn AsyncInstrument<u64>);
    let meter = provider.meter(names::SCOPE);
    let counter = |name: &'static str, unit: &'static str, about: &'static str, read: Read| {
        let account = Arc::clone(account);
        meter
            .u64_observable_counter(name)
            .with_unit(unit)
            .with_description(about)
            .with_callback(move |counter| read(&account, counter))
            .build();
    };
    counter(
        "kernspan.spans.sent",
        "{span}",
        "Spans that every destination accepted",
        |account, counter| counter.observe(account.sent(), &[]),
    );
    counter(
        "kernspan.calls.folded",
        "{call}",
        "Calls that share a span with an earlier one",
        |account, counter| counter.observe(account.folded(), &[]),
    );
    counter(
        "kernspan.lost",
        "{item}",
        "Calls and spans that should have been delivered and were not",
        |account, counter| {
            let mut lost = account.missing(Class::Lost);
            // One series is always there, so that "nothing lost" differs from "no data".
            if !lost.iter().any(|(reason, _)| *reason == ledger::QUEUE_FULL) {
                lost.push((ledger::QUEUE_FULL, 0));
            }
            observe_reasons(counter, &lost);
        },
    );
    counter(
        "kernspan.withheld",
        "{item}",
        "Calls left out because their parent was in doubt",
        |account, counter| observe_reasons(counter, &account.missing(Class::Withheld)),
    );
}

fn observe_reasons(counter: &dyn AsyncInstrument<u64>, totals: &[(Reason, u64)]) {
    for (reason, total) in totals {
        let stage = KeyValue::new("stage", reason.stage);
        counter.observe(*total, &[stage, KeyValue::new("reason", reason.name)]);
    }
}

/// An exporter whose failures reach the log; the SDK's reader drops them.
struct Reporting {
    exporter: MetricExporter,
    backend: Backend,
    warning: Warning,
}

impl Reporting {
    async fn start(options: &Options, env: &Environment) -> anyhow::Result<Arc<Self>> {
        let backend = Backend::resolve(options, env, Signal::Metrics)?;
        let failed = format!("cannot set up the export of metrics to {backend}");
        let runtime = Handle::current();
        // The blocking HTTP client, which the SDK's reader needs, cannot be made on an async thread.
        let exporter = detached("metrics-start", move || Self::new(backend, &runtime)).await;
        Ok(exporter.context(failed.clone())?.context(failed)?.into())
    }

    fn new(backend: Backend, runtime: &Handle) -> anyhow::Result<Self> {
        // No retries: the next export carries the totals again.
        let exporter = match backend.protocol {
            Protocol::Grpc => {
                let _inside = runtime.enter();
                let mut builder = MetricExporter::builder()
                    .with_tonic()
                    .with_channel(transport::grpc_channel(&backend)?)
                    .with_metadata(MetadataMap::from_headers(backend.headers.clone()))
                    .with_retry_policy(RetryPolicy::disabled());
                if backend.gzip {
                    builder = builder.with_compression(Compression::Gzip);
                }
                builder.with_timeout(backend.timeout).build()?
            }
            Protocol::HttpProtobuf => {
                let client =
                    reqwest::blocking::ClientBuilder::from(transport::http_client(&backend)?);
                let mut builder = MetricExporter::builder()
                    .with_http()
                    .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
                    .with_http_client(client.timeout(backend.timeout).build()?)
                    .with_endpoint(backend.url.as_str())
                    .with_retry_policy(RetryPolicy::disabled());
                if backend.gzip {
                    builder = builder.with_compression(Compression::Gzip);
                }
                builder.with_timeout(backend.timeout).build()?
            }
        };
        Ok(Self {
            exporter,
            backend,
            warning: Warning::default(),
        })
    }
}

impl PushMetricExporter for Current {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let now = Arc::clone(&self.0.lock());
        now.exporter.export(metrics).await.inspect_err(|error| {
            let (backend, cause) = (&now.backend, now.backend.redact(&error.to_string()));
            let message = format_args!("cannot send metrics to {backend}: {cause}");
            now.warning.raise(message);
        })
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.lock().exporter.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.lock().exporter.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.0.lock().exporter.temporality()
    }
}
