//! An HTTP client that is cheaper than the servers, so that they are the bottleneck.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};

/// The body of every reply.
pub const REPLY: &[u8] = b"ok\n";

const CONNECTIONS_PER_SERVER: usize = 16;
const REPLY_DEADLINE_MS: u16 = 10_000;

/// Requests to one server before the next has its turn. What a server does after a reply delays
/// the next request, which should mostly be its own.
const TURN: usize = 16;

pub struct Load<const SERVERS: usize> {
    connections: [Vec<TcpStream>; SERVERS],
    request: String,
}

impl<const SERVERS: usize> Load<SERVERS> {
    pub fn connect(servers: [SocketAddr; SERVERS], path: &str) -> Result<Self> {
        let mut connections = [const { Vec::new() }; SERVERS];
        for (address, streams) in servers.iter().zip(&mut connections) {
            for _ in 0..CONNECTIONS_PER_SERVER {
                let stream = TcpStream::connect(address)?;
                stream.set_read_timeout(Some(Duration::from_millis(REPLY_DEADLINE_MS.into())))?;
                streams.push(stream);
            }
        }
        Ok(Self {
            connections,
            request: format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"),
        })
    }

    /// Keeps a request under way on every connection. Returns each server's count of replies.
    pub fn saturate(&self, duration: Duration) -> Result<[u32; SERVERS]> {
        let streams: Vec<_> = (0..CONNECTIONS_PER_SERVER)
            .flat_map(|n| (0..SERVERS).map(move |server| (server, &self.connections[server][n])))
            .collect();
        let mut waits = Vec::new();
        for (_, stream) in &streams {
            self.send(stream)?;
            waits.push(PollFd::new(stream.as_fd(), PollFlags::POLLIN));
        }
        let mut order: Vec<_> = (0..streams.len()).collect();
        let mut replies = [0; SERVERS];
        let start = Instant::now();
        while start.elapsed() < duration {
            let ready = poll(&mut waits, REPLY_DEADLINE_MS)?;
            ensure!(ready > 0, "the servers stopped answering");
            // A fixed order would favour some servers: the first request wakes their core.
            fastrand::shuffle(&mut order);
            for &index in &order {
                if waits[index].any() == Some(true) {
                    let (server, stream) = streams[index];
                    receive(stream)?;
                    replies[server] += 1;
                    self.send(stream)?;
                }
            }
        }
        for (server, stream) in streams {
            receive(stream)?;
            replies[server] += 1;
        }
        Ok(replies)
    }

    /// Times one request at a time, the servers taking turns.
    pub fn time(&self, duration: Duration) -> Result<[Vec<Duration>; SERVERS]> {
        let mut latencies = [const { Vec::new() }; SERVERS];
        let start = Instant::now();
        while start.elapsed() < duration {
            for (streams, latencies) in self.connections.iter().zip(&mut latencies) {
                for _ in 0..TURN {
                    let sent = Instant::now();
                    self.send(&streams[0])?;
                    receive(&streams[0])?;
                    latencies.push(sent.elapsed());
                }
            }
        }
        Ok(latencies)
    }

    fn send(&self, mut stream: &TcpStream) -> Result<()> {
        Ok(stream.write_all(self.request.as_bytes())?)
    }
}

fn receive(mut stream: &TcpStream) -> Result<()> {
    let mut buffer = [0; 512];
    let mut length = 0;
    while !buffer[..length].ends_with(REPLY) {
        let read = (stream.read(&mut buffer[length..])).context("a server did not answer")?;
        length += read;
        let reply = &buffer[..length];
        ensure!(
            read > 0 && reply.starts_with(b"HTTP/1.1 200"),
            "a server answered {:?}",
            String::from_utf8_lossy(reply)
        );
    }
    Ok(())
}
