//! The way to a `Resource` from the SDK's objects other than spans, for a reader that has no span to start from.

use super::{Walker, object::Name};
use crate::{context::Miss, memory::Memory};

impl<M: Memory> Walker<'_, M> {
    pub fn resource_of_provider(&self, provider: u64) -> Result<u64, Miss> {
        self.attribute(provider, const { Name::of("_resource") })
    }

    pub fn resource_of_tracer(&self, tracer: u64) -> Result<u64, Miss> {
        self.attribute(tracer, const { Name::of("resource") })
    }
}
