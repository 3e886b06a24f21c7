//! Looks for the SDK among a running interpreter's modules, with the walker that the kernel uses. Tracing does not
//! wait for this: it serves `ps`, `doctor`, the choice of probes, and the warning about a process with no SDK.

use bytemuck::Zeroable;
use kernspan_common::{
    context::{
        Service,
        python::{Dict, Walker},
    },
    memory::Memory,
};

use super::{Interpreter, Refusal};
use crate::runtime::{Sdk, memory::ProcessMemory};

const SDK_MODULE: &str = "opentelemetry.sdk.trace";
/// `_Py_DebugOffsets.runtime_state.interpreters_head`, at the start of `_PyRuntime`.
const DEBUG_INTERPRETERS: u32 = 40;
/// `PyModuleObject.md_dict`.
const MODULE_DICT: u32 = 16;
/// `sys.modules` is held within this many words of the interpreter's start, at a place that patch releases move.
const INTERPRETER_WORDS: u32 = 2048;
const ENTRY_LIMIT: u64 = 100_000;
/// The most global variables, of all modules together, that are searched for a provider.
const GLOBALS_LIMIT: usize = 500_000;

struct Modules<'a>(Walker<'a, ProcessMemory>);

impl Interpreter {
    /// The version of the SDK that the process has imported, if it says.
    pub fn sdk_version(&self) -> Result<Option<String>, Refusal> {
        self.with_sdk(|reader, modules| reader.sdk_version(modules))
    }

    pub fn sdk(&self) -> Result<Sdk, Refusal> {
        self.with_sdk(|reader, modules| Sdk {
            version: reader.sdk_version(modules),
            services: reader.services(modules),
        })
    }

    /// The version of uvloop and its class of streams, if the process has imported it and the SDK.
    pub(super) fn uvloop(&self) -> Option<(String, Option<u64>)> {
        let found = self.with_sdk(|reader, modules| {
            let version =
                reader.short_text(reader.global(modules, "uvloop._version", "__version__")?)?;
            Some((version, reader.global(modules, "uvloop.loop", "UVStream")))
        });
        found.ok()?
    }

    fn with_sdk<T>(&self, read: impl FnOnce(&Modules, &Dict) -> T) -> Result<T, Refusal> {
        let reader = Modules(Walker {
            memory: &ProcessMemory(self.pid),
            layout: &self.release.layout,
        });
        let modules = reader.find(self).ok_or(Refusal::Unreadable)?;
        reader.get(&modules, SDK_MODULE).ok_or(Refusal::NoSdk)?;
        Ok(read(&reader, &modules))
    }
}

impl Modules<'_> {
    /// The dict whose first two keys are the modules that every interpreter makes first.
    fn find(&self, interpreter: &Interpreter) -> Option<Dict> {
        let memory = self.0.memory;
        let head = interpreter
            .release
            .interpreters
            .or_else(|| memory.at(interpreter.runtime, DEBUG_INTERPRETERS).ok())?;
        let state = memory.word(interpreter.runtime, head).ok()?;
        let words = (0..INTERPRETER_WORDS).map_while(|index| memory.word(state, 8 * index).ok());
        words
            .filter(|&word| word != 0)
            .filter_map(|word| self.0.dict(word).ok())
            .find(|dict| self.key_is(dict, 0, "sys") && self.key_is(dict, 1, "builtins"))
    }

    fn sdk_version(&self, modules: &Dict) -> Option<String> {
        self.short_text(self.global(modules, "opentelemetry.sdk.version", "__version__")?)
    }

    /// Those of the global provider, and failing that of the SDK's providers and tracers in any module's globals.
    /// What cannot be read whole is left out.
    fn services(&self, modules: &Dict) -> Vec<Service> {
        let global = self.global(modules, "opentelemetry.trace", "_TRACER_PROVIDER");
        let resource = global.and_then(|provider| self.0.resource_of_provider(provider).ok());
        let mut resources =
            resource.map_or_else(|| self.held_resources(modules), |only| vec![only]);
        resources.sort_unstable();
        resources.dedup();
        let read = |resource| {
            let mut service = Service::zeroed();
            let read = self.0.service(resource, &mut service);
            read.ok().map(|()| service)
        };
        resources.into_iter().filter_map(read).collect()
    }

    fn held_resources(&self, modules: &Dict) -> Vec<u64> {
        let [provider, tracer] =
            ["TracerProvider", "Tracer"].map(|class| self.global(modules, SDK_MODULE, class));
        let globals = self
            .values(*modules)
            .filter_map(|module| self.globals(module));
        let objects = globals.flat_map(|globals| self.values(globals));
        let resource = |object| match self.0.class(object).ok()? {
            class if Some(class) == provider => self.0.resource_of_provider(object).ok(),
            class if Some(class) == tracer => self.0.resource_of_tracer(object).ok(),
            _ => None,
        };
        objects.take(GLOBALS_LIMIT).filter_map(resource).collect()
    }

    fn global(&self, modules: &Dict, module: &str, name: &str) -> Option<u64> {
        self.get(&self.globals(self.get(modules, module)?)?, name)
    }

    fn globals(&self, module: u64) -> Option<Dict> {
        let globals = self.0.memory.word(module, MODULE_DICT).ok()?;
        self.0.dict(globals).ok()
    }

    fn values(&self, dict: Dict) -> impl Iterator<Item = u64> {
        (0..dict.count.min(ENTRY_LIMIT)).map_while(move |index| self.0.value(&dict, index).ok())
    }

    fn get(&self, dict: &Dict, key: &str) -> Option<u64> {
        let index =
            (0..dict.count.min(ENTRY_LIMIT)).find(|&index| self.key_is(dict, index, key))?;
        self.0.value(dict, index).ok()
    }

    fn key_is(&self, dict: &Dict, index: u64, wanted: &str) -> bool {
        self.0
            .key(dict, index)
            .ok()
            .and_then(|key| self.short_text(key))
            .is_some_and(|key| key == wanted)
    }

    fn short_text(&self, object: u64) -> Option<String> {
        let text = self
            .0
            .text(object)
            .ok()?
            .filter(|text| text.width == 1 && text.length <= 64)?;
        let mut bytes = vec![0; text.length as usize];
        self.0.memory.read(text.address, &mut bytes).ok()?;
        String::from_utf8(bytes).ok()
    }
}
