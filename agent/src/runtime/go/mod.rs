//! Reads a Go executable and says how to trace it.
//!
//! Everything comes from what the Go runtime itself needs, so stripping takes none of it away:
//! functions from the pclntab, field offsets from the type descriptors, versions from the build
//! information. The file is untrusted and may be huge, so it is streamed and never mapped.

mod build_info;
mod code;
mod elf;
mod functions;
mod layout;
mod module;
mod ownership;
mod reader;
#[cfg(test)]
mod sample;
mod services;
#[cfg(test)]
mod tests;
mod types;

use std::fs::File;

use kernspan_common::context::go::Layout;

use self::build_info::BuildInfo;
use self::elf::Image;
use self::functions::Function;
use self::module::Module;
use self::ownership::Ownership;
pub use self::services::Landmarks;

const START: &str = "go.opentelemetry.io/otel/sdk/trace.(*tracer).Start";
const STARTED: &str = "go.opentelemetry.io/otel/sdk/trace.(*recordingSpan).runtimeTrace";
const ENDED: &str = "go.opentelemetry.io/otel/sdk/trace.(*recordingSpan).End";
/// The method has a value receiver, but a call through an interface enters this wrapper.
const UNSAMPLED_ENDED: &str = "go.opentelemetry.io/otel/sdk/trace.(*nonRecordingSpan).End";
const HTTP_ROUND_TRIP: &str = "net/http.(*Transport).roundTrip";
const GRPC_ROUND_TRIP: &str = "google.golang.org/grpc.(*csAttempt).newStream";
const HTTP_CONNECTION_TAKEN: &str = "net/http.(*persistConn).roundTrip";
const HTTP_SERVE: &str = "net/http.(*conn).serve";
/// In every binary, and starts by ranging over `allp`.
const LOADS_PROCESSORS: &str = "runtime.preemptall";
/// In every binary, and written in assembly that starts by loading `g` from its thread-local slot.
const LOADS_G: &str = "runtime.morestack";

/// How to trace one Go executable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binary {
    /// As `go version` shows it: `go1.26.8`.
    pub go_version: String,
    /// As `go.mod` spells it: `v1.48.0`. Absent if the build recorded none.
    pub sdk_version: Option<String>,
    pub layout: Layout,
    pub sites: Sites,
    /// What cannot be followed in it, and why. Its other calls are traced.
    pub shortfalls: Vec<String>,
}

/// File offsets for uprobes. At each, RAX holds the receiver and R14 holds `g`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sites {
    /// A recording span has started, and has its ids.
    pub span_started: u64,
    /// A recording span is about to end.
    pub span_ended: u64,
    /// Any span is about to start, sampled or not.
    pub any_start: u64,
    /// A span that does not record is about to end.
    pub unsampled_ended: Option<u64>,
    /// An HTTP or gRPC client sends a request, on the goroutine that started its client span.
    pub round_trips: Vec<u64>,
    /// An HTTP/1 client has the connection for a request, on that goroutine too.
    pub connection_taken: Option<u64>,
}

/// Why a Go executable cannot be traced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "this {go_version} program does not link the OpenTelemetry tracing SDK; \
         make its spans with go.opentelemetry.io/otel/sdk/trace"
    )]
    NoSdk { go_version: String },
    #[error("this program was built with a Go older than 1.20; rebuild it with a later one")]
    OldGo,
    #[error(
        "this Go program's function table has the unknown format {magic:#x}; \
         upgrade kernspan, or build with an earlier Go and no obfuscator"
    )]
    UnknownFormat { magic: u32 },
    #[error("this Go program is not for x86-64; build it with GOARCH=amd64")]
    Architecture,
    #[error(
        "this Go program lacks {what}; build it with OpenTelemetry SDK 1.11 or later, \
         or upgrade kernspan if its Go or SDK is the newer of the two"
    )]
    Missing { what: String },
    #[error(
        "the machine code of {function} is not as Go's compiler writes it; \
         build an ordinary executable, or upgrade kernspan"
    )]
    UnknownCode { function: &'static str },
    #[error(
        "this Go program's {part} cannot be understood; \
         rebuild it with no packer or obfuscator, or upgrade kernspan"
    )]
    Malformed { part: &'static str },
    #[error("cannot read the executable: {cause}; check the file and its file system")]
    Unreadable { cause: String },
}

type Result<T, E = Refusal> = std::result::Result<T, E>;

/// How to trace `file`, or `None` if it is not a Go executable. Leaves the file's position alone.
pub fn inspect(file: &File) -> Result<Option<Binary>> {
    let Some(image) = Image::open(file)? else {
        return Ok(None);
    };
    let BuildInfo {
        go_version,
        sdk_version,
        main_module,
    } = BuildInfo::read(&image)?;
    let module = Module::find(&image)?;
    let names = [
        START,
        STARTED,
        ENDED,
        UNSAMPLED_ENDED,
        HTTP_ROUND_TRIP,
        GRPC_ROUND_TRIP,
        LOADS_G,
        HTTP_CONNECTION_TAKEN,
        HTTP_SERVE,
        LOADS_PROCESSORS,
    ];
    let [
        start,
        started,
        ended,
        unsampled_ended,
        http,
        grpc,
        loads_g,
        taken,
        serve,
        loads_processors,
    ] = functions::find(&image, &module, names)?;
    if start.is_none() && ended.is_none() {
        return Err(Refusal::NoSdk { go_version });
    }

    let required = |function: Option<Function>, name: &str| {
        function.ok_or_else(|| Refusal::Missing {
            what: format!("the function {name}"),
        })
    };
    let site = |function: Function| function.probe_site(&image);
    let round_trips = [http, grpc].into_iter().flatten().map(site);
    let started = required(started, STARTED)?;
    let mut sites = Sites {
        span_started: site(started)?,
        span_ended: site(required(ended, ENDED)?)?,
        any_start: site(required(start, START)?)?,
        unsampled_ended: unsampled_ended.map(site).transpose()?,
        round_trips: round_trips.collect::<Result<_>>()?,
        connection_taken: None,
    };
    let tls_g = required(loads_g, LOADS_G)?.tls_g(&image)?;
    let mut layout = layout::read(&image, &module, tls_g)?;

    let ownership = Ownership {
        image: &image,
        module: &module,
        anchor: started.probe_address(&image)?,
    };
    let mut shortfalls = Vec::new();
    let mut optional = |what, outcome| match outcome {
        Err(refusal @ Refusal::Unreadable { .. }) => Err(refusal),
        outcome => {
            shortfalls.extend(Result::err(outcome).map(|refusal| format!("{what}: {refusal}")));
            Ok(())
        }
    };
    let births = required(loads_processors, LOADS_PROCESSORS)
        .and_then(|function| ownership.births(function, main_module.as_deref()));
    optional(
        "goroutines inherit no span",
        births.map(|births| layout.births = births),
    )?;
    let http = ownership.http(taken.is_some(), serve).and_then(|http| {
        (sites.connection_taken, layout.http) = (taken.map(site).transpose()?, http);
        Ok(())
    });
    optional("the connections of net/http have no owner", http)?;
    Ok(Some(Binary {
        go_version,
        sdk_version,
        layout,
        sites,
        shortfalls,
    }))
}
