use bytemuck::{Pod, Zeroable};

/// What differs between releases of CPython. Offsets are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    /// `PyThreadState.thread_id` and `.context`.
    pub thread_state_id: u32,
    pub thread_state_context: u32,
    /// `PyTupleObject.ob_item`.
    pub tuple_items: u32,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, which the text follows.
    pub ascii_text: u32,
    pub unicode_text: u32,
    /// `PyHeapTypeObject.ht_cached_keys`.
    pub class_keys: u32,
    /// `PyDictValues.values`.
    pub dict_values: u32,
    /// 1 if a dict's keys give their size as a logarithm (from 3.11).
    pub logarithmic_dicts: u32,
    /// 1 if an integer's size shares a word with its sign (from 3.12).
    pub tagged_integers: u32,
    pub instances: Instances,
    /// This is the process's, and no matter of the release.
    pub libc: Libc,
}

/// The C library, which keeps each thread's thread-specific values.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Libc(u32);

impl Libc {
    pub const GLIBC: Self = Self(0);
    pub const MUSL: Self = Self(1);
}

/// Where an instance of an ordinary class keeps its attributes.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Instances(u32);

impl Instances {
    /// In a dict, at the class's `tp_dictoffset`.
    pub const DICT_AT_OFFSET: Self = Self(0);
    /// Before the object are a pointer to bare values and a pointer to a dict; one of them is null (3.11).
    pub const VALUES_AND_DICT_BEFORE: Self = Self(1);
    /// Before the object is one pointer: to a dict or, less one, to bare values (3.12).
    pub const VALUES_OR_DICT_BEFORE: Self = Self(2);
    /// Values follow the object, unless the pointer to a dict before it is set (from 3.13).
    pub const INLINE_VALUES: Self = Self(3);
}
