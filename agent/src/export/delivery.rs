//! Moves batches from a queue to a destination, and settles each with the ledger.

use std::{
    fmt::Display,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use tokio::{runtime::Handle, task::JoinSet};

use super::{
    ledger::{self, Ledger},
    queue::{Batch, Queue},
    settings::{Backend, Protocol},
    transport::{Failure, Transport},
};

/// Requests under way at once, so that a distant backend's round trip does not set the pace.
const IN_FLIGHT: usize = 4;
const RETRIES: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// A backend that asks for a longer pause does not get the batch again.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const WARNING_INTERVAL: Duration = Duration::from_secs(300);

/// A destination in this process, which may block.
pub type Writer = Box<dyn FnMut(&ExportTraceServiceRequest) -> anyhow::Result<()> + Send>;

/// Logs a lasting trouble when it starts and then rarely, not for each batch.
#[derive(Default)]
pub struct Warning(Mutex<Option<Instant>>);

impl Warning {
    pub fn raise(&self, message: impl Display) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            log::warn!("{message}");
        }
    }
}

/// Blocks until `queue` ends. Batches go on to `onward`, so a dead backend holds up no file.
pub fn write_all(
    runtime: &Handle,
    queue: &Queue,
    mut write: Writer,
    onward: Option<&Queue>,
    ledger: &Ledger,
) {
    let warning = Warning::default();
    while let Some(mut batch) = runtime.block_on(queue.next()) {
        match write(&batch.encode()) {
            Ok(()) => ledger.note_delivery(),
            Err(error) => {
                warning.raise(format_args!("{error:#}"));
                ledger.fail(&mut batch, ledger::OUTPUT_FAILED);
            }
        }
        match onward {
            None => ledger.settle(&batch, 0),
            Some(onward) => {
                if let Err(mut batch) = onward.push_batch(batch) {
                    ledger.fail(&mut batch, ledger::QUEUE_FULL);
                }
            }
        }
    }
    if let Some(onward) = onward {
        onward.close();
    }
}

pub struct Sender {
    transport: Transport,
    ledger: Arc<Ledger>,
    unavailable: Warning,
    refused: Warning,
}

impl Sender {
    pub fn new(transport: Transport, ledger: Arc<Ledger>) -> Arc<Self> {
        Arc::new(Self {
            transport,
            ledger,
            unavailable: Warning::default(),
            refused: Warning::default(),
        })
    }

    pub fn backend(&self) -> &Backend {
        &self.transport.backend
    }

    pub async fn send_all(self: Arc<Self>, queue: Arc<Queue>) {
        let mut under_way = JoinSet::new();
        while let Some(batch) = queue.next().await {
            under_way.spawn(Arc::clone(&self).deliver(batch));
            if under_way.len() >= IN_FLIGHT {
                under_way.join_next().await;
            }
        }
        while under_way.join_next().await.is_some() {}
    }

    pub fn warn_unavailable(&self, cause: &str) {
        self.warn(&self.unavailable, "cannot send spans to", cause);
    }

    async fn deliver(self: Arc<Self>, mut batch: Batch) {
        for retry in 0..=RETRIES {
            match self.transport.send(batch.encode()).await {
                Ok(partial) => {
                    let rejected = usize::try_from(partial.rejected_spans).unwrap_or(0);
                    if rejected > 0 {
                        let what = "some spans were rejected by";
                        self.warn(&self.refused, what, &partial.error_message);
                    }
                    self.ledger.note_delivery();
                    return self.ledger.settle(&batch, rejected);
                }
                Err(Failure::Refused { cause }) => {
                    self.warn(&self.refused, "spans were refused by", &cause);
                    return self.ledger.fail(&mut batch, ledger::REFUSED);
                }
                Err(Failure::Unavailable { cause, wait }) => {
                    self.warn_unavailable(&cause);
                    if retry == RETRIES || wait > LONGEST_WAIT {
                        break;
                    }
                    let jitter = 0.8 + 0.4 * fastrand::f64();
                    let backoff = (FIRST_BACKOFF * (1 << retry)).mul_f64(jitter);
                    tokio::time::sleep(backoff.max(wait)).await;
                }
            }
        }
        self.ledger.fail(&mut batch, ledger::UNAVAILABLE);
    }

    fn warn(&self, warning: &Warning, what: &str, cause: &str) {
        let backend = self.backend();
        let cause = backend.redact(cause);
        let hint = match (backend.protocol, backend.url.port()) {
            (Protocol::HttpProtobuf, Some(4317)) => "; port 4317 usually wants --protocol grpc",
            (Protocol::Grpc, Some(4318)) => "; port 4318 usually wants --protocol http/protobuf",
            _ => "",
        };
        warning.raise(format_args!("{what} {backend}: {cause}{hint}"));
    }
}
