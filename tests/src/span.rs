//! The agent's spans, read from OTLP/JSON. The types are written from the specification, so that
//! a mistake in the agent's encoder is not mirrored here.

use std::{
    fmt,
    rc::Rc,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, de::Error};

const KIND_INTERNAL: u8 = 1;
const STATUS_ERROR: u8 = 2;

/// The time, as spans give it.
pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_nanos().try_into().unwrap()
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    pub name: String,
    pub trace_id: String,
    pub span_id: String,
    pub parent_span_id: String,
    #[serde(rename = "startTimeUnixNano", deserialize_with = "quoted")]
    pub start: i64,
    #[serde(rename = "endTimeUnixNano", deserialize_with = "quoted")]
    pub end: i64,
    pub attributes: Attributes,
    #[serde(skip)]
    pub resource: Rc<Attributes>,
    kind: u8,
    status: Option<Status>,
}

impl Span {
    /// The spans in one line of the output.
    pub(crate) fn parse_request(line: &[u8]) -> Vec<Self> {
        let request: Request = serde_json::from_slice(line).expect("the output is OTLP/JSON");
        let mut all = Vec::new();
        for ResourceSpans {
            resource,
            scope_spans,
        } in request.resource_spans
        {
            let resource = Rc::new(resource.attributes);
            for ScopeSpans { scope, spans } in scope_spans {
                assert_eq!(scope.name, "kernspan");
                for span in spans {
                    assert_eq!(span.kind, KIND_INTERNAL, "{span:?}");
                    all.push(Self {
                        resource: Rc::clone(&resource),
                        ..span
                    });
                }
            }
        }
        all
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.attributes.text(key)
    }

    pub fn number(&self, key: &str) -> Option<i64> {
        self.attributes.number(key)
    }

    pub fn path(&self) -> Option<&str> {
        self.text("file.path")
    }

    /// The path, if this call is one of an application's marks.
    pub fn mark(&self) -> Option<&str> {
        self.path()
            .filter(|path| path.starts_with("/kernspan-mark/"))
    }

    pub fn bytes(&self) -> Option<i64> {
        self.number("kernel.bytes")
    }

    /// How many calls the span stands for.
    pub fn count(&self) -> u64 {
        self.number("kernel.count").map_or(1, i64::cast_unsigned)
    }

    pub fn duration(&self) -> Duration {
        Duration::from_nanos(
            (self.end - self.start)
                .try_into()
                .expect("it ends after its start"),
        )
    }

    pub fn is_error(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.code == STATUS_ERROR)
    }
}

#[derive(Default, Deserialize)]
pub struct Attributes(Vec<KeyValue>);

impl Attributes {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key).map(|value| match value {
            Value::Text(text) => text.as_str(),
            other => panic!("{key} should be text: {other:?}"),
        })
    }

    pub fn number(&self, key: &str) -> Option<i64> {
        self.get(key).map(|value| match value {
            Value::Number(number) => *number,
            other => panic!("{key} should be a number: {other:?}"),
        })
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.0
            .iter()
            .find(|pair| pair.key == key)
            .map(|pair| &pair.value)
    }
}

impl fmt::Debug for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.0.iter().map(|pair| (&pair.key, &pair.value)))
            .finish()
    }
}

#[derive(Deserialize)]
struct KeyValue {
    key: String,
    value: Value,
}

#[derive(Debug, Deserialize)]
enum Value {
    #[serde(rename = "stringValue")]
    Text(String),
    #[serde(rename = "intValue", deserialize_with = "quoted")]
    Number(i64),
}

#[derive(Debug, Deserialize)]
struct Status {
    #[serde(default)]
    code: u8,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResourceSpans {
    resource: Resource,
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Deserialize)]
struct Resource {
    attributes: Attributes,
}

#[derive(Deserialize)]
struct ScopeSpans {
    scope: Scope,
    spans: Vec<Span>,
}

#[derive(Deserialize)]
struct Scope {
    name: String,
}

/// OTLP/JSON writes 64-bit integers as strings.
fn quoted<'de, D: Deserializer<'de>>(input: D) -> Result<i64, D::Error> {
    <&str>::deserialize(input)?
        .parse()
        .map_err(D::Error::custom)
}
