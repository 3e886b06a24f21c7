use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use nix::unistd::Pid;

use crate::{join::Detail, select::Filter};

// What to trace, and how finely: the options that `run` and `watch` share.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(group = ArgGroup::new("target").multiple(true))]
pub struct Options {
    /// Trace this process, with its present and later descendants (may be repeated)
    #[arg(long = "pid", value_name = "N", group = "target", value_parser = parse_pid, value_delimiter = ',')]
    pub pids: Vec<Pid>,

    /// Trace every process in or below this cgroup v2 directory, now or later: a full path, or as /proc/PID/cgroup
    /// shows it (may be repeated)
    #[arg(long = "cgroup", value_name = "PATH", group = "target")]
    pub cgroups: Vec<PathBuf>,

    /// Trace every process in the agent's pid namespace that has an SDK, now or later
    #[arg(long, group = "target")]
    pub all: bool,

    #[command(flatten)]
    pub filter: Filter,

    /// How many spans the calls make
    #[arg(long, value_enum, ignore_case = true, default_value_t = Detail::Folded)]
    pub detail: Detail,

    /// Send the spans under this service name, in place of the application's own
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub service_name: Option<String>,

    /// Keep watching unsampled Go spans in a process whose traces all start with a server span (about 4 µs a span)
    #[arg(long)]
    pub go_every_span: bool,

    /// The size of the kernel's ring buffer in MiB, a power of two; one MiB holds about 7,000 calls
    #[arg(long, value_name = "MIB", default_value_t = 8, value_parser = parse_ring_size)]
    pub ring_mib: u32,

    /// Start this command, trace it and its descendants, and exit with its status
    #[arg(last = true, value_name = "COMMAND", group = "target")]
    pub command: Vec<OsString>,
}

impl Options {
    pub fn has_target(&self) -> bool {
        self.all || !(self.pids.is_empty() && self.cgroups.is_empty() && self.command.is_empty())
    }
}

pub fn parse_pid(text: &str) -> Result<Pid, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|&pid| pid > 0)
        .map(Pid::from_raw)
        .ok_or("a pid is a whole number above 0")
}

fn parse_ring_size(text: &str) -> Result<u32, &'static str> {
    let size = text.trim().parse::<u32>().ok();
    size.filter(|size| size.is_power_of_two() && *size <= 1024)
        .ok_or("give a power of two from 1 to 1024")
}
