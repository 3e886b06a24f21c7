//! Whose each call is, on connections that carry one request at a time. The data tells: the first
//! message of an exchange holds the request's tag.

use std::collections::HashMap;

use super::{request::Request, strace::SocketCall};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Request(Request),
    /// It moved nothing and no data was due, so the requests before and after it both have a claim.
    Idle([Option<Request>; 2]),
}

impl Owner {
    pub fn admits(self, request: Request) -> bool {
        match self {
            Self::Request(owner) => owner == request,
            Self::Idle(neighbours) => neighbours.contains(&Some(request)),
        }
    }
}

/// The owner of each of `calls`, which a service that listens on `port` made.
pub fn owners(calls: &[SocketCall], port: u16) -> Vec<Owner> {
    let mut connections: HashMap<_, Vec<_>> = HashMap::new();
    for (index, call) in calls.iter().enumerate() {
        let ends = (call.local_port, call.peer_port);
        connections.entry(ends).or_default().push(index);
    }
    let mut owners = vec![Owner::Idle([None; 2]); calls.len()];
    for ((local_port, _), indices) in connections {
        let calls: Vec<_> = indices.iter().map(|&index| &calls[index]).collect();
        let exchanges = exchanges(&calls, local_port == port);
        for (&index, call) in indices.iter().zip(calls) {
            owners[index] = owner(call, &exchanges);
        }
    }
    owners
}

/// The calls that moved one request's data on one connection.
struct Exchange<'a> {
    request: Option<Request>,
    calls: Vec<&'a SocketCall>,
}

fn exchanges<'a>(calls: &[&'a SocketCall], is_incoming: bool) -> Vec<Exchange<'a>> {
    let moved: Vec<_> = calls.iter().copied().filter(|c| c.bytes > 0).collect();
    let asks = |call: &SocketCall| call.is_write() != is_incoming;
    let mut exchanges: Vec<Exchange> = Vec::new();
    // A round is a question and its answer. One with no tag, as a prepared query, continues an exchange.
    for round in moved.chunk_by(|before, after| asks(before) || !asks(after)) {
        let mut questions = round.iter().filter(|call| asks(call));
        let request = questions.find_map(|call| Request::tagged_in(&call.text).next());
        match exchanges.last_mut() {
            Some(last) if request.is_none() || request == last.request => last.calls.extend(round),
            _ => exchanges.push(Exchange {
                request,
                calls: round.to_vec(),
            }),
        }
    }
    exchanges
}

fn owner(call: &SocketCall, exchanges: &[Exchange]) -> Owner {
    let has_begun = |exchange: &Exchange| match call.bytes {
        0 => exchange.calls[0].exit < call.entry,
        _ => exchange.calls[0].order() <= call.order(),
    };
    let (begun, to_come) = exchanges.split_at(exchanges.partition_point(has_begun));
    let is_due =
        |later: &&SocketCall| later.is_write() == call.is_write() && later.order() >= call.order();
    match begun.last() {
        Some(Exchange {
            request: Some(request),
            calls,
        }) if calls.iter().any(is_due) => Owner::Request(*request),
        last => Owner::Idle([last, to_come.first()].map(|exchange| exchange?.request)),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::strace, *};

    /// Each call is a name, its data and its result, on one connection whose local port is 80.
    fn owners_of(calls: &[(&str, &str, i32)], port: u16) -> Vec<Owner> {
        let line = |(name, data, result): &_| {
            format!("7 1.0 {name}(3<TCP:[127.0.0.1:80->127.0.0.1:81]>, {data:?}) = {result}\n")
        };
        let log: String = calls.iter().map(line).collect();
        owners(&strace::parse(&log), port)
    }

    const FIRST: Owner = Owner::Request(Request(1));
    const SECOND: Owner = Owner::Request(Request(2));
    const BETWEEN: Owner = Owner::Idle([Some(Request(1)), Some(Request(2))]);

    #[test]
    fn a_byte_read_ahead_belongs_to_the_next_request() {
        let calls = [
            ("read", "POST order-1.", 13),
            ("read", "", -1),
            ("write", "order-1.", 8),
            ("read", "P", 1),
            ("read", "OST order-2.", 12),
        ];
        assert_eq!(
            owners_of(&calls, 80),
            [FIRST, BETWEEN, FIRST, SECOND, SECOND]
        );
    }

    #[test]
    fn a_pooled_connection_is_its_last_askers_until_the_answer_is_read() {
        let calls = [
            ("write", "order-1.", 8),
            ("read", "", -1),
            ("read", "prepared", 8),
            ("write", "execute", 7),
            ("read", "row", 3),
            ("read", "", -1),
            ("write", "order-2.", 8),
        ];
        let expected = [FIRST, FIRST, FIRST, FIRST, FIRST, BETWEEN, SECOND];
        assert_eq!(owners_of(&calls, 8080), expected);
    }
}
