//! The layout of each release of CPython, from `offsetof` and `sizeof` on its headers. None of these figures has
//! changed within a minor release; the end-to-end tests run every one.

use kernspan_common::context::python::{Instances, Layout, Libc};

#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub minor: u8,
    pub layout: Layout,
    /// `_PyRuntimeState.interpreters.head`; `None` where the runtime gives it among its debug offsets.
    pub interpreters: Option<u32>,
}

const V3_9: Layout = Layout {
    thread_state_id: 176,
    thread_state_context: 240,
    tuple_items: 24,
    ascii_text: 48,
    unicode_text: 72,
    class_keys: 864,
    dict_values: 0,
    logarithmic_dicts: 0,
    tagged_integers: 0,
    instances: Instances::DICT_AT_OFFSET,
    libc: Libc::GLIBC,
};
const V3_10: Layout = Layout {
    class_keys: 872,
    ..V3_9
};
const V3_11: Layout = Layout {
    thread_state_id: 152,
    thread_state_context: 224,
    logarithmic_dicts: 1,
    instances: Instances::VALUES_AND_DICT_BEFORE,
    ..V3_10
};
const V3_12: Layout = Layout {
    thread_state_id: 136,
    thread_state_context: 208,
    ascii_text: 40,
    unicode_text: 56,
    class_keys: 880,
    tagged_integers: 1,
    instances: Instances::VALUES_OR_DICT_BEFORE,
    ..V3_11
};
const V3_13: Layout = Layout {
    thread_state_id: 152,
    dict_values: 8,
    instances: Instances::INLINE_VALUES,
    ..V3_12
};
const V3_14: Layout = Layout {
    tuple_items: 32,
    ..V3_13
};

pub fn find(major: u8, minor: u8) -> Option<Release> {
    let (layout, interpreters) = match (major, minor) {
        (3, 9) => (V3_9, Some(32)),
        (3, 10) => (V3_10, Some(32)),
        (3, 11) => (V3_11, Some(40)),
        (3, 12) => (V3_12, Some(40)),
        (3, 13) => (V3_13, None),
        (3, 14) => (V3_14, None),
        _ => return None,
    };
    Some(Release {
        minor,
        layout,
        interpreters,
    })
}
