//! Finds the resources of a running program's tracer providers, with no probe.
//!
//! A stripped program names none of its variables, but an interface value names its own type. So this looks through
//! the package variables for the global provider, and failing that for any provider or tracer of the SDK's.

use std::{fs::File, ops::Range};

use bytemuck::Zeroable;
use kernspan_common::{
    context::{
        Service,
        go::{Layout, Walker},
    },
    memory::Memory,
};

use super::{
    Result,
    elf::Image,
    module::Module,
    types::{self, Value},
};

const SDK_PACKAGE: &str = "go.opentelemetry.io/otel/sdk/trace";
const GLOBAL_PACKAGE: &str = "go.opentelemetry.io/otel/internal/global";
/// The most bytes of initialised variables, and of zeroed ones, that are searched. Programs have under one MiB.
const MOST_VARIABLES: u64 = 16 << 20;
/// `ITab.Type` in Go's `internal/abi/iface.go`; a copy of that type's hash follows it.
const ITAB_TYPE: u32 = 8;
const ITAB_HASH: u32 = 16;
/// Linux maps nothing below this by default, and nothing above the other.
const ADDRESSES: Range<u64> = 1 << 16..1 << 47;

/// Addresses in one executable, as linked.
pub struct Landmarks {
    entry: u64,
    variables: [Range<u64>; 2],
    /// The descriptors of `TracerProvider`, of `tracer`, and of the struct that holds the global provider.
    provider: u64,
    tracer: u64,
    holder: Option<u64>,
}

impl Landmarks {
    pub fn read(file: &File) -> Result<Option<Self>> {
        let Some(image) = Image::open(file)? else {
            return Ok(None);
        };
        let module = Module::find(&image)?;
        let find = |package, name| Value::find(&image, &module, package, name).map(Value::address);
        Ok(Some(Self {
            entry: image.entry.0,
            variables: module.variables(&image)?,
            provider: find(SDK_PACKAGE, "TracerProvider")?,
            tracer: find(SDK_PACKAGE, "tracer")?,
            holder: find(GLOBAL_PACKAGE, "tracerProviderHolder").ok(),
        }))
    }

    /// `entry` is the address at which the process started. What cannot be read whole is left out.
    pub fn services(&self, memory: &impl Memory, layout: &Layout, entry: u64) -> Vec<Service> {
        let search = Search {
            landmarks: self,
            memory,
            layout,
            shift: entry.wrapping_sub(self.entry),
        };
        let variables = search.variables();
        let mut providers = Vec::from_iter(variables.iter().find_map(|&word| search.global(word)));
        if providers.is_empty() {
            let pairs = variables.array_windows();
            providers.extend(pairs.filter_map(|&interface| search.provider_in(interface)));
        }
        providers.sort_unstable();
        providers.dedup();
        let read = |provider| {
            let mut service = Service::zeroed();
            let resource = memory.word(provider, layout.provider_resource).ok()?;
            let read = Walker { memory, layout }.service(resource, &mut service);
            read.ok().map(|()| service)
        };
        providers.into_iter().filter_map(read).collect()
    }
}

struct Search<'a, M> {
    landmarks: &'a Landmarks,
    memory: &'a M,
    layout: &'a Layout,
    /// How far the loader has moved the executable.
    shift: u64,
}

impl<M: Memory> Search<'_, M> {
    fn variables(&self) -> Vec<u64> {
        let read = |range: &Range<u64>| {
            let length = range.end.saturating_sub(range.start).min(MOST_VARIABLES);
            let mut words = vec![0u64; length as usize / 8];
            let start = range.start.wrapping_add(self.shift);
            let read = self
                .memory
                .read(start, bytemuck::cast_slice_mut(&mut words));
            read.map(|()| words).unwrap_or_default()
        };
        self.landmarks.variables.iter().flat_map(read).collect()
    }

    /// The SDK's provider, if `variable` is `globalTracer`: a pointer to an `atomic.Value` that has the holder.
    fn global(&self, variable: u64) -> Option<u64> {
        let wanted = self.landmarks.holder?.wrapping_add(self.shift);
        let [of, holder]: [u64; 2] = self.memory.at(pointer(variable)?, 0).ok()?;
        let holder = (of == wanted).then_some(holder)?;
        self.provider_in(self.memory.at(holder, 0).ok()?)
    }

    /// The provider, if these words are an interface that holds a `*TracerProvider` or a `*tracer`.
    fn provider_in(&self, [itab, value]: [u64; 2]) -> Option<u64> {
        let (memory, itab, value) = (self.memory, pointer(itab)?, pointer(value)?);
        let of = pointer(memory.word(itab, ITAB_TYPE).ok()?)?;
        let element = memory.word(of, types::ELEMENT as u32).ok()?;
        let provider = match element.wrapping_sub(self.shift) {
            linked if linked == self.landmarks.provider => value,
            linked if linked == self.landmarks.tracer => {
                memory.word(value, self.layout.tracer_provider).ok()?
            }
            _ => return None,
        };
        let hash: u32 = memory.at(of, types::HASH).ok()?;
        (memory.at(itab, ITAB_HASH) == Ok(hash)).then_some(provider)
    }
}

/// Saves a read for the many words that are plainly no pointer to a struct.
fn pointer(word: u64) -> Option<u64> {
    (ADDRESSES.contains(&word) && word.is_multiple_of(8)).then_some(word)
}
