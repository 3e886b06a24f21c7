//! End-to-end tests: the built agent, run as a user runs it, on real applications.
//! `cargo xtask test` prepares and runs them.

mod backends;
mod config;
mod container_cgroups;
mod containers;
mod decoding;
mod descriptors;
mod discovery;
mod doctor;
mod executables;
mod failures;
mod filters;
mod folding;
mod go_patterns;
mod guest;
mod harm;
mod inheritance;
mod multiplexed;
mod musl;
mod oracle;
mod ownership;
mod ps;
mod python_patterns;
mod resource;
mod services;
mod targets;
mod uring;

use kernspan_tests::Runtime;

/// The runtimes for tests that do not depend on a build or release.
const GO: Runtime = Runtime::Go("plain");
const PYTHON: Runtime = Runtime::Python("3.13");
