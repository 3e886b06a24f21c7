//! CPython needs no probe: the SDK's current span is reached from the thread, at the system call.
//!
//! thread pointer → thread state → context → the variable `current_context` → a dict → the span → its ids.
//!
//! Nothing on the way needs an address from the agent. The walker finds each step by name, and keeps it in a
//! [`Route`] that it checks on every later use.

mod hamt;
mod layout;
mod object;
mod provider;
#[cfg(test)]
mod tests;
mod thread;

use bytemuck::{Pod, Zeroable};
pub use layout::{Instances, Layout, Libc};
pub use object::{Dict, Walker};

use self::object::{Hint, Name};
use super::{Miss, Parent, SAMPLED, Service, Witness};
use crate::{
    connection::Worker,
    memory::{Memory, Prefix},
};

/// The SDK's context keys are a name, a hyphen and a UUID.
const UUID_SUFFIX: usize = 37;
const SPAN_KEY_LENGTH: u64 = ("current-span".len() + UUID_SUFFIX) as u64;
const SUPPRESS_KEY_LENGTH: u64 = ("suppress_instrumentation".len() + UUID_SUFFIX) as u64;
/// The most entries that an SDK context may have.
const CONTEXT_LIMIT: u64 = 256;
/// The value of `SpanKind.SERVER`.
const SERVER_KIND: u64 = 1;
/// `UVHandle._handle`, after the head and Cython's method table; and `uv_stream_t.io_watcher.fd` in libuv 1.
const UVLOOP_HANDLE: u32 = 24;
const LIBUV_DESCRIPTOR: u32 = 184;

/// What earlier walks learned about one process. Its threads share it without a lock: each field is checked when
/// used, and a stale one costs only a search.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Route {
    /// Which thread-specific value holds the thread state.
    thread_state: thread::Place,
    variable: u64,
    variable_hash: u64,
    /// The last context that was searched for the variable in vain; the low bit is set if it was too large.
    searched: u64,
    /// How often a search was called for.
    searches: u64,
    /// The string that keys the span in an SDK context.
    span_key: u64,
    none: u64,
    non_recording_type: u64,
    span_context: Hint,
    end_time: Hint,
    start_time: Hint,
    resource: Hint,
}

enum ContextEntry {
    Span { key: u64, span: u64 },
    Suppress,
    Other,
}

impl Route {
    /// Whether any thread has been seen with a span of the SDK.
    #[inline(always)]
    pub fn has_found_sdk(&self) -> bool {
        self.variable != 0
    }
}

/// Where a walk leaves a sampled span: in a table, as the kernel's stack is small. After a failure it holds nothing
/// of use.
pub struct Current<'a> {
    pub parent: &'a mut Parent,
    pub witness: &'a mut Witness,
}

impl<M: Memory> Walker<'_, M> {
    /// `forked` is the wall-clock time of the process's fork, in nanoseconds; 0 if it has exec'd since. `worker` is
    /// filled as far as the walk gets, sampled or not.
    #[inline(always)]
    pub fn current<'c>(
        &self,
        (thread_pointer, forked): (u64, u64),
        route: &mut Route,
        worker: &mut Worker,
        room: impl FnOnce() -> Result<Current<'c>, Miss>,
    ) -> Result<(), Miss> {
        let thread_state = self.thread_state(thread_pointer, route)?;
        worker.task = self.context(thread_state)?;
        worker.span = self.span_in(self.sdk_context(worker.task, route)?, &mut route.span_key)?;
        let class = self.recording_class(worker.span, route)?;
        // Checked this late so that unsampled calls do not pay for it.
        if !self.is_state_of(thread_state, thread_pointer) {
            return Err(Miss::Unreadable);
        }
        self.open_span(&mut worker.span, class, forked, route, room()?)
    }

    /// For a thread that is setting `variable` to `value`: the task, and the span, if the SDK is making one current.
    #[inline(always)]
    pub fn attaching(
        &self,
        thread_pointer: u64,
        [variable, value]: [u64; 2],
        route: &mut Route,
    ) -> Result<Worker, Miss> {
        if route.variable == 0 && self.is_sdk_variable(variable, value) {
            self.remember_variable(variable, route)?;
        }
        if variable != route.variable {
            return Err(Miss::NoSpan);
        }
        Ok(Worker {
            task: self
                .context(self.thread_state(thread_pointer, route)?)
                .unwrap_or(0),
            span: self.span_in(value, &mut route.span_key)?,
        })
    }

    /// Fills `found` from `span` if that is a sampled, open server span.
    #[inline(always)]
    pub fn server_span(&self, span: u64, route: &mut Route, found: Current) -> Result<(), Miss> {
        self.open_span(
            &mut { span },
            self.recording_class(span, route)?,
            0,
            route,
            found,
        )?;
        let kind = self.attribute(span, const { Name::of("_kind") })?;
        let kind = self.attribute(kind, const { Name::of("_value_") })?;
        if self.integer(kind)?.low == SERVER_KIND {
            Ok(())
        } else {
            Err(Miss::NoSpan)
        }
    }

    /// The descriptor of a uvloop `UVStream`, whose libuv handle starts with a pointer back to it.
    #[inline(always)]
    pub fn uvloop_descriptor(&self, stream: u64) -> Result<u64, Miss> {
        let handle = self.memory.word(stream, UVLOOP_HANDLE)?;
        if self.memory.word(handle, 0)? != stream {
            return Err(Miss::NoSpan);
        }
        Ok(self.memory.at::<u32>(handle, LIBUV_DESCRIPTOR)?.into())
    }

    #[inline(always)]
    fn context(&self, thread_state: u64) -> Result<u64, Miss> {
        match self
            .memory
            .word(thread_state, self.layout.thread_state_context)?
        {
            0 => Err(Miss::NoSpan),
            context => Ok(context),
        }
    }

    #[inline(always)]
    fn recording_class(&self, span: u64, route: &Route) -> Result<u64, Miss> {
        let class = self.class(span)?;
        if class == route.non_recording_type {
            return Err(Miss::NoSpan);
        }
        Ok(class)
    }

    /// The span in an SDK context, unless the SDK is doing its own work there.
    #[inline(always)]
    fn span_in(&self, sdk_context: u64, span_key: &mut u64) -> Result<u64, Miss> {
        let dict = self.dict(sdk_context)?;
        if dict.count > CONTEXT_LIMIT {
            return Err(Miss::TooLarge);
        }
        // Most contexts hold the span alone.
        if dict.count == 1
            && let Some([key, span]) = self.first_entry(&dict)
            && key == *span_key
            && key != 0
        {
            return Ok(span);
        }
        let mut state = [0u64; 3];
        self.memory.repeat(
            dict.count as u32,
            &mut state,
            |[key, span, unreadable], index| {
                match self.context_entry(&dict, index.into()) {
                    Ok(ContextEntry::Span {
                        key: found_key,
                        span: found,
                    }) => (*key, *span) = (found_key, found),
                    Ok(ContextEntry::Other) => {}
                    Ok(ContextEntry::Suppress) => {
                        *span = 0;
                        return false;
                    }
                    Err(_) => *unreadable = 1,
                }
                true
            },
        );
        match state {
            [_, _, 1] => Err(Miss::Unreadable),
            [_, 0, _] => Err(Miss::NoSpan),
            [key, span, _] => {
                *span_key = key;
                Ok(span)
            }
        }
    }

    #[inline(always)]
    fn context_entry(&self, dict: &Dict, index: u64) -> Result<ContextEntry, Miss> {
        let key = self.key(dict, index)?;
        // A key that is no string may end before a string's length would.
        Ok(match self.text_length(key) {
            Ok(SPAN_KEY_LENGTH)
                if self.text_prefix(key, 13)? == const { Prefix::of("current-span-") } =>
            {
                ContextEntry::Span {
                    key,
                    span: self.value(dict, index)?,
                }
            }
            Ok(SUPPRESS_KEY_LENGTH)
                if self.text_prefix(key, 16)?
                    == const { Prefix::of("suppress_instrumentation") } =>
            {
                ContextEntry::Suppress
            }
            _ => ContextEntry::Other,
        })
    }

    /// Accepts a recording SDK span that is sampled, has not ended, and was started by this process. One that has
    /// ended is cleared.
    #[inline(always)]
    fn open_span(
        &self,
        span: &mut u64,
        class: u64,
        forked: u64,
        route: &mut Route,
        found: Current,
    ) -> Result<(), Miss> {
        let memory = self.memory;
        let fields = self.instance(*span, class)?;
        let Ok(end_slot) = self.slot(
            &fields,
            const { Name::of("_end_time") },
            &mut route.end_time,
        ) else {
            if !self.class_is(class, const { Name::of("NonRecordingSpan") }) {
                return Err(Miss::UnknownSpan);
            }
            route.non_recording_type = class;
            return Err(Miss::NoSpan);
        };
        let end_time = memory.word(end_slot, 0)?;
        if end_time != route.none {
            if !self.is_none(end_time)? {
                *span = 0;
                return Err(Miss::NoSpan);
            }
            route.none = end_time;
        }

        found.witness.0[0] = [end_slot, end_time];

        let context_slot = self.slot(
            &fields,
            const { Name::of("_context") },
            &mut route.span_context,
        )?;
        let context = memory.word(context_slot, 0)?;
        found.witness.0[1] = [context_slot, context];
        let [trace_id, span_id, _is_remote, flags] =
            memory.at::<[u64; 4]>(context, self.layout.tuple_items)?;
        if self.integer(flags)?.low as u8 & SAMPLED == 0 {
            return Err(Miss::NoSpan);
        }
        let start_time = self.field(
            &fields,
            const { Name::of("_start_time") },
            &mut route.start_time,
        )?;
        if self.integer(start_time)?.low < forked {
            return Err(Miss::Forked);
        }
        found.parent.resource = self.field(
            &fields,
            const { Name::of("_resource") },
            &mut route.resource,
        )?;
        let id = self.integer(span_id)?.low;
        found.parent.span_id = id.to_be();
        found.witness.0[2] = [
            context.wrapping_add(u64::from(self.layout.tuple_items) + 8),
            span_id,
        ];
        found.witness.0[3] = Self::low_digits(span_id, id);
        let trace_id = self.integer(trace_id)?;
        found.parent.trace_id = [trace_id.high.to_be(), trace_id.low.to_be()];
        Ok(())
    }

    /// Adds to `service` from a `Resource`.
    #[inline(always)]
    pub fn service(&self, resource: u64, service: &mut Service) -> Result<(), Miss> {
        let attributes = self.attribute(resource, const { Name::of("_attributes") })?;
        let dict = self.dict(self.attribute(attributes, const { Name::of("_dict") })?)?;
        service.gather(self.memory, dict.count, |service, index| {
            let key = self.key(&dict, index.into())?;
            let Some(key) = self.text(key)?.filter(|key| key.width == 1) else {
                return Ok(());
            };
            if Service::wants(self.memory, key)?
                && let Some(value) = self.text(self.value(&dict, index.into())?)?
            {
                service.push(self.memory, key, value)?;
            }
            Ok(())
        })
    }
}
