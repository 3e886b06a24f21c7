//! An ELF file as the loader would lay it out.

use std::fs::File;
use std::ops::Range;

use bytemuck::Pod;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, elf, pod};

use super::reader::Reader;
use super::{Refusal, Result};

const HEADERS: Refusal = Refusal::Malformed { part: "ELF header" };
const POINTER: Refusal = Refusal::Malformed {
    part: "metadata, which points outside the file,",
};
/// An executable has some tens of sections and segments.
const MOST_HEADERS: u16 = 1024;
/// The Go linker writes at least one of these into every executable.
const GO_SECTIONS: [&[u8]; 3] = [b".go.buildinfo", b".gopclntab", b".note.go.buildid"];

type Header64 = elf::FileHeader64<Endianness>;
/// An `Elf64_Rela`: the address to patch, the kind, and the addend.
type Relocation = [u64; 3];
const RELOCATION_SIZE: u64 = size_of::<Relocation>() as u64;

/// A virtual address as linked, before a position-independent executable is moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub u64);

impl std::ops::Add<u64> for Address {
    type Output = Self;

    /// Saturates, to an address that no segment holds.
    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

struct Section {
    /// Where its name starts among the sections' names.
    name: usize,
    bytes: Range<u64>,
}

struct Sections {
    names: Vec<u8>,
    all: Vec<Section>,
}

impl Sections {
    fn read<Elf: FileHeader<Endian = Endianness>>(reader: &Reader, header: &[u8]) -> Result<Self> {
        let (header, _) = pod::from_bytes::<Elf>(header).map_err(|()| HEADERS)?;
        let endian = header.endian().map_err(|_| HEADERS)?;
        let (offset, count) = (header.e_shoff(endian).into(), header.e_shnum(endian));
        let all: Vec<_> = headers::<Elf::SectionHeader>(reader, offset, count)?
            .iter()
            .map(|section| Section {
                name: section.sh_name(endian) as usize,
                bytes: span(section.file_range(endian).unwrap_or_default()),
            })
            .collect();
        let names = all.get(usize::from(header.e_shstrndx(endian)));
        let names = &names.ok_or(HEADERS)?.bytes;
        let names = reader.bytes(names.start, names.end - names.start)?;
        Ok(Self { names, all })
    }

    fn named(&self, name: &[u8]) -> Option<Range<u64>> {
        let section = self.all.iter().find(|section| {
            let rest = self.names.get(section.name..).unwrap_or_default();
            rest.strip_prefix(name).and_then(<[u8]>::first) == Some(&0)
        });
        section.map(|section| section.bytes.clone())
    }
}

struct Segment {
    address: Address,
    bytes: Range<u64>,
    executable: bool,
}

/// A Go executable for x86-64. Plain integers are file offsets.
pub struct Image<'f> {
    pub reader: Reader<'f>,
    pub entry: Address,
    sections: Sections,
    segments: Vec<Segment>,
}

impl<'f> Image<'f> {
    /// `None` unless `file` is an ELF file that Go's linker wrote; that takes three small reads.
    pub fn open(file: &'f File) -> Result<Option<Self>> {
        let reader = Reader::new(file);
        let opened = reader.value::<[u64; 8]>(0).and_then(|words| {
            let header = bytemuck::bytes_of(&words);
            let sections = match header.strip_prefix(&elf::ELFMAG) {
                Some([elf::ELFCLASS64, ..]) => Sections::read::<Header64>(&reader, header),
                Some(_) => Sections::read::<elf::FileHeader32<_>>(&reader, header),
                None => Err(HEADERS),
            };
            Ok((words, sections?))
        });
        let (words, sections) = match opened {
            Err(Refusal::Malformed { .. }) => return Ok(None),
            opened => opened?,
        };
        if !GO_SECTIONS
            .iter()
            .any(|name| sections.named(name).is_some())
        {
            return Ok(None);
        }

        let endian = Endianness::Little;
        let header = Header64::parse(bytemuck::bytes_of(&words)).ok();
        let header = header
            .filter(|header| header.is_little_endian())
            .filter(|header| header.e_machine(endian) == elf::EM_X86_64)
            .ok_or(Refusal::Architecture)?;
        let (offset, count) = (header.e_phoff(endian), header.e_phnum(endian));
        let segments = headers::<elf::ProgramHeader64<_>>(&reader, offset, count)?
            .iter()
            .filter(|segment| segment.p_type(endian) == elf::PT_LOAD)
            .map(|segment| Segment {
                address: Address(segment.p_vaddr(endian)),
                bytes: span(segment.file_range(endian)),
                executable: segment.p_flags(endian) & elf::PF_X != 0,
            })
            .collect();
        Ok(Some(Self {
            reader,
            entry: Address(header.e_entry(endian)),
            sections,
            segments,
        }))
    }

    pub fn section(&self, name: &str) -> Option<Range<u64>> {
        self.sections.named(name.as_bytes())
    }

    fn locate(&self, address: Address) -> Result<(&Segment, u64)> {
        let found = self.segments.iter().find_map(|segment| {
            let into = address.0.checked_sub(segment.address.0)?;
            let offset = segment.bytes.start.checked_add(into)?;
            segment.bytes.contains(&offset).then_some((segment, offset))
        });
        found.ok_or(POINTER)
    }

    /// The file's bytes from `address` on: `len` of them, or as many as its segment has left.
    pub fn extent(&self, address: Address, len: u64) -> Result<Range<u64>> {
        let (segment, offset) = self.locate(address)?;
        Ok(offset..offset.saturating_add(len).min(segment.bytes.end))
    }

    pub fn is_code(&self, address: Address) -> bool {
        matches!(self.locate(address), Ok((segment, _)) if segment.executable)
    }

    pub fn address_of(&self, offset: u64) -> Result<Address> {
        let mut segments = self.segments.iter();
        let segment = segments.find(|segment| segment.bytes.contains(&offset));
        let segment = segment.ok_or(POINTER)?;
        Ok(segment.address + (offset - segment.bytes.start))
    }

    pub fn bytes(&self, address: Address, at_most: u64) -> Result<Vec<u8>> {
        let extent = self.extent(address, at_most)?;
        self.reader.bytes(extent.start, extent.end - extent.start)
    }

    pub fn value<T: Pod>(&self, address: Address) -> Result<T> {
        self.reader.value(self.locate(address)?.1)
    }

    /// The pointer stored at `address`.
    ///
    /// Go's linker and GNU ld write it in place even where it is relocated. LLD leaves a zero, and
    /// sorts its relative relocations first and by address.
    pub fn pointer(&self, address: Address) -> Result<Address> {
        let in_place = self.value(address)?;
        if in_place != 0 {
            return Ok(Address(in_place));
        }
        let table = self.relocations();
        let mut left = 0..(table.end - table.start) / RELOCATION_SIZE;
        while !left.is_empty() {
            let middle = left.start.midpoint(left.end);
            match self.relative(table.start + middle * RELOCATION_SIZE)? {
                Some((patched, target)) if patched == address => return Ok(target),
                Some((patched, _)) if patched < address => left.start = middle + 1,
                _ => left.end = middle,
            }
        }
        Ok(Address(0))
    }

    /// Gives `visit` each address in `range` that holds a pointer to `target`, and then each that a
    /// relocation gives one, until it has an answer.
    pub fn find_pointer<T>(
        &self,
        range: Range<u64>,
        target: Address,
        mut visit: impl FnMut(Address) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let needle = [target.0.to_le_bytes()];
        let in_place = |_, offset| visit(self.address_of(offset)?);
        if let Some(answer) = self.reader.search(range, &needle, in_place)? {
            return Ok(Some(answer));
        }
        let table = self.relocations();
        self.reader.search(table.clone(), &needle, |_, offset| {
            let entry = offset - (offset - table.start) % RELOCATION_SIZE;
            match self.relative(entry)? {
                Some((patched, to)) if to == target => visit(patched),
                _ => Ok(None),
            }
        })
    }

    fn relocations(&self) -> Range<u64> {
        self.section(".rela.dyn").unwrap_or_default()
    }

    /// The address that the relocation at `offset` patches, and its target, if it is relative.
    fn relative(&self, offset: u64) -> Result<Option<(Address, Address)>> {
        let [patched, kind, target]: Relocation = self.reader.value(offset)?;
        let relative = kind == u64::from(elf::R_X86_64_RELATIVE);
        Ok(relative.then_some((Address(patched), Address(target))))
    }
}

fn span((start, len): (u64, u64)) -> Range<u64> {
    start..start.saturating_add(len)
}

fn headers<T: pod::Pod>(reader: &Reader, offset: u64, count: u16) -> Result<Vec<T>> {
    if count > MOST_HEADERS {
        return Err(HEADERS);
    }
    let bytes = reader.bytes(offset, u64::from(count) * size_of::<T>() as u64)?;
    let headers = pod::slice_from_all_bytes(&bytes).map_err(|()| HEADERS)?;
    Ok(headers.to_vec())
}
