//! Finds functions by name in the pclntab.

use std::ops::Range;

use super::code;
use super::elf::{Address, Image};
use super::module::Module;
use super::{Refusal, Result};

const MALFORMED: Refusal = Refusal::Malformed {
    part: "function table",
};
/// More than any prologue.
const CODE_READ: u64 = 128;
/// An assembly function shares its name with the wrapper that Go code calls it through.
const MOST_NAMESAKES: usize = 4;
/// The most functions that are found by a prefix, which bounds memory.
const MOST_MATCHES: usize = 1 << 18;

#[derive(Clone, Copy)]
pub struct Function {
    name: &'static str,
    entry: Address,
    len: u64,
}

impl Function {
    /// The address at which to probe it.
    pub fn probe_address(self, image: &Image) -> Result<Address> {
        Ok(self.entry + self.decode(image, code::probe_site)?)
    }

    /// The file offset of that.
    pub fn probe_site(self, image: &Image) -> Result<u64> {
        Ok(image.extent(self.probe_address(image)?, 1)?.start)
    }

    pub fn code(self) -> Range<u64> {
        self.entry.0..(self.entry + self.len).0
    }

    /// The address of the first global slice that it uses.
    pub fn first_slice(self, image: &Image) -> Result<Address> {
        Ok(self.entry + self.decode(image, code::first_slice)?)
    }

    /// Where it finds `g`, from the thread pointer.
    pub fn tls_g(self, image: &Image) -> Result<i32> {
        self.decode(image, code::tls_g)
    }

    fn decode<T>(self, image: &Image, decode: fn(&[u8]) -> Option<T>) -> Result<T> {
        if !image.is_code(self.entry) {
            return Err(MALFORMED);
        }
        let code = image.bytes(self.entry, self.len.min(CODE_READ))?;
        let function = self.name;
        decode(&code).ok_or(Refusal::UnknownCode { function })
    }
}

/// The first function of each name, in one pass over the names and one over the records.
pub fn find<const N: usize>(
    image: &Image,
    module: &Module,
    names: [&'static str; N],
) -> Result<[Option<Function>; N]> {
    let needles = names.map(|name| format!("\0{name}\0"));
    let mut wanted = Vec::new();
    let all_names = module.function_names.clone();
    image.reader.search(all_names, &needles, |which, offset| {
        wanted.push((offset + 1 - module.function_names.start, which));
        match wanted.len() > N * MOST_NAMESAKES {
            true => Err(MALFORMED),
            false => Ok(None::<()>),
        }
    })?;

    let mut found = [None; N];
    each_function(image, module, |name, code| {
        if let Some(&(_, which)) = wanted.iter().find(|(at, _)| *at == u64::from(name)) {
            wanted.retain(|&(_, other)| other != which);
            found[which] = Some(Function {
                name: names[which],
                entry: module.text + u64::from(code.start),
                len: u64::from(code.end - code.start),
            });
        }
        !wanted.is_empty()
    })?;
    Ok(found)
}

/// The stretches of code whose functions' names start with one of `prefixes`.
pub fn stretches(image: &Image, module: &Module, prefixes: &[String]) -> Result<Vec<Range<u64>>> {
    let needles: Vec<_> = prefixes
        .iter()
        .map(|prefix| format!("\0{prefix}"))
        .collect();
    let mut wanted = Vec::new();
    image
        .reader
        .search(module.function_names.clone(), &needles, |_, offset| {
            wanted.push((offset + 1 - module.function_names.start) as u32);
            Ok((wanted.len() == MOST_MATCHES).then_some(()))
        })?;
    wanted.sort_unstable();

    let mut stretches: Vec<Range<u64>> = Vec::new();
    each_function(image, module, |name, code| {
        if wanted.binary_search(&name).is_ok() {
            let [start, end] = [code.start, code.end].map(|at| (module.text + u64::from(at)).0);
            match stretches.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => stretches.push(start..end),
            }
        }
        stretches.len() < MOST_MATCHES
    })?;
    Ok(stretches)
}

/// Gives `visit` the offset of each function's name and the place of its code, by address, while it returns true.
fn each_function(
    image: &Image,
    module: &Module,
    mut visit: impl FnMut(u32, Range<u32>) -> bool,
) -> Result<()> {
    let mut index = image.reader.window(module.function_table.clone());
    let mut records = image.reader.window(module.function_table.clone());
    for position in 0..u64::from(module.function_count) {
        // The index has one row more than there are functions: the end of the last.
        let [entry, record, end]: [u32; 3] = index.value(position * 8)?.ok_or(MALFORMED)?;
        let [same_entry, name]: [u32; 2] = records.value(record.into())?.ok_or(MALFORMED)?;
        if same_entry != entry || end < entry {
            return Err(MALFORMED);
        }
        if !visit(name, entry..end) {
            break;
        }
    }
    Ok(())
}
