//! The HTTP peers of a service: its clients, and the service downstream of it. They use bare sockets,
//! to decide when each byte is sent.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use nix::sys::socket::{Shutdown, shutdown};

use super::request::Request;
use crate::wait::DEADLINE;

const CLIENTS: usize = 32;
const LATE_BODY_PAUSE: Duration = Duration::from_millis(100);

/// Sends `each` requests on each client's one connection, and checks the answers.
pub fn send_orders(port: u16, each: usize) -> Vec<Request> {
    let requests: Vec<_> = (1..).map(Request).take(CLIENTS * each).collect();
    thread::scope(|scope| {
        for share in requests.chunks(each) {
            scope.spawn(move || {
                let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                socket.set_nodelay(true).unwrap();
                socket.set_read_timeout(Some(DEADLINE)).unwrap();
                let mut connection = BufReader::new(socket);
                for &request in share {
                    order(&mut connection, request).expect("the service answers");
                }
            });
        }
    });
    requests
}

fn order(connection: &mut BufReader<TcpStream>, request: Request) -> io::Result<()> {
    let (tag, body) = (request.tag(), request.body());
    let head = format!(
        "POST /orders/{tag} HTTP/1.1\r\nhost: shop\r\ntraceparent: {}\r\ncontent-length: {}\r\n\r\n",
        request.traceparent(),
        body.len()
    );
    let socket = connection.get_mut();
    if request.has_late_body() {
        socket.write_all(head.as_bytes())?;
        thread::sleep(LATE_BODY_PAUSE);
        socket.write_all(&body)?;
    } else {
        socket.write_all(&[head.as_bytes(), &body].concat())?;
    }

    let head = read_head(connection)?;
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    let length = head
        .to_lowercase()
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut answer = vec![0; length.expect("the answer has a length")];
    connection.read_exact(&mut answer)?;
    assert!(
        answer.starts_with(&body) && answer.ends_with(tag.as_bytes()),
        "{request:?} got a wrong answer"
    );
    Ok(())
}

fn read_head(connection: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if connection.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

/// Answers `GET /stock/TAG` on keep-alive connections.
pub struct Downstream(TcpListener);

impl Downstream {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let accepting = listener.try_clone().unwrap();
        thread::spawn(move || {
            for socket in accepting.incoming().map_while(Result::ok) {
                thread::spawn(|| serve_stock(socket));
            }
        });
        Self(listener)
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }
}

impl Drop for Downstream {
    /// Makes `accept` fail.
    fn drop(&mut self) {
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Both);
    }
}

fn serve_stock(socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut connection = BufReader::new(socket);
    loop {
        let head = read_head(&mut connection)?;
        let request = Request::tagged_in(&head).next().expect("a tagged path");
        thread::sleep(request.downstream_delay());
        let body = request.downstream_reply();
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
        (connection.get_mut()).write_all(&[head.as_bytes(), &body].concat())?;
    }
}
