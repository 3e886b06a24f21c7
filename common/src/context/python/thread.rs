//! From a thread pointer to CPython's state for that thread.
//!
//! The interpreter's own thread-local is null while the GIL is released, which is when calls are made. The
//! thread-specific value (`pthread_getspecific`) stays; it is the one that points to a state with this thread's id.
//! On x86-64 that id, the thread pointer and the C library's `struct pthread` are one address.

use bytemuck::{Pod, Zeroable};

use super::{Libc, Route, Walker};
use crate::{context::Miss, memory::Memory};

/// CPython makes its key as it starts, so it is among the first.
const KEYS: u32 = 32;
/// glibc's `specific_1stblock[0].data`, and the step between keys.
pub(super) const GLIBC_VALUES: u32 = 0x318;
pub(super) const GLIBC_STEP: u32 = 16;
/// musl's `tsd`, which points to an array of the values. It was a word further on before 1.2.2.
const MUSL_TABLE: u32 = 0x80;

/// Where a thread-specific value is. It is one word, so that no thread sees half of another's finding: the offset
/// of the pointer to its table, if it has one, above its own offset. 0 if it is not known yet.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub(super) struct Place(u64);

impl Place {
    const UNKNOWN: Self = Self(0);

    #[inline(always)]
    fn candidate(libc: Libc, index: u32) -> Self {
        if libc == Libc::MUSL {
            let table = MUSL_TABLE + index / KEYS * 8;
            Self(u64::from(table) << 32 | u64::from(index % KEYS * 8))
        } else {
            Self((GLIBC_VALUES + index * GLIBC_STEP).into())
        }
    }

    /// The thread's value there, unless it is null.
    #[inline(always)]
    fn value(self, memory: &impl Memory, thread_pointer: u64) -> Result<u64, Miss> {
        let table = match (self.0 >> 32) as u32 {
            0 => Ok(thread_pointer),
            pointer => memory.word(thread_pointer, pointer),
        };
        match table.and_then(|table| memory.word(table, self.0 as u32)) {
            Ok(0) | Err(_) => Err(Miss::NoSpan),
            value => value,
        }
    }
}

impl<M: Memory> Walker<'_, M> {
    #[inline(always)]
    pub(super) fn thread_state(&self, thread_pointer: u64, route: &mut Route) -> Result<u64, Miss> {
        let libc = self.layout.libc;
        let mut place = route.thread_state;
        if place == Place::UNKNOWN {
            let candidates = if libc == Libc::MUSL { 2 * KEYS } else { KEYS };
            self.memory.repeat(candidates, &mut place, |place, index| {
                let candidate = Place::candidate(libc, index);
                let found = candidate
                    .value(self.memory, thread_pointer)
                    .is_ok_and(|state| self.is_state_of(state, thread_pointer));
                if found {
                    *place = candidate;
                }
                !found
            });
            if place == Place::UNKNOWN {
                return Err(Miss::NoSpan);
            }
            route.thread_state = place;
        }
        place.value(self.memory, thread_pointer)
    }

    #[inline(always)]
    pub(super) fn is_state_of(&self, thread_state: u64, thread_pointer: u64) -> bool {
        self.memory.word(thread_state, self.layout.thread_state_id) == Ok(thread_pointer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{context::python::Layout, memory::FakeMemory};

    #[test]
    fn each_musl_threads_own_state_is_found_in_either_layout() {
        let layout = Layout {
            libc: Libc::MUSL,
            ..Layout::zeroed()
        };
        for table_at in [0x80, 0x88] {
            let (mut memory, mut route) = (FakeMemory::default(), Route::zeroed());
            for _ in 0..2 {
                let thread = memory.add(&[0; 200]);
                let (foreign, state) = (memory.add_words(&[5]), memory.add_words(&[thread]));
                let table = memory.add_words(&[foreign, 0, state]);
                memory.set(thread, table_at, table);
                let walker = Walker {
                    memory: &memory,
                    layout: &layout,
                };
                assert_eq!(walker.thread_state(thread, &mut route), Ok(state));
            }
        }
    }
}
