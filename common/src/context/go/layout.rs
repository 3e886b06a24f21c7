use bytemuck::{Pod, Zeroable};

/// Byte offsets in one Go binary, from its own type data.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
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

    pub births: BirthLayout,
    pub http: HttpLayout,
}

/// Code, measured from the anchor: the place of the probe on a span's start.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CodeRange {
    pub start: i32,
    pub length: u32,
}

impl CodeRange {
    #[inline(always)]
    pub fn holds(self, anchor: u64, address: u64) -> bool {
        address.wrapping_sub(anchor.wrapping_add_signed(self.start.into())) < self.length.into()
    }
}

/// The most stretches of code whose goroutines can inherit a span.
pub const MAX_SPAWNERS: usize = 128;

/// Where a goroutine came from. All zeros if the runtime does not say, as before Go 1.21.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct BirthLayout {
    pub g_parent_goid: u32,
    pub g_gopc: u32,
    pub g_status: u32,
    /// `p.goidcache`, which `goidcacheend` follows.
    pub p_goid_cache: u32,
    /// `runtime.allp`, from the anchor.
    pub all_processors: i32,
    pub spawner_count: u32,
    /// The application's own code, and the helpers that start goroutines for it.
    pub spawners: [CodeRange; MAX_SPAWNERS],
}

/// The connections of `net/http`. The parts that a program does not link are zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct HttpLayout {
    /// In `net.netFD`: `pfd.Sysfd`, and `pfd.pd.runtimeCtx`, which points to a `runtime.pollDesc`.
    pub net_descriptor: u32,
    pub net_poller: u32,
    pub poller_descriptor: u32,
    /// `persistConn.conn`.
    pub client_connection: u32,
    /// `(*conn).serve`, and in its receiver `rwc`, `curReq` and `hijackedv`.
    pub serve: CodeRange,
    pub server_connection: u32,
    pub server_request: u32,
    pub server_hijacked: u32,
    /// `response.conn`.
    pub response_server: u32,
}
