//! Which processes to trace: by pid, by cgroup, all of them, or by starting a command.

mod cgroup;
mod command;
mod container;
mod filter;
mod hierarchy;
mod process;

pub use cgroup::Cgroup;
pub use command::{HeldCommand, RunningCommand};
pub use container::container_id;
pub use filter::{Candidate, Exclusion, Filter};
pub use process::{
    all_pids, check_pid, describe, exists, service_from_environment, with_descendants,
};
