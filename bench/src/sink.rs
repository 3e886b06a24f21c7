//! A backend that accepts every OTLP/HTTP request, and reads none.

use std::{io, thread};

use anyhow::{Result, anyhow};
use tiny_http::{Header, Response, Server};

/// Listens on loopback until this process ends. Returns the endpoint.
pub fn start() -> Result<String> {
    let server = Server::http("127.0.0.1:0").map_err(|error| anyhow!(error))?;
    let endpoint = format!("http://{}", server.server_addr());
    let protobuf = Header::from_bytes("Content-Type", "application/x-protobuf")
        .map_err(|()| anyhow!("the sink's header is malformed"))?;
    thread::spawn(move || {
        for mut request in server.incoming_requests() {
            // A server may be killed in the middle of an export.
            let _ = io::copy(request.as_reader(), &mut io::sink());
            let _ = request.respond(Response::empty(200).with_header(protobuf.clone()));
        }
    });
    Ok(endpoint)
}
