//! Go keeps no current span: it lives in a `context.Context` that only the code holds. So uprobes on the SDK note
//! each goroutine's open spans, and a system call looks its goroutine up.

mod births;
mod frame;
mod heirs;
mod http;
mod layout;
mod stack;
#[cfg(test)]
mod tests;

pub use births::Births;
pub use frame::{Frame, Goroutine, Notes, SpanKey, Staleness};
pub use heirs::{Heirs, Shared};
pub use http::Served;
pub use layout::{BirthLayout, CodeRange, HttpLayout, Layout, MAX_SPAWNERS};
pub use stack::{Arming, Ending, Stack, Started};

use super::{Attribute, Miss, Parent, SAMPLED, Service, service::Text};
use crate::{memory::Memory, mix};

/// `attribute.STRING` in go.opentelemetry.io/otel.
const STRING_ATTRIBUTE: u64 = 4;

/// Reads the runtime's and the SDK's structures in one process.
pub struct Walker<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

impl<M: Memory> Walker<'_, M> {
    /// The `g` that the thread works for. The runtime's own calls and cgo calls run on the thread's `g0`,
    /// for its `curg`; a signal handler runs on a third `g`, for nobody.
    #[inline(always)]
    pub fn running_g(&self, thread_pointer: u64) -> Result<u64, Miss> {
        let Self { memory, layout } = *self;
        let g = memory.word(thread_pointer.wrapping_add_signed(layout.tls_g.into()), 0)?;
        if g == 0 {
            return Err(Miss::NoSpan);
        }
        let m = memory.word(g, layout.g_m)?;
        if m == 0 {
            return Err(Miss::NoSpan);
        }
        let curg = memory.word(m, layout.m_curg)?;
        if curg == 0 || (g != curg && g != memory.word(m, layout.m_g0)?) {
            return Err(Miss::NoSpan);
        }
        Ok(curg)
    }

    /// Ids, unlike `g` objects, are never reused.
    #[inline(always)]
    pub fn goroutine(&self, g: u64) -> Result<Goroutine, Miss> {
        self.memory.word(g, self.layout.g_goid).map(Goroutine)
    }

    /// The ids of a `recordingSpan`, with no resource. Record-only spans give [`Miss::NoSpan`].
    #[inline(always)]
    pub fn sampled_ids(&self, span: u64) -> Result<Parent, Miss> {
        let Self { memory, layout } = *self;
        let context = span.wrapping_add(layout.span_context.into());
        if memory.at::<u8>(context, layout.context_flags)? & SAMPLED == 0 {
            return Err(Miss::NoSpan);
        }
        Ok(Parent {
            trace_id: memory.at(context, layout.context_trace_id)?,
            span_id: memory.word(context, layout.context_span_id)?,
            resource: 0,
        })
    }

    /// What the stack's rules need to know of a `recordingSpan` that has just started. `frame_pointer` is that
    /// of the tracer's `Start`.
    #[inline(always)]
    pub fn started(&self, span: u64, frame_pointer: u64) -> Result<Started, Miss> {
        let Self { memory, layout } = *self;
        let mut ids = self.sampled_ids(span)?;
        let provider = memory.word(
            memory.word(span, layout.span_tracer)?,
            layout.tracer_provider,
        )?;
        ids.resource = memory.word(provider, layout.provider_resource)?;

        let parent = span.wrapping_add(layout.span_parent.into());
        Ok(Started {
            ids,
            parent_id: memory.word(parent, layout.context_span_id)?,
            site: self.call_site(frame_pointer),
            kind: memory.at(span, layout.span_kind)?,
            remote_parent: memory.at::<u8>(parent, layout.context_remote)? != 0,
        })
    }

    /// A hash of the nearest return addresses: enough of them to see past the helpers that wrap `Start`.
    #[inline(always)]
    fn call_site(&self, frame_pointer: u64) -> u64 {
        let mut state = [frame_pointer, 0];
        self.memory.repeat(6, &mut state, |[frame, site], _| {
            let [outer, return_address] = self.memory.at(*frame, 0).unwrap_or([0; 2]);
            (*frame, *site) = (outer, mix(*site, return_address));
            outer != 0
        });
        state[1]
    }

    /// Adds to `service` from a `resource.Resource`.
    #[inline(always)]
    pub fn service(&self, resource: u64, service: &mut Service) -> Result<(), Miss> {
        let Self { memory, layout } = *self;
        let [array_type, array] = memory.at::<[u64; 2]>(resource, layout.resource_attributes)?;
        if array_type == 0 {
            return Ok(());
        }
        let count = memory.word(array_type, layout.array_type_len)?;
        service.gather(memory, count, |service, index| {
            let attribute = array.wrapping_add(u64::from(index) * u64::from(layout.attribute_size));
            let key = self.string(attribute, layout.attribute_key)?;
            if memory.word(attribute, layout.attribute_type)? == STRING_ATTRIBUTE
                && Service::wants(memory, key)?
            {
                service.push(
                    memory,
                    key,
                    self.string(attribute, layout.attribute_string)?,
                )?;
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn string(&self, base: u64, offset: u32) -> Result<Text, Miss> {
        let [address, length] = self.memory.at::<[u64; 2]>(base, offset)?;
        Ok(Text {
            address,
            length,
            width: Attribute::UTF8,
        })
    }
}
