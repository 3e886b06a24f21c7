//! The names in the span contract that OpenTelemetry's conventions do not supply.

pub const SCOPE: &str = "kernspan";

pub const ATTRIBUTION: &str = "kernel.attribution";
pub const BYTES: &str = "kernel.bytes";
pub const COUNT: &str = "kernel.count";
pub const ERRNO: &str = "kernel.errno";
pub const MAX_NS: &str = "kernel.max_ns";
pub const RESULT: &str = "kernel.result";
pub const TID: &str = "kernel.tid";
pub const TOTAL_NS: &str = "kernel.total_ns";
