//! Real services, with their official instrumentations, under concurrent load.
//!
//! Three accounts of a run are compared: the spans that the service exports, the agent's, and strace's
//! log of every socket read and write. Each message carries its request's tag, so that log alone says
//! whose a call is; a thread and a time say which call a span of the agent reports.

mod multiplexed;
mod owners;
mod postgres;
mod request;
mod run;
mod spans;
mod strace;
mod traffic;
mod verdict;

pub use run::Service;
