//! The dynamic symbols of an untrusted ELF file, or what is wrong with the file.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use object::{
    LittleEndian, elf, pod,
    read::elf::{ProgramHeader, SectionHeader, Sym},
};

use super::Refusal;

/// An executable has some tens of sections and segments.
const MOST_HEADERS: u16 = 1024;
/// The largest table of dynamic symbols, or of their names, that is read.
const TABLE_LIMIT: u64 = 8 << 20;
/// Longer names are cut to this.
const LONGEST_NAME: usize = 32;

const LE: LittleEndian = LittleEndian;
type Section = elf::SectionHeader64<LittleEndian>;
type Segment = elf::ProgramHeader64<LittleEndian>;

/// Why a file does not show which runtime it holds. The kernel runs much that cannot be inspected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("is not an ELF file; install a sound copy")]
    NotElf,
    #[error("is truncated: it is shorter than its headers say; install a whole copy")]
    Truncated,
    #[error("has no section headers; build it with no packer (UPX) or sstrip")]
    NoSections,
    #[error("is too large to inspect: over 1,024 sections, or 8 MiB of dynamic symbols")]
    TooLarge,
    #[error("has ELF headers that contradict each other; install a sound copy")]
    Malformed,
}

impl Flaw {
    /// What is wrong with a program that is about to be run, unless it is a script. As a shell does, this takes any
    /// file whose first line has no zero byte for one.
    pub fn of_program(path: &Path) -> Option<Self> {
        let (file, mut start) = (File::open(path).ok()?, [0; 256]);
        let length = file.read_at(&mut start, 0).ok()?;
        let first_line = start[..length].split(|&byte| byte == b'\n').next()?;
        match Elf::open(&file) {
            Err(Refusal::Flawed(flaw)) if first_line.contains(&0) => Some(flaw),
            _ => None,
        }
    }
}

pub struct Elf<'f> {
    file: &'f File,
    length: u64,
    sections: Vec<Section>,
    loaded: Vec<Segment>,
}

impl<'f> Elf<'f> {
    /// `None` for a sound file that is not for x86-64.
    pub fn open(file: &'f File) -> Result<Option<Self>, Refusal> {
        let mut this = Self {
            file,
            length: file.metadata()?.len(),
            sections: Vec::new(),
            loaded: Vec::new(),
        };
        if this.table::<u8>(0, this.length.min(4))? != elf::ELFMAG {
            return Err(Flaw::NotElf.into());
        }
        let header = this.table::<elf::FileHeader64<LittleEndian>>(0, 1)?;
        let Some(header) = header.first().filter(|header| {
            header.e_ident.class == elf::ELFCLASS64 && header.e_machine.get(LE) == elf::EM_X86_64
        }) else {
            return Ok(None);
        };
        let (sections, segments) = (header.e_shnum.get(LE), header.e_phnum.get(LE));
        if sections == 0 {
            return Err(Flaw::NoSections.into());
        }
        if sections.max(segments) > MOST_HEADERS {
            return Err(Flaw::TooLarge.into());
        }
        this.sections = this.table(header.e_shoff.get(LE), sections.into())?;
        this.loaded = this.table(header.e_phoff.get(LE), segments.into())?;
        (this.loaded).retain(|segment| segment.p_type(LE) == elf::PT_LOAD);
        for section in &this.sections {
            let (offset, size) = section.file_range(LE).unwrap_or_default();
            this.check_holds(offset, size)?;
        }
        Ok(Some(this))
    }

    /// Gives `visit` the name and the address, as linked, of each symbol that the file exports.
    pub fn exports(&self, mut visit: impl FnMut(&[u8], u64)) -> Result<(), Refusal> {
        let is_symbols = |section: &&Section| section.sh_type(LE) == elf::SHT_DYNSYM;
        let Some(symbols) = self.sections.iter().find(is_symbols) else {
            return Ok(());
        };
        let names = self.sections.get(symbols.sh_link(LE) as usize);
        let names: Vec<u8> = self.contents(names.ok_or(Flaw::Malformed)?)?;
        let symbols: Vec<elf::Sym64<LittleEndian>> = self.contents(symbols)?;
        for symbol in symbols.iter().filter(|symbol| !symbol.is_undefined(LE)) {
            let name = names.get(symbol.st_name(LE) as usize..);
            let name = name.ok_or(Flaw::Malformed)?;
            let name = name.get(..LONGEST_NAME).unwrap_or(name);
            let end = memchr::memchr(0, name).unwrap_or(name.len());
            visit(&name[..end], symbol.st_value(LE));
        }
        Ok(())
    }

    /// The address, as linked, of the file's first byte.
    pub fn start(&self) -> Result<u64, Flaw> {
        let first = self.loaded.first().ok_or(Flaw::Malformed)?;
        Ok(first.p_vaddr(LE).wrapping_sub(first.p_offset(LE)))
    }

    /// The constant at `address`.
    pub fn u32_at(&self, address: u64) -> Result<u32, Refusal> {
        let offset = self.loaded.iter().find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr(LE))?;
            let offset = segment.p_offset(LE).checked_add(within)?;
            (within < segment.p_filesz(LE)).then_some(offset)
        });
        let value = self.table::<object::U32<_>>(offset.ok_or(Flaw::Malformed)?, 1)?;
        Ok(value.first().ok_or(Flaw::Malformed)?.get(LE))
    }

    fn contents<T: pod::Pod>(&self, section: &Section) -> Result<Vec<T>, Refusal> {
        match section.sh_size(LE) {
            size @ ..=TABLE_LIMIT => {
                self.table(section.sh_offset(LE), size / size_of::<T>() as u64)
            }
            _ => Err(Flaw::TooLarge.into()),
        }
    }

    /// Callers bound `count`.
    fn table<T: pod::Pod>(&self, offset: u64, count: u64) -> Result<Vec<T>, Refusal> {
        let size = count * size_of::<T>() as u64;
        self.check_holds(offset, size)?;
        // Words, for their alignment.
        let mut words = vec![0u64; size.div_ceil(8) as usize];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..size as usize];
        self.file.read_exact_at(bytes, offset)?;
        let table = pod::slice_from_all_bytes(bytes).map_err(|()| Flaw::Malformed)?;
        Ok(table.to_vec())
    }

    fn check_holds(&self, offset: u64, size: u64) -> Result<(), Flaw> {
        let holds = offset.saturating_add(size) <= self.length;
        holds.then_some(()).ok_or(Flaw::Truncated)
    }
}
