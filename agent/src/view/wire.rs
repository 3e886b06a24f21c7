//! Decodes a trace request, after checking that it will not swell in memory.
//!
//! An empty span takes two bytes on the wire and hundreds once decoded, so a limit on the body's
//! size is no limit on memory.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};

/// Messages and strings in a request. An SDK's default batch, of 512 spans, has about a tenth.
const MOST_PARTS: usize = 400_000;
/// prost's own limit on nesting.
const DEEPEST: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum Undecodable {
    #[error("the request holds too many spans and attributes; send smaller batches")]
    TooLarge,
    #[error("the request is not OTLP protobuf: {0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("the request is not OTLP JSON: {0}")]
    Json(#[from] serde_json::Error),
}

pub fn from_protobuf(body: &[u8]) -> Result<ExportTraceServiceRequest, Undecodable> {
    let mut parts = 0;
    count_parts(body, 0, &mut parts);
    if parts > MOST_PARTS {
        return Err(Undecodable::TooLarge);
    }
    Ok(ExportTraceServiceRequest::decode(body)?)
}

pub fn from_json(body: &[u8]) -> Result<ExportTraceServiceRequest, Undecodable> {
    if body.iter().filter(|byte| b"{[".contains(byte)).count() > MOST_PARTS {
        return Err(Undecodable::TooLarge);
    }
    Ok(serde_json::from_slice(body)?)
}

/// Knows no schema, so it tries each string as a message too, which can only count too many.
fn count_parts(mut bytes: &[u8], depth: usize, parts: &mut usize) -> Option<()> {
    while !bytes.is_empty() && *parts <= MOST_PARTS && depth <= DEEPEST {
        match decode_key(&mut bytes).ok()? {
            (_, WireType::LengthDelimited) => {
                let length = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                *parts += 1;
                count_parts(bytes.split_off(..length)?, depth + 1, parts);
            }
            (tag, other) => skip_field(other, tag, &mut bytes, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}
