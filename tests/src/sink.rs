//! Stand-ins for a backend, on loopback.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex},
    thread,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, getsockname, socket};
use prost::Message;
use tiny_http::{Header, Response, Server};

struct Request {
    path: String,
    body: Vec<u8>,
}

/// An OTLP/HTTP server that accepts and keeps every request.
pub struct Sink {
    server: Arc<Server>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Sink {
    pub fn start() -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let sink = Self {
            server: Arc::clone(&server),
            requests: Arc::default(),
        };
        let requests = Arc::clone(&sink.requests);
        thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let (path, mut body) = (request.url().to_owned(), Vec::new());
                request.as_reader().read_to_end(&mut body).unwrap();
                requests.lock().unwrap().push(Request { path, body });
                let protobuf: Header = "Content-Type: application/x-protobuf".parse().unwrap();
                let _ = request.respond(Response::empty(200).with_header(protobuf));
            }
        });
        sink
    }

    pub fn port(&self) -> u16 {
        self.server.server_addr().to_ip().unwrap().port()
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port())
    }

    /// The messages that were posted to `path`.
    pub fn received<M: Message + Default>(&self, path: &str) -> Vec<M> {
        let requests = self.requests.lock().unwrap();
        let posted = requests.iter().filter(|request| request.path == path);
        posted
            .map(|request| M::decode(&*request.body).unwrap())
            .collect()
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// A port that refuses connections, and that nobody else can take: it is bound, but not listening.
pub struct DeadEndpoint(OwnedFd);

impl DeadEndpoint {
    pub fn hold() -> Self {
        let socket = socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        )
        .unwrap();
        bind(socket.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0)).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> String {
        getsockname::<SockaddrIn>(self.0.as_raw_fd())
            .unwrap()
            .to_string()
    }
}
