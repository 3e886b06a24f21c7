//! CPython's basic objects: text, integers, dicts and instances.
//!
//! The constants here are the same in the 64-bit headers of every supported release.

use bytemuck::{Pod, Zeroable};

use super::{Instances, Layout};
use crate::{
    context::{Miss, service::Text},
    memory::{Memory, Prefix},
};

const OB_TYPE: u32 = 8;
/// `sizeof(PyObject)`: where the length of a text and the size of an integer are, too.
const OBJECT_HEAD: u32 = 16;
const TP_NAME: u32 = 24;
const TP_BASICSIZE: u32 = 32;
const TP_FLAGS: u32 = 168;
const TP_DICTOFFSET: u32 = 288;
const TPFLAGS_UNICODE_SUBCLASS: u64 = 1 << 28;
const UNICODE_STATE: u32 = 32;
const LONG_DIGITS: u32 = 24;
/// `ma_keys`, which `ma_values` follows.
const DICT_KEYS: u32 = 32;

/// The most attributes of an instance that are searched.
const ATTRIBUTE_LIMIT: u64 = 128;

/// Reads the objects of one process.
pub struct Walker<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

/// The entries of a dict, or the attributes of an instance, in the order of insertion.
#[derive(Clone, Copy)]
pub struct Dict {
    pub count: u64,
    first_key: u64,
    entry_size: u64,
    /// The values, if they are kept apart from keys that a class's instances share; else 0.
    values: u64,
}

/// An identifier of at most 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Name {
    length: u64,
    text: Prefix,
}

impl Name {
    pub const fn of(name: &str) -> Self {
        assert!(name.len() <= 16);
        Self {
            length: name.len() as u64,
            text: Prefix::of(name),
        }
    }
}

/// Where an attribute was last found, and the interned string that names it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Hint {
    index: u64,
    key: u64,
}

pub(super) struct Integer {
    pub high: u64,
    pub low: u64,
}

impl<M: Memory> Walker<'_, M> {
    #[inline(always)]
    pub fn class(&self, object: u64) -> Result<u64, Miss> {
        self.memory.word(object, OB_TYPE)
    }

    /// Tells `None` from a number by its size: its class's name is in a page that may not be mapped yet.
    #[inline(always)]
    pub(super) fn is_none(&self, none_or_number: u64) -> Result<bool, Miss> {
        Ok(self
            .memory
            .word(self.class(none_or_number)?, TP_BASICSIZE)?
            == OBJECT_HEAD.into())
    }

    /// Whether the class's name starts with `name`.
    #[inline(always)]
    pub(super) fn class_is(&self, class: u64, name: Name) -> bool {
        let text = self.memory.word(class, TP_NAME);
        text.and_then(|text| self.memory.prefix(text, name.length)) == Ok(name.text)
    }

    #[inline(always)]
    pub(super) fn text_length(&self, text: u64) -> Result<u64, Miss> {
        self.memory.word(text, OBJECT_HEAD)
    }

    /// The first `length` bytes of what is taken to be an ASCII string.
    #[inline(always)]
    pub(super) fn text_prefix(&self, text: u64, length: u64) -> Result<Prefix, Miss> {
        self.memory
            .prefix(text.wrapping_add(self.layout.ascii_text.into()), length)
    }

    #[inline(always)]
    pub(super) fn text_is(&self, text: u64, name: Name) -> bool {
        self.text_length(text) == Ok(name.length)
            && self.text_prefix(text, name.length) == Ok(name.text)
    }

    /// Where a string's code points are; `None` for any other object.
    #[inline(always)]
    pub fn text(&self, object: u64) -> Result<Option<Text>, Miss> {
        const COMPACT: u32 = 1 << 5;
        const ASCII: u32 = 1 << 6;
        let memory = self.memory;
        if object == 0
            || memory.word(self.class(object)?, TP_FLAGS)? & TPFLAGS_UNICODE_SUBCLASS == 0
        {
            return Ok(None);
        }
        let state = memory.at::<u32>(object, UNICODE_STATE)?;
        let address = if state & COMPACT == 0 {
            // An instance of a subclass, such as a `StrEnum`, points to its text.
            memory.word(object, self.layout.unicode_text)?
        } else if state & ASCII == 0 {
            object.wrapping_add(self.layout.unicode_text.into())
        } else {
            object.wrapping_add(self.layout.ascii_text.into())
        };
        let width = (state >> 2) & 7;
        let length = self.text_length(object)?.wrapping_mul(width.into());
        Ok(Some(Text {
            address,
            length,
            width,
        }))
    }

    /// An integer from 0 to 2¹²⁸, which has at most five digits of 30 bits.
    #[inline(always)]
    pub(super) fn integer(&self, object: u64) -> Result<Integer, Miss> {
        let size = self.memory.word(object, OBJECT_HEAD)?;
        let count = if self.layout.tagged_integers == 0 {
            size
        } else {
            size >> 3
        };
        let mut digits = [0u32; 6];
        let address = object.wrapping_add(LONG_DIGITS.into());
        let length = count.checked_mul(4).ok_or(Miss::TooLarge)?;
        self.memory
            .read_part(address, length, bytemuck::bytes_of_mut(&mut digits))?;
        let digit = |index: usize| u64::from(digits[index]);
        Ok(Integer {
            high: digit(2) >> 4 | digit(3) << 26 | digit(4) << 56,
            low: digit(0) | digit(1) << 30 | digit(2) << 60,
        })
    }

    /// The address and the value of the word that holds the lowest 60 bits of `object`, an integer of this `value`.
    #[inline(always)]
    pub(super) fn low_digits(object: u64, value: u64) -> [u64; 2] {
        const DIGIT: u64 = (1 << 30) - 1;
        [
            object.wrapping_add(LONG_DIGITS.into()),
            value & DIGIT | (value >> 30 & DIGIT) << 32,
        ]
    }

    #[inline(always)]
    pub fn dict(&self, dict: u64) -> Result<Dict, Miss> {
        let [keys, values] = self.memory.at::<[u64; 2]>(dict, DICT_KEYS)?;
        self.entries(keys, values)
    }

    /// `PyDictKeysObject` is a header, a table of indices, and the entries. An entry is a key and a value, after
    /// a hash unless all keys are strings.
    #[inline(always)]
    fn entries(&self, keys: u64, values: u64) -> Result<Dict, Miss> {
        let [_references, size, _, fourth, fifth] = self.memory.at::<[u64; 5]>(keys, 0)?;
        let (count, header, indices, hashed) = if self.layout.logarithmic_dicts == 0 {
            let index_size = if size <= 0xff {
                1
            } else if size <= 0xffff {
                2
            } else {
                4
            };
            (fifth, 40, size.wrapping_mul(index_size), true)
        } else {
            let (log2_index_bytes, kind) = ((size >> 8) & 63, (size >> 16) as u8);
            (fourth, 32, 1u64 << log2_index_bytes, kind == 0)
        };
        let hash_size = if hashed { 8 } else { 0 };
        Ok(Dict {
            count,
            first_key: keys.wrapping_add(indices).wrapping_add(header + hash_size),
            entry_size: 16 + hash_size,
            values: if values == 0 {
                0
            } else {
                values.wrapping_add(self.layout.dict_values.into())
            },
        })
    }

    /// 0 for a deleted entry.
    #[inline(always)]
    pub fn key(&self, dict: &Dict, index: u64) -> Result<u64, Miss> {
        self.memory.word(dict.key_slot(index), 0)
    }

    #[inline(always)]
    pub fn value(&self, dict: &Dict, index: u64) -> Result<u64, Miss> {
        self.memory.word(dict.value_slot(index), 0)
    }

    /// The first key and value in one read, if they lie together.
    #[inline(always)]
    pub(super) fn first_entry(&self, dict: &Dict) -> Option<[u64; 2]> {
        self.memory
            .at(dict.first_key, 0)
            .ok()
            .filter(|_| dict.values == 0)
    }

    #[inline(always)]
    pub(super) fn instance(&self, object: u64, class: u64) -> Result<Dict, Miss> {
        let Self { memory, layout } = *self;
        let (dict, values) = if layout.instances == Instances::DICT_AT_OFFSET {
            (
                memory.word(object.wrapping_add(memory.word(class, TP_DICTOFFSET)?), 0)?,
                0,
            )
        } else {
            let [values, dict] = memory.at::<[u64; 2]>(object.wrapping_sub(32), 0)?;
            match layout.instances {
                Instances::VALUES_AND_DICT_BEFORE => (dict, values),
                Instances::VALUES_OR_DICT_BEFORE if dict & 1 == 1 => (0, dict.wrapping_add(1)),
                _ => (dict, object.wrapping_add(OBJECT_HEAD.into())),
            }
        };
        let [keys, values] = if dict == 0 {
            [memory.word(class, layout.class_keys)?, values]
        } else {
            memory.at::<[u64; 2]>(dict, DICT_KEYS)?
        };
        self.entries(keys, values)
    }

    /// The address that holds the value of the attribute `name`.
    #[inline(always)]
    pub(super) fn slot(&self, fields: &Dict, name: Name, hint: &mut Hint) -> Result<u64, Miss> {
        let mut found = *hint;
        if found.key == 0
            || found.index >= fields.count
            || self.key(fields, found.index) != Ok(found.key)
        {
            found = Hint::zeroed();
            self.memory.repeat(
                fields.count.min(ATTRIBUTE_LIMIT) as u32,
                &mut found,
                |found, index| {
                    let key = self.key(fields, index.into()).unwrap_or(0);
                    let matches = self.text_is(key, name);
                    if matches {
                        *found = Hint {
                            index: index.into(),
                            key,
                        };
                    }
                    !matches
                },
            );
            if found.key == 0 {
                return Err(Miss::Unreadable);
            }
            *hint = found;
        }
        Ok(fields.value_slot(found.index))
    }

    #[inline(always)]
    pub(super) fn field(&self, fields: &Dict, name: Name, hint: &mut Hint) -> Result<u64, Miss> {
        self.memory.word(self.slot(fields, name, hint)?, 0)
    }

    /// An attribute that is read too seldom to deserve a hint.
    #[inline(always)]
    pub(super) fn attribute(&self, object: u64, name: Name) -> Result<u64, Miss> {
        self.field(
            &self.instance(object, self.class(object)?)?,
            name,
            &mut Hint::zeroed(),
        )
    }
}

impl Dict {
    #[inline(always)]
    fn key_slot(&self, index: u64) -> u64 {
        self.first_key
            .wrapping_add(index.wrapping_mul(self.entry_size))
    }

    #[inline(always)]
    fn value_slot(&self, index: u64) -> u64 {
        if self.values == 0 {
            self.key_slot(index).wrapping_add(8)
        } else {
            self.values.wrapping_add(index.wrapping_mul(8))
        }
    }
}
