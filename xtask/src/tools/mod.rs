//! The other languages' toolchains, and where they come from.

pub mod go;
pub mod python;
