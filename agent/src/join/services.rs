//! The resource of each span: the application's own service, so that a backend shows the two as one.

use std::sync::Arc;

use foldhash::HashMap;
use kernspan_common::{context::Attribute, process::ProcessId, record};
use opentelemetry_semantic_conventions::resource::CONTAINER_ID;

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

/// What the agent finds out about a process by itself.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    /// The attributes to use for any that the SDK's resource lacks.
    pub default_service: Vec<(String, String)>,
    pub container_id: Option<String>,
}

pub struct Services {
    naming: Naming,
    surroundings: HashMap<ProcessId, Surroundings>,
    /// By process and address.
    resources: Recent<(ProcessId, u64), Arc<Resource>, { 1 << 20 }>,
    learned_any: bool,
}

impl Services {
    pub fn new(naming: Naming) -> Self {
        Self {
            naming,
            surroundings: HashMap::default(),
            resources: Recent::default(),
            learned_any: false,
        }
    }

    pub fn set_surroundings(&mut self, process: ProcessId, surroundings: Surroundings) {
        self.surroundings.insert(process, surroundings);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.surroundings.remove(&process);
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
        let defaults = self
            .surroundings
            .get(&record.process)
            .into_iter()
            .flat_map(|around| &around.default_service);
        let defaults = defaults.filter(|(key, _)| !complete || key == "service.name");
        let last = [
            ("service.name", "unknown_service"),
            ("host.name", &self.naming.host_name),
        ];

        let attributes: Vec<(String, String)> = given
            .chain(read)
            .chain(earlier.chain(defaults).cloned())
            .chain(last.map(|(key, value)| (key.into(), value.into())))
            .collect();
        let resource = Resource {
            attributes,
            pid: record.pid,
            vpid: record.vpid,
        };
        self.remember(key, resource, known);
    }

    pub fn resource(&mut self, process: ProcessId, address: u64) -> Option<Arc<Resource>> {
        let known = self.resources.get((process, address))?;
        // A process's first record can come before the agent has looked at it.
        let has_container = known.attributes.iter().any(|(key, _)| key == CONTAINER_ID);
        if has_container || self.container_id(process).is_none() {
            return Some(known);
        }
        Some(self.remember((process, address), Resource::clone(&known), None))
    }

    /// Adds the container's id, and keeps `known` if nothing has changed: spans are grouped by their `Arc`.
    fn remember(
        &mut self,
        key: (ProcessId, u64),
        mut resource: Resource,
        known: Option<Arc<Resource>>,
    ) -> Arc<Resource> {
        let attributes = &mut resource.attributes;
        attributes.extend(
            self.container_id(key.0)
                .map(|id| (CONTAINER_ID.into(), id.clone())),
        );
        // The sort is stable, so the first source of a key wins.
        attributes.sort_by(|a, b| a.0.cmp(&b.0));
        attributes.dedup_by(|later, first| later.0 == first.0);
        let bytes = attributes
            .iter()
            .map(|(key, value)| 64 + key.len() + value.len())
            .sum();
        known
            .filter(|known| **known == resource)
            .unwrap_or_else(|| {
                let resource = Arc::new(resource);
                self.resources.insert(key, Arc::clone(&resource), bytes);
                resource
            })
    }

    fn container_id(&self, process: ProcessId) -> Option<&String> {
        self.surroundings.get(&process)?.container_id.as_ref()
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
