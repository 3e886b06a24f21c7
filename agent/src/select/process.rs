//! What `/proc` says of a process.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    fs,
};

use anyhow::{Context, Result, ensure};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use percent_encoding::percent_decode_str;
use procfs::{ProcError, process::Process};

use crate::text::printable;

/// Fails unless `pid` is a running process.
pub fn check_pid(pid: Pid) -> Result<()> {
    let status = match Process::new(pid.as_raw()).and_then(|process| process.status()) {
        Err(ProcError::NotFound(_)) => anyhow::bail!(
            "no such process: pid {pid}; give a pid as `ps` shows it where kernspan runs"
        ),
        status => status.with_context(|| format!("cannot look at pid {pid}"))?,
    };
    ensure!(
        status.tgid == pid.as_raw(),
        "{pid} is a thread of process {0}; give --pid {0}",
        status.tgid
    );
    ensure!(
        lives(pid),
        "pid {pid} has exited, and waits for its parent; give a running process"
    );
    Ok(())
}

/// A process whose first thread has exited shows as a zombie while its other threads run.
fn lives(pid: Pid) -> bool {
    match Process::new(pid.as_raw()).and_then(|process| process.stat()) {
        Ok(stat) => !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1,
        Err(error) => !matches!(error, ProcError::NotFound(_)),
    }
}

/// True of a zombie too, and much cheaper than reading `/proc`.
pub fn exists(pid: Pid) -> bool {
    kill(pid, None) != Err(Errno::ESRCH)
}

/// Every process in the agent's pid namespace, but for the agent.
pub fn all_pids() -> Result<Vec<Pid>> {
    let entries = fs::read_dir("/proc")
        .context("cannot list /proc")?
        .flatten();
    let pids = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw);
    Ok(pids.filter(|&pid| pid != Pid::this()).collect())
}

/// `roots` and all that descend from them, but for the agent and its own children.
pub fn with_descendants(roots: &[Pid]) -> Result<HashSet<Pid>> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    let all = procfs::process::all_processes().context("cannot list /proc")?;
    for stat in all.filter_map(|process| process.ok()?.stat().ok()) {
        children
            .entry(Pid::from_raw(stat.ppid))
            .or_default()
            .push(Pid::from_raw(stat.pid));
    }
    let (mut found, mut next) = (HashSet::new(), roots.to_vec());
    while let Some(pid) = next.pop() {
        if pid != Pid::this() && found.insert(pid) {
            next.extend(children.remove(&pid).unwrap_or_default());
        }
    }
    Ok(found)
}

/// The name of the process's executable, fit for a terminal.
pub fn describe(pid: Pid) -> String {
    printable(&executable_name(pid).unwrap_or_else(|| "?".into()))
}

fn executable_name(pid: Pid) -> Option<String> {
    let path = Process::new(pid.as_raw()).ok()?.exe().ok()?;
    let name = path.file_name()?.to_string_lossy();
    Some(name.trim_end_matches(" (deleted)").to_owned())
}

/// The service as an SDK would name it if the application's code did not.
pub fn service_from_environment(pid: Pid) -> Vec<(String, String)> {
    let environment = Process::new(pid.as_raw())
        .and_then(|process| process.environ())
        .unwrap_or_default();
    let variable = |name| {
        environment
            .get(OsStr::new(name))
            .and_then(|value| value.to_str())
            .unwrap_or_default()
    };
    service(
        variable("OTEL_SERVICE_NAME"),
        variable("OTEL_RESOURCE_ATTRIBUTES"),
        executable_name(pid),
    )
}

/// Earlier entries win over later ones with the same key.
fn service(name: &str, attributes: &str, executable: Option<String>) -> Vec<(String, String)> {
    let listed = attributes
        .split(',')
        .filter_map(|pair| pair.split_once('='));
    let listed = listed.map(|(key, value)| {
        (
            key.trim(),
            percent_decode_str(value.trim())
                .decode_utf8_lossy()
                .into_owned(),
        )
    });
    let unknown =
        executable.map(|executable| ("service.name", format!("unknown_service:{executable}")));
    std::iter::once(("service.name", name.trim().to_owned()))
        .chain(listed)
        .chain(unknown)
        .filter(|(key, value)| crate::join::names_service(key) && !value.is_empty())
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_service_attributes_are_taken_from_the_environment() {
        let found = service(
            "",
            " service.name = a%20b ,token=secret,,service.version=2",
            Some("app".into()),
        );
        let found: Vec<_> = found
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        assert_eq!(
            found,
            [
                "service.name=a b",
                "service.version=2",
                "service.name=unknown_service:app"
            ]
        );
    }

    #[test]
    fn a_thread_is_refused_with_its_process() {
        let refusal = std::thread::spawn(|| check_pid(nix::unistd::gettid()))
            .join()
            .unwrap();
        assert!(
            refusal
                .unwrap_err()
                .to_string()
                .ends_with(&format!("give --pid {}", Pid::this()))
        );
    }
}
