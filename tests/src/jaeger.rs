//! A real Jaeger, on loopback.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use serde_json::Value;

use crate::{Process, Program};

pub struct Jaeger {
    process: Process,
    grpc: SocketAddr,
    http: SocketAddr,
    query: SocketAddr,
}

impl Jaeger {
    pub fn start() -> Self {
        // On a loopback address of its own, nothing takes a free port before Jaeger binds it.
        let host = Ipv4Addr::new(
            127,
            fastrand::u8(1..),
            fastrand::u8(..),
            fastrand::u8(1..255),
        );
        let listeners = [(); 3].map(|()| TcpListener::bind((host, 0)).unwrap());
        let [grpc, http, query] = listeners.map(|listener| listener.local_addr().unwrap());
        let unused = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let ports = [
            ("collector.otlp.grpc", grpc),
            ("collector.otlp.http", http),
            ("query.http-server", query),
            ("query.grpc-server", unused),
            ("collector.grpc-server", unused),
            ("collector.http-server", unused),
            ("admin.http", unused),
        ];
        let program = Program::cached("bin/jaeger-all-in-one")
            .args(ports.map(|(server, address)| format!("--{server}.host-port={address}")))
            // Jaeger traces itself, and would send that to the default port.
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{grpc}"))
            .env("OTEL_TRACES_SAMPLER", "always_off");
        let mut process = Process::spawn(program);
        for address in [grpc, http, query] {
            process.wait_for("Jaeger to listen", |_| TcpStream::connect(address).ok());
        }
        Self {
            process,
            grpc,
            http,
            query,
        }
    }

    /// The OTLP endpoint for `grpc` or `http/protobuf`.
    pub fn endpoint(&self, protocol: &str) -> String {
        format!(
            "http://{}",
            if protocol == "grpc" {
                self.grpc
            } else {
                self.http
            }
        )
    }

    /// The trace as the query API returns it, once it has that many spans.
    pub fn trace(&mut self, id: &str, spans: u64) -> Value {
        let client = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent();
        let url = format!("http://{}/api/traces/{id}", self.query);
        self.process.wait_for("the whole trace", |_| {
            let body = client.get(&url).call().ok()?.into_body().into_reader();
            let trace = serde_json::from_reader::<_, Value>(body).unwrap()["data"][0].take();
            (trace["spans"].as_array()?.len() as u64 >= spans).then_some(trace)
        })
    }
}
