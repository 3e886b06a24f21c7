//! Finds functions by name in the pclntab.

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

#[derive(Clone, Copy)]
pub struct Function {
    name: &'static str,
    entry: Address,
    len: u64,
}

impl Function {
    /// The file offset at which to probe it.
    pub fn probe_site(self, image: &Image) -> Result<u64> {
        let into = self.decode(image, code::probe_site)?;
        Ok(image.extent(self.entry + into, 1)?.start)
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
    let mut index = image.reader.window(module.function_table.clone());
    let mut records = image.reader.window(module.function_table.clone());
    for position in 0..u64::from(module.function_count) {
        if wanted.is_empty() {
            break;
        }
        // The index has one row more than there are functions: the end of the last.
        let [entry, record, end]: [u32; 3] = index.value(position * 8)?.ok_or(MALFORMED)?;
        let [same_entry, name]: [u32; 2] = records.value(record.into())?.ok_or(MALFORMED)?;
        if same_entry != entry || end < entry {
            return Err(MALFORMED);
        }
        if let Some(&(_, which)) = wanted.iter().find(|(at, _)| *at == u64::from(name)) {
            wanted.retain(|&(_, other)| other != which);
            found[which] = Some(Function {
                name: names[which],
                entry: module.text + u64::from(entry),
                len: u64::from(end - entry),
            });
        }
    }
    Ok(found)
}
