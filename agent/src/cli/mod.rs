//! The command line: a file for each subcommand.

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
