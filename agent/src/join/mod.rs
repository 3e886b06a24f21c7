mod span;

pub use span::{KernelSpan, Resource, Subject};
