//! A PostgreSQL server of a test's own, on loopback.

use std::{fs, net::TcpListener, os::unix::fs::chown};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{Process, Program};

const NOBODY: u32 = 65534;

pub struct Postgres {
    server: Process,
    pub port: u16,
    password: String,
    _directory: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        chown(&directory, Some(NOBODY), None).expect("starting PostgreSQL needs root");
        let (data, secret) = (directory.path().join("data"), directory.path().join("key"));
        let password = format!("{:x}", fastrand::u128(..));
        fs::write(&secret, &password).unwrap();
        let create = as_nobody("initdb")
            .args(["--no-sync", "--username=shop", "--auth=password"])
            .args(["--encoding=UTF8", "--pwfile"])
            .args([&secret, &data]);
        Process::complete(create).assert_success();

        // PostgreSQL cannot choose a port itself.
        let free = TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr());
        let port = free.unwrap().port();
        let serve = as_nobody("postgres")
            .args([
                "-h",
                "127.0.0.1",
                "-p",
                &port.to_string(),
                "-k",
                "",
                "-F",
                "-D",
            ])
            .args([&data]);
        let mut server = Process::spawn(serve);
        server.wait_for("PostgreSQL to start", |server| {
            server.stderr().find("ready to accept connections")
        });
        Self {
            server,
            port,
            password,
            _directory: directory,
        }
    }

    pub fn url(&self) -> String {
        let Self { password, port, .. } = self;
        format!("postgresql://shop:{password}@127.0.0.1:{port}/postgres?sslmode=disable")
    }
}

impl Drop for Postgres {
    /// A killed server would leave its shared memory behind.
    fn drop(&mut self) {
        if self.server.is_running() {
            self.server.signal(Signal::SIGQUIT);
            self.server.wait();
        }
    }
}

/// PostgreSQL refuses to run as root, and its files may be in a home folder that is closed to others.
fn as_nobody(name: &str) -> Program {
    Program::new("setpriv")
        .args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")])
        .args(["--clear-groups", "--securebits=+no_setuid_fixup"])
        .args([
            "--inh-caps=+dac_read_search",
            "--ambient-caps=+dac_read_search",
        ])
        .wrapping(Program::cached(&format!("services/bin/{name}")))
}
