//! The kernspan agent. This library serves its own binary, tests and benchmarks; it is no public API.
//!
//! Data goes one way: `select` → `runtime` → `kernel` → `join` → `export` → `view`.

pub mod account;
pub mod cli;
mod config;
pub mod export;
pub mod join;
pub mod kernel;
pub mod runtime;
mod select;
mod supervisor;
mod text;
mod view;
