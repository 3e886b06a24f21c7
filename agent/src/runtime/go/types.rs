//! Reads the runtime's type descriptors, as Go's `internal/abi/type.go` lays them out.

use super::elf::{Address, Image};
use super::module::Module;
use super::reader::counted;
use super::{Refusal, Result};

// Offsets in every descriptor.
const SIZE: u64 = 0;
pub const HASH: u32 = 16;
const KIND: u64 = 23;
const NAME: u64 = 40;
// Offsets in the descriptors of one kind.
pub const ELEMENT: u64 = 48;
pub const ARRAY_LEN: u32 = 64;
const INTERFACE_METHOD_COUNT: u64 = 64;
const STRUCT_PACKAGE: u64 = 48;
const STRUCT_FIELDS: u64 = 56;
const STRUCT_FIELD_COUNT: u64 = 64;
// A struct's field, which starts with a pointer to its name.
const FIELD_SIZE: u64 = 24;
const FIELD_TYPE: u64 = 8;
const FIELD_OFFSET: u64 = 16;

/// Before Go 1.26 the kind's byte holds flags too.
const KIND_MASK: u8 = 0x1f;
const MOST_FIELDS: u64 = 512;
const LONGEST_NAME: u64 = 128;

const MALFORMED: Refusal = Refusal::Malformed { part: "type data" };

/// The values of `reflect.Kind`.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Bool = 1,
    Int = 2,
    Uint8 = 8,
    Uint64 = 11,
    Uintptr = 12,
    Array = 17,
    Interface = 20,
    Pointer = 22,
    Slice = 23,
    String = 24,
    Struct = 25,
}

/// A type, and how it was reached.
pub struct Value<'i> {
    image: &'i Image<'i>,
    descriptor: Address,
    /// From the start of the outermost struct that holds it with no pointer between.
    offset: u32,
    /// For messages: `runtime.g.m.curg`.
    path: String,
}

impl<'i> Value<'i> {
    /// The struct `name` of the package with the import path `package`.
    ///
    /// The runtime's own index of types changes between releases, so this searches for the name and
    /// then for the descriptor that refers to it.
    pub fn find(image: &'i Image, module: &Module, package: &str, name: &str) -> Result<Self> {
        let path = format!("{}.{name}", package.rsplit('/').next().unwrap_or(package));
        // A type shares the name of the pointer to it. The name follows its flags and its length.
        let spelled = [&[path.len() as u8 + 1, b'*'], path.as_bytes()].concat();
        let types = image.extent(module.types, u32::MAX.into())?;
        let reader = &image.reader;
        let found = reader.search(types.clone(), &[spelled], |_, at| {
            let reference = ((at - types.start) as u32).wrapping_sub(1).to_le_bytes();
            reader.search(types.clone(), &[reference], |_, at| {
                let Some(into) = (at - types.start).checked_sub(NAME) else {
                    return Ok(None);
                };
                let candidate = Self {
                    image,
                    descriptor: module.types + into,
                    offset: 0,
                    path: path.clone(),
                };
                let aligned = candidate.descriptor.0.is_multiple_of(8);
                Ok((aligned && candidate.is_struct_of(package)?).then_some(candidate))
            })
        })?;
        found.ok_or_else(|| missing(format!("the type {path}")))
    }

    /// That of its descriptor, as linked.
    pub fn address(self) -> u64 {
        self.descriptor.0
    }

    fn is_struct_of(&self, package: &str) -> Result<bool> {
        if !self.is(Kind::Struct)? {
            return Ok(false);
        }
        // Other data may look like a descriptor up to here, and then points nowhere.
        let name = self.image.pointer(self.descriptor + STRUCT_PACKAGE)?;
        Ok(self.image.extent(name, 1).is_ok() && self.spells(name, package)?)
    }

    fn spells(&self, name: Address, text: &str) -> Result<bool> {
        let bytes = self.image.bytes(name, LONGEST_NAME)?;
        let mut after_flags = bytes.get(1..).unwrap_or_default();
        Ok(counted(&mut after_flags) == Some(text.as_bytes()))
    }

    fn word(&self, at: u64) -> Result<u64> {
        self.image.value(self.descriptor + at)
    }

    fn is(&self, kind: Kind) -> Result<bool> {
        Ok(self.image.value::<u8>(self.descriptor + KIND)? & KIND_MASK == kind as u8)
    }

    fn require(&self, holds: bool, shape: std::fmt::Arguments) -> Result<()> {
        match holds {
            true => Ok(()),
            false => Err(missing(format!("a {} that is {shape}", self.path))),
        }
    }

    fn require_kind(&self, kind: Kind) -> Result<()> {
        self.require(self.is(kind)?, format_args!("of kind {kind:?}"))
    }

    pub fn size(&self) -> Result<u32> {
        u32::try_from(self.word(SIZE)?).map_err(|_| MALFORMED)
    }

    pub fn field(&self, name: &str) -> Result<Self> {
        self.require_kind(Kind::Struct)?;
        let path = format!("{}.{name}", self.path);
        let fields = self.image.pointer(self.descriptor + STRUCT_FIELDS)?;
        for index in 0..self.word(STRUCT_FIELD_COUNT)?.min(MOST_FIELDS) {
            let field = fields + index * FIELD_SIZE;
            if !self.spells(self.image.pointer(field)?, name)? {
                continue;
            }
            let within: u64 = self.image.value(field + FIELD_OFFSET)?;
            let offset = within.saturating_add(self.offset.into());
            let value = Self {
                image: self.image,
                descriptor: self.image.pointer(field + FIELD_TYPE)?,
                offset: u32::try_from(offset).map_err(|_| MALFORMED)?,
                path,
            };
            let fits = within + u64::from(value.size()?) <= u64::from(self.size()?);
            return fits.then_some(value).ok_or(MALFORMED);
        }
        Err(missing(format!("the field {path}")))
    }

    /// What this pointer or slice refers to.
    pub fn element(&self, kind: Kind) -> Result<Self> {
        self.require_kind(kind)?;
        Ok(Self {
            image: self.image,
            descriptor: self.image.pointer(self.descriptor + ELEMENT)?,
            offset: 0,
            path: self.path.clone(),
        })
    }

    /// The same type, with its fields measured from its own start.
    pub fn alone(self) -> Self {
        Self { offset: 0, ..self }
    }

    /// Its offset, provided that it is of `kind`, which for most kinds settles the size.
    pub fn offset_as(&self, kind: Kind) -> Result<u32> {
        self.require_kind(kind)?;
        Ok(self.offset)
    }

    /// Its offset, provided that it has this size: the runtime wraps its atomic words in structs.
    pub fn offset_as_word(&self, size: u32) -> Result<u32> {
        self.require(self.size()? == size, format_args!("{size} bytes long"))?;
        Ok(self.offset)
    }

    /// Its offset, provided that it is a `[len]byte`. This also proves `ARRAY_LEN`.
    pub fn offset_as_bytes(&self, len: u32) -> Result<u32> {
        let holds = self.size()? == len && self.word(ARRAY_LEN.into())? == u64::from(len);
        self.require(holds, format_args!("{len} bytes long"))?;
        self.offset_as(Kind::Array)
    }

    /// Its offset, provided that it is an `any`: only then is its first word a type's descriptor.
    pub fn offset_as_any(&self) -> Result<u32> {
        let holds = self.word(INTERFACE_METHOD_COUNT)? == 0;
        self.require(holds, format_args!("an empty interface"))?;
        self.offset_as(Kind::Interface)
    }

    /// Its offset, provided that it has the type of `other`.
    pub fn offset_like(&self, other: &Self) -> Result<u32> {
        let holds = self.descriptor == other.descriptor;
        self.require(holds, format_args!("of the type of {}", other.path))?;
        Ok(self.offset)
    }
}

fn missing(what: String) -> Refusal {
    Refusal::Missing { what }
}
