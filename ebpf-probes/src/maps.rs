//! The maps and settings that several programs share. The agent finds them by these names.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::bpf_for_each_map_elem,
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray, ProgramArray},
};

use kernspan_common::{
    context::Miss,
    kernel_offsets::KernelOffsets,
    process::{MAX_PROCESSES, Process, ProcessId, Reader, SLOTS},
    record::Counter,
    scope::Switches,
};

use crate::bpf;

#[unsafe(no_mangle)]
pub static OFFSETS: KernelOffsets = KernelOffsets::UNSET;

/// The offset of a field of the running kernel.
macro_rules! offset {
    ($field:ident) => {
        $crate::maps::setting(&$crate::maps::OFFSETS.$field)
    };
}
pub(crate) use offset;

/// Reads a constant that the agent has rewritten since the compiler saw it.
#[inline(always)]
pub fn setting<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { ptr::read_volatile(value) }
}

#[map]
static SWITCHES: Array<Switches> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn switches() -> Switches {
    SWITCHES.get(0).copied().unwrap_or(bytemuck::zeroed())
}

/// The targets, by global pid.
#[map]
pub static PROCESSES: HashMap<u32, Process> =
    HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

#[map]
pub static READERS: HashMap<ProcessId, Reader> =
    HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

#[map]
pub static ENTER_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(SLOTS, 0);

#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(Counter::COUNT, 0);

/// A map's value, to change in place.
#[inline(always)]
pub fn entry<K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps the memory of a value while a program runs. Values that threads share are changed
    // atomically, or are hints that are checked when used.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn lru_entry<V>(map: &LruHashMap<u64, V>, key: u64) -> Option<&'static mut V> {
    // SAFETY: as in `entry`.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// The value, which starts as `blank` if it is new.
#[inline(always)]
pub fn entry_or<V>(map: &LruHashMap<u64, V>, key: u64, blank: &V) -> Option<&'static mut V> {
    lru_entry(map, key).or_else(|| {
        let _ = map.insert(key, blank, BPF_NOEXIST.into());
        lru_entry(map, key)
    })
}

/// Copies `value` into the map, and says whether there was room. It is not copied to the stack on the way.
#[inline(always)]
pub fn put<K, V>(map: &HashMap<K, V>, key: &K, value: &V) -> bool {
    map.insert(key, value, 0).is_ok()
}

/// Calls `visit` for each entry of a map; it may remove the entry. Older kernels refuse its BTF unless each of its
/// parameters has a name.
#[inline(always)]
pub fn for_each<K, V>(map: &HashMap<K, V>, visit: extern "C" fn(*mut c_void, &K, &mut V) -> u64) {
    // SAFETY: `visit` has the signature that the helper asks for this map, less a context that it does not use.
    unsafe {
        bpf_for_each_map_elem(
            ptr::from_ref(map).cast_mut().cast(),
            visit as *mut c_void,
            ptr::null_mut(),
            0,
        )
    };
}

/// The current process, if it is a target with a reader.
#[inline(always)]
pub fn current_target() -> Option<(&'static mut Process, &'static Reader)> {
    let process = entry(&PROCESSES, &crate::task::current_ids().0)?;
    let reader = entry(&READERS, &process.facts.id)?;
    Some((process, reader))
}

#[inline(always)]
pub fn count(counter: Counter, amount: u64) {
    if let Some(total) = COUNTERS.get_ptr_mut(counter as u32) {
        bpf::fetch_add(total, amount);
    }
}

#[inline(always)]
pub fn count_miss(miss: Miss) {
    let counter = match miss {
        Miss::NoSpan => return,
        Miss::Ambiguous => Counter::Ambiguous,
        Miss::Forked => Counter::Forked,
        Miss::UnknownSpan => Counter::UnknownSpan,
        Miss::Unreadable => Counter::Unreadable,
        Miss::TooLarge => Counter::TooLarge,
    };
    count(counter, 1);
}
