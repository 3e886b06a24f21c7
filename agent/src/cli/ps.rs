//! `kernspan ps`: the processes that `run` would look at, and what it would find. It loads no kernel program.

use std::{
    collections::{BTreeSet, HashSet},
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use console::{Alignment, measure_text_width, pad_str};
use nix::unistd::Pid;
use procfs::process::{Process, StatFlags};
use serde_json::{Value, json};

use crate::{
    join,
    runtime::{Examination, Inspector, Language, Refusal, Sdk},
    select::{self, Cgroup, Filter},
    supervisor::{Options, parse_pid},
    text::printable,
};

pub const UNKNOWN_SERVICE: &str =
    "known only once it makes a span: no tracer provider of the SDK's is in a global variable";
/// As much of a container's id as Docker and crictl show.
const SHORT_ID: usize = 12;
const PATIENCE: Duration = Duration::from_secs(5);

// All but `json` are options of `run` too, and are read as it reads them: with their variables and the file.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Take the targets, the filters and the service name from this TOML file of `run`'s options
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// List this process and its descendants (may be repeated)
    #[arg(long = "pid", value_name = "N", value_parser = parse_pid, value_delimiter = ',')]
    pids: Vec<Pid>,

    /// List the processes in or below this cgroup v2 directory: a full path, or as /proc/PID/cgroup shows it (may be
    /// repeated)
    #[arg(long = "cgroup", value_name = "PATH")]
    cgroups: Vec<PathBuf>,

    /// List the processes in this pid namespace, which is the default
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    filter: Filter,

    /// Print a JSON array in place of the table
    #[arg(long)]
    json: bool,
}

struct Row {
    pid: Pid,
    executable: Option<PathBuf>,
    container_id: Option<String>,
    language: Option<Language>,
    version: Option<String>,
    sdk: Option<Sdk>,
    services: Option<Vec<String>>,
    /// Why it would not be traced.
    obstacle: Option<String>,
}

pub fn main(args: &Args, options: &Options) -> Result<ExitCode> {
    let inspector = Arc::new(Inspector::default());
    let rows: Vec<_> = (selected(options)?.into_iter())
        .filter_map(|pid| Row::of(pid, examine_in_time(&inspector, pid), options))
        .collect();
    let text = match args.json {
        true => format!("{:#}\n", Value::from_iter(rows.iter().map(Row::json))),
        false => table(&rows),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("cannot write the list")?,
    }
    if !args.json && rows.is_empty() {
        log::info!("none of these processes runs Go or CPython");
    }
    if !args.json && rows.iter().any(Row::has_unknown_service) {
        log::info!("a service shown as ? is {UNKNOWN_SERVICE}");
    }
    Ok(ExitCode::SUCCESS)
}

/// A file system that hangs costs one row its answer, not the list.
fn examine_in_time(inspector: &Arc<Inspector>, pid: Pid) -> Examination {
    let (inspector, (answer, answered)) = (Arc::clone(inspector), mpsc::channel());
    // If there is no thread, there is no answer.
    let _ = thread::Builder::new().spawn(move || answer.send(inspector.examine(pid)));
    answered.recv_timeout(PATIENCE).unwrap_or(Examination {
        language: None,
        version: None,
        sdk: Err(Refusal::Busy),
    })
}

fn selected(options: &Options) -> Result<BTreeSet<Pid>> {
    options
        .pids
        .iter()
        .copied()
        .try_for_each(select::check_pid)?;
    let mut pids = HashSet::new();
    if !options.pids.is_empty() {
        pids.extend(select::with_descendants(&options.pids)?);
    }
    for path in &options.cgroups {
        pids.extend(Cgroup::find(path)?.pids());
    }
    if options.all || !options.has_target() {
        pids.extend(select::all_pids()?);
    }
    pids.remove(&Pid::this());
    Ok(pids.into_iter().collect())
}

/// The names that the process's spans will carry, in order; `None` if no tracer provider was found.
pub fn service_names(pid: Pid, sdk: &Sdk) -> Option<Vec<String>> {
    let names = sdk.services.iter().filter_map(|service| {
        let own = service.attributes.iter().take(service.count as usize);
        // As in the join, the environment stands in for a resource that has no name.
        let defaults = std::iter::once_with(|| select::service_from_environment(pid)).flatten();
        let mut attributes = own.filter_map(join::attribute).chain(defaults);
        attributes.find_map(|(key, value)| (key == "service.name").then_some(value))
    });
    let names = BTreeSet::from_iter(names);
    (!names.is_empty()).then(|| names.into_iter().collect())
}

/// Why the filter leaves out the process, if it admits none of its services.
fn exclusion(pid: Pid, services: Option<&[String]>, filter: &Filter) -> Option<String> {
    let check = |service| filter.check_process(pid, None, service);
    let verdicts = services.into_iter().flatten().map(|name| check(Some(name)));
    let verdict = verdicts.reduce(Result::or).unwrap_or_else(|| check(None));
    verdict.err().map(|exclusion| exclusion.to_string())
}

impl Row {
    /// `None` for a process that is no candidate, unless it was named.
    fn of(pid: Pid, found: Examination, options: &Options) -> Option<Self> {
        let process = Process::new(pid.as_raw()).ok()?;
        // Without root, a kernel thread only shows as unreadable.
        let is_kernel = process.stat().ok()?.flags & StatFlags::PF_KTHREAD.bits() != 0;
        let is_other = is_kernel || matches!(found.sdk, Err(Refusal::NoRuntime | Refusal::Gone));
        if is_other && !options.pids.contains(&pid) {
            return None;
        }
        let services = found.sdk.as_ref().ok().and_then(|sdk| {
            let given = options.service_name.clone().map(|name| vec![name]);
            given.or_else(|| service_names(pid, sdk))
        });
        let excluded = exclusion(pid, services.as_deref(), &options.filter);
        Some(Self {
            pid,
            executable: process.exe().ok(),
            container_id: select::container_id(pid),
            language: found.language,
            version: found.version,
            services,
            obstacle: excluded.or_else(|| found.sdk.as_ref().err().map(Refusal::to_string)),
            sdk: found.sdk.ok(),
        })
    }

    fn has_unknown_service(&self) -> bool {
        self.sdk.is_some() && self.services.is_none()
    }

    fn json(&self) -> Value {
        json!({
            "pid": self.pid.as_raw(),
            "executable": self.executable.as_ref().map(|path| path.to_string_lossy()),
            "container_id": self.container_id,
            "runtime": self.language.map(|language| language.runtime().to_lowercase()),
            "runtime_version": self.version,
            "sdk_version": self.sdk.as_ref().and_then(|sdk| sdk.version.as_ref()),
            "service_names": self.services,
            "traceable": self.obstacle.is_none(),
            "reason": self.obstacle,
        })
    }

    fn cells(&self) -> [String; 7] {
        let name = self.executable.as_ref().and_then(|path| path.file_name());
        let runtime = self.language.map(|language| match &self.version {
            Some(version) => format!("{} {version}", language.runtime()),
            None => language.runtime().to_owned(),
        });
        let of_sdk = |known: Option<String>| self.sdk.as_ref().map(|_| known.unwrap_or("?".into()));
        [
            Some(self.pid.to_string()),
            name.map(|name| name.to_string_lossy().into_owned()),
            (self.container_id.as_ref()).map(|id| id.chars().take(SHORT_ID).collect()),
            runtime,
            of_sdk(self.sdk.as_ref().and_then(|sdk| sdk.version.clone())),
            of_sdk(self.services.as_ref().map(|names| names.join(", "))),
            Some((self.obstacle.as_ref()).map_or("yes".into(), |why| format!("no: {why}"))),
        ]
        .map(|cell| printable(cell.as_deref().unwrap_or("-")))
    }
}

fn table(rows: &[Row]) -> String {
    let heading = [
        "PID",
        "EXECUTABLE",
        "CONTAINER",
        "RUNTIME",
        "SDK",
        "SERVICE",
        "TRACEABLE",
    ];
    let mut lines = vec![heading.map(String::from)];
    lines.extend(rows.iter().map(Row::cells));
    let widths: [_; 6] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| measure_text_width(&line[column]));
        widths.max().unwrap_or(0) + 2
    });
    let mut text = String::new();
    for [cells @ .., last] in &lines {
        let padded = |(cell, width)| pad_str(cell, width, Alignment::Left, None);
        text.extend(cells.iter().map(String::as_str).zip(widths).map(padded));
        text.extend([last, "\n"]);
    }
    text
}
