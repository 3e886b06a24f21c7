//! Looks for the SDK among a running interpreter's modules, with the walker that the kernel uses. Tracing does not
//! wait for this: it serves `doctor` and the warning about a process with no SDK.

use kernspan_common::{
    context::python::{Dict, Walker},
    memory::Memory,
};

use super::{Interpreter, Refusal};
use crate::runtime::memory::ProcessMemory;

/// `_Py_DebugOffsets.runtime_state.interpreters_head`, at the start of `_PyRuntime`.
const DEBUG_INTERPRETERS: u32 = 40;
/// `PyModuleObject.md_dict`.
const MODULE_DICT: u32 = 16;
/// `sys.modules` is held within this many words of the interpreter's start, at a place that patch releases move.
const INTERPRETER_WORDS: u32 = 2048;
const ENTRY_LIMIT: u64 = 100_000;

struct Modules<'a>(Walker<'a, ProcessMemory>);

impl Interpreter {
    /// The version of the SDK that the process has imported, if it says.
    pub fn sdk_version(&self) -> Result<Option<String>, Refusal> {
        let reader = Modules(Walker {
            memory: &ProcessMemory(self.pid),
            layout: &self.release.layout,
        });
        let modules = reader.find(self).ok_or(Refusal::Unreadable)?;
        reader
            .get(&modules, "opentelemetry.sdk.trace")
            .ok_or(Refusal::NoSdk)?;
        let version = reader.get(&modules, "opentelemetry.sdk.version");
        Ok(version.and_then(|module| {
            let globals = reader
                .0
                .dict(reader.0.memory.word(module, MODULE_DICT).ok()?)
                .ok()?;
            reader.short_text(reader.get(&globals, "__version__")?)
        }))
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

impl Interpreter {
    /// The version of uvloop and its class of streams, if the process has imported it and the SDK.
    pub(super) fn uvloop(&self) -> Option<(String, Option<u64>)> {
        let reader = Modules(Walker {
            memory: &ProcessMemory(self.pid),
            layout: &self.release.layout,
        });
        let modules = reader.find(self)?;
        let global = |module, name| {
            let globals = reader
                .0
                .memory
                .word(reader.get(&modules, module)?, MODULE_DICT)
                .ok()?;
            reader.get(&reader.0.dict(globals).ok()?, name)
        };
        reader.get(&modules, "opentelemetry.sdk.trace")?;
        Some((
            reader.short_text(global("uvloop._version", "__version__")?)?,
            global("uvloop.loop", "UVStream"),
        ))
    }
}
