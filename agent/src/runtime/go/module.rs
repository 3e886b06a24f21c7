//! Finds the runtime's `moduledata`, which says where the code, its tables and the types are.
//!
//! The layouts are those of `pcHeader` and `moduledata` in Go's `runtime/symtab.go`. Only the part
//! that has not moved since Go 1.20 is read, and each is checked against the other.

use std::ops::Range;

use super::elf::{Address, Image};
use super::{Refusal, Result};

const MAGIC: u32 = 0xffff_fff1;
/// Those of Go 1.2, 1.16 and 1.18.
const OLD_MAGICS: [u32; 3] = [0xffff_fffb, 0xffff_fffa, 0xffff_fff0];
/// The magic, two zeros, the instruction quantum and the size of a pointer.
const HEADER_START: [u8; 8] = [0xf1, 0xff, 0xff, 0xff, 0, 0, 1, 8];

// Offsets in `moduledata`.
const FUNCNAMETAB: u64 = 8;
const PCLNTABLE: u64 = 104;
const MINPC: u64 = 160;
const MAXPC: u64 = 168;
const TEXT: u64 = 176;
/// `data` and `bss`, each followed by its end.
const VARIABLES: [u64; 2] = [208, 224];
const TYPES: u64 = 296;

const MALFORMED: Refusal = Refusal::Malformed {
    part: "module data",
};

pub struct Module {
    address: Address,
    /// What functions' entries are measured from.
    pub text: Address,
    /// What types' names are measured from.
    pub types: Address,
    pub function_count: u32,
    /// In the file: the names of functions, each ended by a zero.
    pub function_names: Range<u64>,
    /// In the file: an index of functions by address, then a record for each.
    pub function_table: Range<u64>,
}

impl Module {
    pub fn find(image: &Image) -> Result<Self> {
        let own_section = image.section(".gopclntab");
        let found = match own_section.or_else(|| image.section(".data.rel.ro.gopclntab")) {
            Some(section) => match image.reader.value(section.start)? {
                MAGIC => Self::with_header(image, section.start)?,
                magic if OLD_MAGICS.contains(&magic) => return Err(Refusal::OldGo),
                magic => return Err(Refusal::UnknownFormat { magic }),
            },
            // Before Go 1.26, a C linker merges a position-independent pclntab into this section.
            None => {
                let merged = image.section(".data.rel.ro").unwrap_or_default();
                let with_header = |_, offset| Self::with_header(image, offset);
                image.reader.search(merged, &[HEADER_START], with_header)?
            }
        };
        found.ok_or(MALFORMED)
    }

    /// The addresses of the package variables that can hold pointers: the initialised ones, and the zeroed.
    pub fn variables(&self, image: &Image) -> Result<[Range<u64>; 2]> {
        let address = |field| image.pointer(self.address + field).map(|address| address.0);
        let [data, bss] = VARIABLES;
        Ok([
            address(data)?..address(data + 8)?,
            address(bss)?..address(bss + 8)?,
        ])
    }

    /// The module whose first field points to the pclntab at the file offset `header`.
    fn with_header(image: &Image, header: u64) -> Result<Option<Self>> {
        let header = image.address_of(header)?;
        // It has had a section of its own since Go 1.26.
        let data = image.section(".go.module");
        let data = data.or_else(|| image.section(".noptrdata"));
        image.find_pointer(data.ok_or(MALFORMED)?, header, |module| {
            Self::at(image, module, header)
        })
    }

    fn at(image: &Image, module: Address, header: Address) -> Result<Option<Self>> {
        let [_, count, _, _, names, _, _, _, table]: [u64; 9] = image.value(header)?;
        let (names, table) = (header + names, header + table);
        let pointer = |field| image.pointer(module + field);
        if pointer(FUNCNAMETAB)? != names || pointer(PCLNTABLE)? != table {
            return Ok(None);
        }

        // The runtime makes this check too. A wrong `text` would put probes inside instructions.
        let function_count = u32::try_from(count).map_err(|_| MALFORMED)?;
        let text = pointer(TEXT)?;
        let entry = |index| Ok(text + u64::from(image.value::<u32>(table + index * 8)?));
        if pointer(MINPC)? != entry(0)? || pointer(MAXPC)? != entry(count)? {
            return Err(MALFORMED);
        }

        let slice = |start, field| image.extent(start, image.value(module + field + 8)?);
        Ok(Some(Self {
            address: module,
            text,
            types: pointer(TYPES)?,
            function_count,
            function_names: slice(names, FUNCNAMETAB)?,
            function_table: slice(table, PCLNTABLE)?,
        }))
    }
}
