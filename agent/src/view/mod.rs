//! Shows traces to a person. It reads OTLP only, so kernel spans enter as any others do.

mod receiver;
mod span;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod waterfall;
mod wire;

use std::{
    io::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    time::{Duration, Instant},
};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use tokio::net::TcpListener;

use self::{store::Store, waterfall::Canvas};

const TICK: Duration = Duration::from_millis(100);
/// Longer than an SDK's default batch delay.
const APPLICATION_PATIENCE: Duration = Duration::from_secs(8);

/// Collects spans from any thread, and draws each trace once it is whole.
#[derive(Clone)]
pub struct Viewer(Arc<Mutex<Store>>);

impl Viewer {
    /// `sdk_delay` is how long the applications may keep a finished span.
    pub fn new(sdk_delay: Duration) -> Self {
        Self(Arc::new(Mutex::new(Store::new(sdk_delay))))
    }

    pub fn accept(&self, request: &ExportTraceServiceRequest) {
        let (spans, now) = (span::read(request), Instant::now());
        let mut store = self.store();
        for (trace, span) in spans {
            store.insert(trace, span, now);
        }
    }

    /// Receives OTLP until the future is dropped.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let router = receiver::router(move |request| self.accept(request));
        axum::serve(listener, router).await
    }

    /// Blocks, drawing on standard output, until `stop`'s sender is dropped; then draws the rest.
    pub fn draw_until(&self, stop: &mpsc::Receiver<()>) -> io::Result<()> {
        let mut warned = false;
        loop {
            let last = stop.recv_timeout(TICK) != Err(mpsc::RecvTimeoutError::Timeout);
            let traces = if last {
                self.store().take_all()
            } else {
                self.store().take_due(Instant::now())
            };
            for trace in traces {
                let drawing = waterfall::draw(trace, Canvas::of_stdout());
                io::stdout().write_all(drawing.as_bytes())?;
            }
            if !warned && self.lacks_application_spans(last) {
                warned = true;
                log::warn!(
                    "kernel spans have come, but none of the application's yet; \
                     its OTLP exporter must send to where kernspan listens"
                );
            }
            if last {
                return Ok(());
            }
        }
    }

    /// Spans of traces that were never drawn, because the output was too slow.
    pub fn dropped(&self) -> usize {
        self.store().dropped
    }

    fn lacks_application_spans(&self, at_exit: bool) -> bool {
        let store = self.store();
        let overdue = |since: Instant| at_exit || since.elapsed() >= APPLICATION_PATIENCE;
        !store.has_application_spans && store.kernel_spans_since.is_some_and(overdue)
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
