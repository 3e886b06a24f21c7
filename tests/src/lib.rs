//! The harness of the end-to-end tests: it starts real applications, the agent and backends, and
//! reads what they report. It knows the agent only as a user does.
//!
//! The applications, under `apps/`, run one scenario for each line of their input. They keep a
//! [`Journal`] of their own spans, and make *marks*: calls to `openat` whose path spells the span
//! that the call belongs to. So the agent's output can be checked without trusting the agent.

mod agent;
mod cgroup;
mod container;
mod discovery;
mod jaeger;
mod journal;
mod process;
mod program;
mod services;
mod sink;
mod span;
mod traced;
mod wait;

pub use agent::{Account, Agent, EVERY_CALL, Report};
pub use cgroup::Cgroup;
pub use container::{Image, forked_pid, libpython};
pub use discovery::{Census, PidNamespace, Trial, helper};
pub use jaeger::Jaeger;
pub use journal::{AppSpan, Journal};
pub use process::{Exit, Process};
pub use program::{Program, Runtime};
pub use services::Service;
pub use sink::{DeadEndpoint, Sink};
pub use span::{Span, now};
pub use traced::{Outcome, Traced};
pub use wait::{wait_for, wait_until};
