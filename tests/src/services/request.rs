//! A request's identity. Its number decides its trace, its sizes, and the tag that its messages carry.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

const TAG_PREFIX: &str = "order-";

/// More than any of the services reads or buffers at once.
const LARGE_REPLY: usize = 80_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub u32);

impl Request {
    /// The requests whose whole tags occur in `text`.
    pub fn tagged_in(text: &str) -> impl Iterator<Item = Self> {
        let tails = text.split(TAG_PREFIX).skip(1);
        tails.filter_map(|tail| tail.split_once('.')?.0.parse().ok().map(Self))
    }

    pub fn of_trace(trace: &str) -> Option<Self> {
        trace.parse().ok().map(Self)
    }

    pub fn tag(self) -> String {
        format!("{TAG_PREFIX}{}.", self.0)
    }

    pub fn traceparent(self) -> String {
        let flags = u8::from(self.is_sampled());
        format!("00-{0:032}-{0:016}-{flags:02}", self.0)
    }

    pub fn is_sampled(self) -> bool {
        self.draw(0, 2) == 0
    }

    pub fn body(self) -> Vec<u8> {
        vec![b'b'; 1 + self.draw(1, 400)]
    }

    /// Whether the body follows the head after a pause, so that it is read inside the server span.
    pub fn has_late_body(self) -> bool {
        self.draw(2, 8) == 0
    }

    pub fn downstream_reply(self) -> Vec<u8> {
        let extra = if self.draw(3, 16) == 0 {
            LARGE_REPLY
        } else {
            0
        };
        vec![b'r'; 1 + self.draw(4, 1000) + extra]
    }

    /// Makes replies overtake each other.
    pub fn downstream_delay(self) -> Duration {
        Duration::from_millis(self.draw(5, 5) as u64)
    }

    /// The same for every run, and unrelated between `aspect`s.
    fn draw(self, aspect: u64, limit: usize) -> usize {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self, aspect)) as usize % limit
    }
}
