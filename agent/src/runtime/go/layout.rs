//! The fields of the runtime and the SDK that the kernel programs read.

use bytemuck::Zeroable;
use kernspan_common::context::go::Layout;

use super::elf::Image;
use super::module::Module;
use super::types::{ARRAY_LEN, Kind, Value};
use super::{Refusal, Result};

const SDK_PACKAGE: &str = "go.opentelemetry.io/otel/sdk/trace";

pub fn read(image: &Image, module: &Module, tls_g: i32) -> Result<Layout> {
    let g = Value::find(image, module, "runtime", "g")?;
    let g_m = g.field("m")?;
    let m = g_m.element(Kind::Pointer)?;

    let span = Value::find(image, module, SDK_PACKAGE, "recordingSpan")?;
    let context = span.field("spanContext")?;
    let span_context = context.offset_as(Kind::Struct)?;
    let context = context.alone();

    let tracer = span.field("tracer")?;
    let provider = tracer.element(Kind::Pointer)?.field("provider")?;
    let resource = provider.element(Kind::Pointer)?.field("resource")?;
    let set = resource.element(Kind::Pointer)?.field("attrs")?;
    let attributes = match set.field("equivalent") {
        Ok(older_sdk) => older_sdk.field("iface")?,
        Err(Refusal::Missing { .. }) => set.field("data")?,
        Err(refusal) => return Err(refusal),
    };
    let attribute = span.field("attributes")?.element(Kind::Slice)?;
    let value = attribute.field("Value")?;

    Ok(Layout {
        tls_g,
        g_m: g_m.offset_as(Kind::Pointer)?,
        g_goid: g.field("goid")?.offset_as(Kind::Uint64)?,
        m_g0: m.field("g0")?.offset_as(Kind::Pointer)?,
        m_curg: m.field("curg")?.offset_as(Kind::Pointer)?,

        span_context,
        span_parent: span.field("parent")?.offset_like(&context)?,
        span_kind: span.field("spanKind")?.offset_as(Kind::Int)?,

        span_tracer: tracer.offset_as(Kind::Pointer)?,

        context_trace_id: context.field("traceID")?.offset_as_bytes(16)?,
        context_span_id: context.field("spanID")?.offset_as_bytes(8)?,
        context_flags: context.field("traceFlags")?.offset_as(Kind::Uint8)?,
        context_remote: context.field("remote")?.offset_as(Kind::Bool)?,

        tracer_provider: provider.offset_as(Kind::Pointer)?,
        provider_resource: resource.offset_as(Kind::Pointer)?,
        resource_attributes: attributes.offset_as_any()?,
        array_type_len: ARRAY_LEN,

        attribute_size: attribute.size()?,
        attribute_key: attribute.field("Key")?.offset_as(Kind::String)?,
        attribute_type: value.field("vtype")?.offset_as(Kind::Int)?,
        attribute_string: value.field("stringly")?.offset_as(Kind::String)?,

        ..Layout::zeroed()
    })
}
