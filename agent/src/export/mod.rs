//! Takes spans from the reader's thread to a file, an OTLP backend, or both.
//!
//! ```text
//! sink ──► queue ──► file ──► queue ──► backend
//! ```
//!
//! Spans wait in compact form and are encoded only as they leave. Each is counted once: as sent if
//! every destination accepted it, else as lost.

mod delivery;
mod encode;
mod file;
mod ledger;
mod metrics;
pub(crate) mod names;
mod peers;
mod queue;
mod settings;
#[cfg(test)]
pub(crate) mod tests;
mod transport;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
    task::JoinSet,
    time::Instant,
};

use self::{
    delivery::Sender,
    file::OutputFile,
    ledger::Ledger,
    queue::Queue,
    settings::{Backend, Signal},
    transport::Transport,
};
pub use self::{
    delivery::{Warning, Writer},
    encode::encode,
    metrics::Metrics,
    settings::{Environment, FILE_SETTINGS, Options, Protocol},
};
use crate::{account::Account, join::KernelSpan};

/// The flush at exit ends when no destination has taken a batch for this long,
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);
/// and after this long in any case.
const FLUSH_LIMIT: Duration = Duration::from_secs(9);

pub struct Exporter {
    queue: Arc<Queue>,
    ledger: Arc<Ledger>,
    sender: Option<Arc<Sender>>,
    workers: JoinSet<()>,
    /// Each sink holds a receiver.
    sinks: watch::Sender<()>,
}

impl Exporter {
    /// Fails on a setting or an output file that can never work. Call it inside the runtime.
    pub fn start(
        options: &Options,
        env: &Environment,
        account: Arc<Account>,
    ) -> anyhow::Result<Self> {
        let mut transport = None;
        if options.endpoint.is_some() || env.file_has_endpoint() || options.output.is_none() {
            let backend = Backend::resolve(options, env, Signal::Traces)?;
            transport = Some(Transport::new(backend)?);
        }
        let file = options
            .output
            .as_deref()
            .map(OutputFile::open)
            .transpose()?;
        let writer = file.map(|mut file| -> Writer { Box::new(move |line| file.write(line)) });
        Ok(Self::spawn(writer, transport, account))
    }

    /// Hands each request to `writer`, and nothing to the network.
    pub fn in_process(writer: Writer, account: Arc<Account>) -> Self {
        Self::spawn(Some(writer), None, account)
    }

    fn spawn(writer: Option<Writer>, transport: Option<Transport>, account: Arc<Account>) -> Self {
        let both = writer.is_some() && transport.is_some();
        let capacity = queue::CAPACITY_BYTES / if both { 2 } else { 1 };
        let queue = Queue::new(capacity);
        let onward = both.then(|| Queue::new(capacity));
        let ledger = Arc::new(Ledger::new(account));
        let sender = transport.map(|transport| Sender::new(transport, Arc::clone(&ledger)));
        let mut workers = JoinSet::new();
        if let Some(sender) = &sender {
            let source = Arc::clone(onward.as_ref().unwrap_or(&queue));
            workers.spawn(Arc::clone(sender).send_all(source));
        }
        if let Some(writer) = writer {
            let (queue, ledger) = (Arc::clone(&queue), Arc::clone(&ledger));
            let runtime = Handle::current();
            let written = detached("export", move || {
                delivery::write_all(&runtime, &queue, writer, onward.as_deref(), &ledger);
            });
            workers.spawn(async { written.await.unwrap_or_default() });
        }
        Self {
            queue,
            ledger,
            sender,
            workers,
            sinks: watch::Sender::default(),
        }
    }

    /// Takes spans without ever waiting; those that find no room are counted as lost.
    pub fn sink(&self) -> Box<dyn FnMut(Vec<KernelSpan>) + Send> {
        let (queue, ledger) = (Arc::clone(&self.queue), Arc::clone(&self.ledger));
        let in_use = self.sinks.subscribe();
        Box::new(move |spans| {
            let _ = &in_use;
            ledger.admit(spans.len());
            ledger.lose(ledger::QUEUE_FULL, queue.push(spans));
        })
    }

    /// Where the targets' SDKs probably export to: this backend, and the one that `env` names.
    pub async fn otlp_peers(&self, env: &Environment) -> Vec<SocketAddr> {
        let inherited = Backend::resolve(&Options::default(), &env.without_file(), Signal::Traces);
        let mut peers = inherited.map_or(Vec::new(), |b| peers::without_lookup(&b.url));
        if let Some(sender) = &self.sender {
            peers.extend(peers::look_up(sender.backend().url.clone()).await);
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Finishes once every sink has been dropped.
    pub async fn finish_after_sinks(self) {
        self.sinks.closed().await;
        self.finish().await;
    }

    /// Delivers what is queued, within a bounded time, and counts the rest as lost.
    pub async fn finish(mut self) {
        self.queue.close();
        let limit = Instant::now() + FLUSH_LIMIT;
        loop {
            let deliveries = self.ledger.deliveries();
            let deadline = limit.min(Instant::now() + FLUSH_PATIENCE);
            match tokio::time::timeout_at(deadline, self.workers.join_next()).await {
                Ok(None) => break,
                Ok(Some(_)) => {}
                Err(_) if deadline < limit && self.ledger.deliveries() > deliveries => {}
                Err(_) => {
                    if let Some(sender) = &self.sender {
                        sender.warn_unavailable("no answer in time for the exit");
                    }
                    break;
                }
            }
        }
        self.workers.shutdown().await;
        self.ledger.write_off();
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// Starts `work` on a thread that, unlike the runtime's blocking ones, cannot hold up the exit.
/// Gives `None` if the thread could not run to its end.
pub(crate) fn detached<T, F>(name: &str, work: F) -> impl Future<Output = Option<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (done, result) = oneshot::channel();
    let thread = std::thread::Builder::new().name(name.into());
    if let Err(error) = thread.spawn(move || drop(done.send(work()))) {
        log::error!("cannot start the {name} thread: {error}");
    }
    async { result.await.ok() }
}
