//! The command line: a file for each subcommand.

pub mod run;
pub mod watch;

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
