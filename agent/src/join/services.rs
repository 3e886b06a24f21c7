//! The resource of each span: the application's own service, so that a backend shows the two as one.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use kernspan_common::{context::Attribute, process::ProcessId, record};
use opentelemetry_semantic_conventions::resource::{CONTAINER_ID, SERVICE_NAME};

use super::{Resource, recent::Recent};

/// Whether this is one of the application's attributes that kernspan repeats.
pub fn names_service(key: &str) -> bool {
    key.starts_with("service.")
        || matches!(
            key,
            "deployment.environment.name" | "deployment.environment"
        )
}

pub fn service_name(resource: &Resource) -> Option<&str> {
    let name = resource
        .attributes
        .iter()
        .find(|(key, _)| key == SERVICE_NAME);
    name.map(|(_, name)| name.as_str())
}

fn heap_bytes(resource: &Resource) -> usize {
    let attributes = resource.attributes.iter();
    attributes
        .map(|(key, value)| 64 + key.len() + value.len())
        .sum()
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
    /// Each of those, and its copy under the name that the user gave.
    renamed: Recent<(ProcessId, u64), [Arc<Resource>; 2], { 1 << 20 }>,
    /// The processes whose own service has been put in `names`.
    named: HashSet<ProcessId>,
    names: Vec<(ProcessId, String)>,
    learned_any: bool,
}

impl Services {
    pub fn new(naming: Naming) -> Self {
        Self {
            naming,
            surroundings: HashMap::default(),
            resources: Recent::default(),
            renamed: Recent::default(),
            named: HashSet::default(),
            names: Vec::new(),
            learned_any: false,
        }
    }

    pub fn set_surroundings(&mut self, process: ProcessId, surroundings: Surroundings) {
        self.surroundings.insert(process, surroundings);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.surroundings.remove(&process);
        self.named.remove(&process);
    }

    pub fn rename(&mut self, naming: Naming) {
        self.naming = naming;
        self.renamed = Recent::default();
    }

    pub fn take_names(&mut self) -> impl Iterator<Item = (ProcessId, String)> {
        self.names.drain(..)
    }

    pub fn learn(&mut self, record: &record::Resource) {
        self.learned_any = true;
        let complete = record.complete != 0;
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

        let attributes: Vec<(String, String)> = read
            .chain(earlier.chain(defaults).cloned())
            .chain(last.map(|(key, value)| (key.into(), value.into())))
            .collect();
        let resource = Resource {
            attributes,
            pid: record.pid,
            vpid: record.vpid,
        };
        let resource = self.remember(key, resource, known);
        // A process may be excluded for this name, so it must be no stand-in.
        if complete && self.surroundings.contains_key(&key.0) && self.named.insert(key.0) {
            self.names
                .extend(service_name(&resource).map(|name| (key.0, name.into())));
        }
    }

    pub fn resource(&mut self, process: ProcessId, address: u64) -> Option<Arc<Resource>> {
        let own = self.own_resource(process, address)?;
        let Some(name) = &self.naming.service_name else {
            return Some(own);
        };
        let known = self.renamed.get((process, address));
        if let Some([_, renamed]) = known.filter(|[of, _]| Arc::ptr_eq(of, &own)) {
            return Some(renamed);
        }
        let mut renamed = Resource::clone(&own);
        for (_, value) in renamed
            .attributes
            .iter_mut()
            .filter(|(key, _)| key == SERVICE_NAME)
        {
            value.clone_from(name);
        }
        let (bytes, renamed) = (heap_bytes(&renamed), Arc::new(renamed));
        self.renamed
            .insert((process, address), [own, Arc::clone(&renamed)], bytes);
        Some(renamed)
    }

    fn own_resource(&mut self, process: ProcessId, address: u64) -> Option<Arc<Resource>> {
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
        let bytes = heap_bytes(&resource);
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

pub fn attribute(attribute: &Attribute) -> Option<(String, String)> {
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
