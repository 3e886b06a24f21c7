//! Which processes to trace: by pid, by cgroup, or by starting a command.

mod cgroup;
mod command;
mod process;

pub use cgroup::Cgroup;
pub use command::{HeldCommand, RunningCommand};
pub use process::{check_pid, describe, lives, service_from_environment, with_descendants};
