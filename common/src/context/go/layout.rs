use bytemuck::{Pod, Zeroable};

/// Byte offsets in one Go binary, from its own type data.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    /// Where the running `g` is kept, from the thread pointer.
    pub tls_g: i32,
    pub g_m: u32,
    pub g_goid: u32,
    pub m_g0: u32,
    pub m_curg: u32,

    /// Fields of the SDK's `recordingSpan`.
    pub span_context: u32,
    pub span_parent: u32,
    pub span_kind: u32,

    pub span_tracer: u32,

    /// Fields of `trace.SpanContext`.
    pub context_trace_id: u32,
    pub context_span_id: u32,
    pub context_flags: u32,
    pub context_remote: u32,

    pub tracer_provider: u32,
    pub provider_resource: u32,
    /// In `resource.Resource`, the interface value that holds a `[N]attribute.KeyValue`.
    pub resource_attributes: u32,
    /// In the runtime's descriptor of an array type, its length.
    pub array_type_len: u32,

    /// The size of `attribute.KeyValue`, and fields measured from its start.
    pub attribute_size: u32,
    pub attribute_key: u32,
    pub attribute_type: u32,
    pub attribute_string: u32,
}
