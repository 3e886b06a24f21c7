use std::{net::SocketAddr, process::ExitCode, sync::Arc};
use crate::{account::Account, join::KernelSpan};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[arg(last = true)]
    pub command: Vec<std::ffi::OsString>,
}

/// How the subcommand connects the tracing stages to the rest.
pub struct Wiring {
    /// Takes finished spans, on the reader's thread: it must never wait.
    pub sink: Box<dyn FnMut(Vec<KernelSpan>) + Send>,
    pub account: Arc<Account>,
    /// Where spans are exported to. Calls to these peers are an SDK's own export, and make no span.
    pub otlp_peers: Vec<SocketAddr>,
    /// Variables to set (`Some`) or remove (`None`) for `-- COMMAND`.
    pub command_env: Vec<(String, Option<String>)>,
}

/// Traces until the targets end or a signal comes; every span has reached the sink on return.
pub async fn trace(_options: Options, _wiring: Wiring) -> anyhow::Result<ExitCode> {
    anyhow::bail!("not built")
}
