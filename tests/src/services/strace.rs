//! An independent witness of a service's socket calls: strace's log.

use std::collections::HashMap;

use crate::{Program, Span};

const READS: [&str; 4] = ["read", "readv", "recvfrom", "recvmsg"];
const WRITES: [&str; 4] = ["write", "writev", "sendto", "sendmsg"];

/// A read or write on a TCP socket.
#[derive(Debug)]
pub struct SocketCall {
    pub name: String,
    pub tid: i64,
    /// Taken while the thread was stopped on its way in, so before the agent saw the call.
    pub time: i64,
    /// The lines on which it began and ended. They order the calls of different threads.
    pub entry: usize,
    pub exit: usize,
    pub local_port: u16,
    pub peer_port: u16,
    /// Zero if it failed.
    pub bytes: i64,
    /// The arguments, with the start of the data.
    pub text: String,
}

impl SocketCall {
    pub fn is_write(&self) -> bool {
        WRITES.contains(&self.name.as_str())
    }

    /// A write takes effect no sooner than it begins, and what a read returns is known only at its end.
    pub fn order(&self) -> usize {
        if self.is_write() {
            self.entry
        } else {
            self.exit
        }
    }
}

/// strace, to be wrapped around a program. It logs the first `data_length` bytes of each call to `file`.
pub fn program(file: &str, data_length: usize) -> Program {
    Program::new("strace")
        .args([
            "--follow-forks",
            "--seccomp-bpf",
            "--quiet=all",
            "--signal=none",
        ])
        .args([
            "--decode-fds=socket",
            "--timestamps=unix,ns",
            "--output",
            file,
        ])
        .args([format!("--string-limit={data_length}")])
        .args([format!("--trace={}", [READS, WRITES].concat().join(","))])
}

pub fn is_read_or_write(span: &Span) -> bool {
    [READS, WRITES].as_flattened().contains(&span.name.as_str())
}

/// The calls that returned, in [`SocketCall::order`].
pub fn parse(log: &str) -> Vec<SocketCall> {
    let mut unfinished = HashMap::new();
    let mut calls = Vec::new();
    for (number, line) in log.lines().enumerate() {
        let (tid, event) = line.split_once(' ').expect("a line starts with a thread");
        let event = event.trim_start();
        if let Some(beginning) = event.strip_suffix("<unfinished ...>") {
            unfinished.insert(tid, (number, beginning));
        } else {
            let (entry, beginning) = unfinished.remove(tid).unwrap_or((number, ""));
            calls.extend(call(tid, entry, number, [beginning, event].concat()));
        }
    }
    calls.sort_by_key(SocketCall::order);
    calls
}

/// `text` is like `1.000000002 read(7<TCP:[127.0.0.1:80->127.0.0.1:4000]>, "data", 512) = 4`.
fn call(tid: &str, entry: usize, exit: usize, text: String) -> Option<SocketCall> {
    let (time, rest) = text.split_once(' ')?;
    let (name, arguments) = rest.split_once('(')?;
    let (descriptor, _) = arguments.split_once(", ")?;
    let (_, ends) = descriptor.strip_suffix("]>")?.split_once("<TCP")?;
    let (local, peer) = ends.split_once("->")?;
    let port = |address: &str| address.rsplit(':').next()?.parse().ok();
    let result: i64 = text.rsplit_once(" = ")?.1.split(' ').next()?.parse().ok()?;
    Some(SocketCall {
        name: name.to_owned(),
        tid: tid.parse().ok()?,
        time: time.replace('.', "").parse().ok()?,
        entry,
        exit,
        local_port: port(local)?,
        peer_port: port(peer)?,
        bytes: result.max(0),
        text,
    })
}

/// The index of the call that `span` reports: the last that its thread began before it.
pub fn reported_by(span: &Span, calls: &[SocketCall]) -> Option<usize> {
    let tid = span.number("kernel.tid")?;
    let index = (calls.iter()).rposition(|call| call.tid == tid && call.time <= span.start)?;
    let call = &calls[index];
    let agrees = call.name == span.name
        && call.bytes == span.bytes().unwrap_or(0)
        && span.number("network.peer.port") == Some(call.peer_port.into());
    agrees.then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_calls_are_joined_and_ordered_by_their_effect() {
        let log = r#"7  1.000000001 read(3<TCP:[127.0.0.1:80->127.0.0.1:4000]>,  <unfinished ...>
8  1.000000002 write(3<TCP:[127.0.0.1:80->127.0.0.1:4000]>, "a = 9", 5) = 5
7  1.000000003 <... read resumed>0x1, 1) = -1 EAGAIN (Resource temporarily unavailable)
8  1.000000004 read(4, "file", 4) = 4"#;
        let calls = parse(log);
        let summary = calls.iter().map(|call| (call.tid, call.time, call.bytes));
        assert!(summary.eq([(8, 1_000_000_002, 5), (7, 1_000_000_001, 0)]));
        assert_eq!((calls[1].local_port, calls[1].peer_port), (80, 4000));
    }
}
