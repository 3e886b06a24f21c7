//! The socket addresses behind an endpoint.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use reqwest::Url;

use super::detached;

/// A slow name server must not hold up the start.
const LOOKUP_LIMIT: Duration = Duration::from_millis(500);

/// The addresses of a host that is an IP address or `localhost`.
pub fn without_lookup(url: &Url) -> Vec<SocketAddr> {
    let addresses: Vec<IpAddr> = match url.host_str().unwrap_or_default() {
        "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
        host => Vec::from_iter(host.trim_matches(['[', ']']).parse().ok()),
    };
    let port = url.port_or_known_default().unwrap_or_default();
    addresses.into_iter().map(|ip| (ip, port).into()).collect()
}

/// Empty if the name does not resolve in time; the first export then reports the cause.
pub async fn look_up(url: Url) -> Vec<SocketAddr> {
    let lookup = detached("lookup", move || url.socket_addrs(|| None));
    match tokio::time::timeout(LOOKUP_LIMIT, lookup).await {
        Ok(Some(Ok(addresses))) => addresses,
        _ => Vec::new(),
    }
}
