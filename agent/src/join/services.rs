//! The resource of each span: the application's own service, so that a backend shows the two as one.

use std::sync::Arc;

use foldhash::HashMap;
use kernspan_common::{context::Attribute, process::ProcessId, record};

use super::{Resource, recent::Recent};

/// Whether this is one of the application's attributes that kernspan repeats.
pub fn names_service(key: &str) -> bool {
    key.starts_with("service.")
        || matches!(
            key,
            "deployment.environment.name" | "deployment.environment"
        )
}

/// What the agent adds to every resource.
#[derive(Clone, Debug, Default)]
pub struct Naming {
    pub host_name: String,
    /// In place of the application's own.
    pub service_name: Option<String>,
}

pub struct Services {
    naming: Naming,
    defaults: HashMap<ProcessId, Vec<(String, String)>>,
    /// By process and address.
    resources: Recent<(ProcessId, u64), Arc<Resource>, { 1 << 20 }>,
    learned_any: bool,
}

impl Services {
    pub fn new(naming: Naming) -> Self {
        Self {
            naming,
            defaults: HashMap::default(),
            resources: Recent::default(),
            learned_any: false,
        }
    }

    pub fn set_defaults(&mut self, process: ProcessId, attributes: Vec<(String, String)>) {
        self.defaults.insert(process, attributes);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.defaults.remove(&process);
    }

    pub fn learn(&mut self, record: &record::Resource) {
        self.learned_any = true;
        let complete = record.complete != 0;
        let given = self
            .naming
            .service_name
            .iter()
            .map(|name| ("service.name".to_owned(), name.clone()));
        let read = record
            .service
            .attributes
            .iter()
            .take(record.service.count as usize)
            .filter_map(attribute);
        let key = (record.process, record.address);
        let known = self.resources.get(key);
        // What could not be read this time may have been read before.
        let earlier = known
            .iter()
            .filter(|_| !complete)
            .flat_map(|known| &known.attributes);
        let defaults = self.defaults.get(&record.process).into_iter().flatten();
        let defaults = defaults.filter(|(key, _)| !complete || key == "service.name");
        let last = [
            ("service.name", "unknown_service"),
            ("host.name", &self.naming.host_name),
        ];

        let mut attributes: Vec<(String, String)> = given
            .chain(read)
            .chain(earlier.chain(defaults).cloned())
            .chain(last.map(|(key, value)| (key.into(), value.into())))
            .collect();
        // The sort is stable, so the first source of a key wins.
        attributes.sort_by(|a, b| a.0.cmp(&b.0));
        attributes.dedup_by(|later, first| later.0 == first.0);
        let resource = Resource {
            attributes,
            pid: record.pid,
            vpid: record.vpid,
        };
        if known.as_deref() != Some(&resource) {
            let bytes = resource
                .attributes
                .iter()
                .map(|(key, value)| 64 + key.len() + value.len())
                .sum();
            self.resources.insert(key, resource.into(), bytes);
        }
    }

    pub fn resource(&mut self, process: ProcessId, address: u64) -> Option<Arc<Resource>> {
        self.resources.get((process, address))
    }

    pub fn learned_any(&self) -> bool {
        self.learned_any
    }
}

fn attribute(attribute: &Attribute) -> Option<(String, String)> {
    let key = str::from_utf8(attribute.key.get(..attribute.key_length.into())?).ok()?;
    let bytes = attribute.value.get(..attribute.value_length.into())?;
    let value = match attribute.width {
        Attribute::UTF8 => String::from_utf8_lossy(bytes).into_owned(),
        width => {
            let code_points = bytes.chunks_exact(width as usize).map(|unit| {
                unit.iter()
                    .rev()
                    .fold(0, |code, &byte| code << 8 | u32::from(byte))
            });
            code_points
                .map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
                .collect()
        }
    };
    names_service(key).then(|| (key.to_owned(), value))
}
