//! `kernspan doctor`: what this host and a process support, and how to mend the rest.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use nix::unistd::Pid;

use super::ps;
use crate::{
    kernel::{
        Kernel, Settings,
        host::{self, Check, Verdict},
    },
    runtime::{Examination, Inspector},
    select,
    supervisor::parse_pid,
    text::printable,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also say which runtime and SDK this process has, or why it cannot be traced
    #[arg(long, value_name = "N", value_parser = parse_pid)]
    pid: Option<Pid>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.pid.map(select::check_pid).transpose()?;
    let mut checks = host::checks();
    if !any_failed(&checks) {
        let loaded = Kernel::load(Settings {
            ring_bytes: 1 << 20,
        });
        let uring = loaded.as_ref().ok().map(|(kernel, _)| uring_check(kernel));
        checks.push(check(
            "programs",
            loaded.map(|_| "all pass the verifier".into()),
        ));
        checks.extend(uring);
    }
    checks.extend(args.pid.map(process_checks).unwrap_or_default());

    let mut out = io::stdout().lock();
    for Check {
        name,
        verdict,
        detail,
    } in &checks
    {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warn",
            Verdict::Failure => "FAIL",
        };
        if writeln!(out, "{verdict:<5} {name:<14} {}", printable(detail)).is_err() {
            break;
        }
    }
    Ok(if any_failed(&checks) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn process_checks(pid: Pid) -> Vec<Check> {
    let Examination {
        language,
        version,
        sdk,
    } = Inspector::default().examine(pid);
    let process = format!("pid {pid} ({})", select::describe(pid));
    let mut checks = vec![check("process", Ok(process))];
    match (language.zip(version), sdk) {
        (Some((language, version)), sdk) => {
            let runtime = format!("{} {version}", language.runtime());
            checks.push(check("runtime", Ok(runtime)));
            let named = sdk.as_ref().map(|sdk| {
                let version = sdk.version.as_deref().unwrap_or("of unknown version");
                format!("OpenTelemetry {} SDK {version}", language.name())
            });
            checks.push(check(
                "SDK",
                named.map_err(|refusal| refusal.clone().into()),
            ));
            checks.extend(sdk.map(|sdk| {
                let names = ps::service_names(pid, &sdk).map(|names| names.join(", "));
                check(
                    "service",
                    Ok(names.unwrap_or_else(|| ps::UNKNOWN_SERVICE.into())),
                )
            }));
        }
        (None, sdk) => checks.extend(
            sdk.err()
                .map(|refusal| check("runtime", Err(refusal.into()))),
        ),
    }
    checks
}

fn check(name: &'static str, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => Check {
            name,
            verdict: Verdict::Ok,
            detail,
        },
        Err(error) => Check {
            name,
            verdict: Verdict::Failure,
            detail: format!("{error:#}"),
        },
    }
}

fn uring_check(kernel: &Kernel) -> Check {
    let (verdict, detail) = if kernel.follows_uring() {
        (Verdict::Ok, "its operations are traced")
    } else {
        (
            Verdict::Warning,
            "its operations make no spans: this kernel has no io_uring, or one that needs a newer kernspan",
        )
    };
    Check {
        name: "io_uring",
        verdict,
        detail: detail.into(),
    }
}

fn any_failed(checks: &[Check]) -> bool {
    checks.iter().any(|check| check.verdict == Verdict::Failure)
}
