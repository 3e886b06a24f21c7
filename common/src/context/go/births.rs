//! Tells the goroutines that were started after a span from those started before it.
//!
//! Ids do not grow with time: each processor takes 16 at once, and may use them much later. So the ids that are still
//! unused are noted when the span starts.

use bytemuck::{Pod, Zeroable};

use super::{Goroutine, Walker};
use crate::{context::Miss, memory::Memory};

/// The most processors whose unused ids are noted, and the most that are looked at.
const NOTED: usize = 64;
const MOST_PROCESSORS: u64 = 1024;
/// The runtime's `_GoidCacheBatch`.
const BATCH: u64 = 16;

/// The ids that no goroutine had yet, at one moment.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Births {
    /// Every id from this one on; 0 while that is unknown.
    fresh_from: u64,
    processors: u64,
    /// For each processor, the low half of its next id, and how many it has left.
    unused: [[u32; 2]; NOTED],
}

impl Births {
    /// Whether `goroutine` was started after the moment noted.
    #[inline(always)]
    pub(super) fn is_later(
        &self,
        memory: &impl Memory,
        goroutine: Goroutine,
    ) -> Result<bool, Miss> {
        if self.fresh_from == 0 {
            return Err(Miss::Ambiguous);
        }
        let mut found = u64::from(goroutine.0 >= self.fresh_from);
        let noted = self.processors.min(NOTED as u64) as u32;
        memory.repeat(noted, &mut found, |found, index| {
            let [next, left] = self.unused[index as usize % NOTED];
            *found |= u64::from((goroutine.0 as u32).wrapping_sub(next) < left);
            *found == 0
        });
        if found == 0 && self.processors > NOTED as u64 {
            return Err(Miss::Ambiguous);
        }
        Ok(found != 0)
    }
}

impl<M: Memory> Walker<'_, M> {
    /// `births` must be zeros.
    #[inline(always)]
    pub(super) fn note_births(&self, anchor: u64, births: &mut Births) -> Result<(), Miss> {
        let (memory, layout) = (self.memory, &self.layout.births);
        let [processors, count] =
            memory.at::<[u64; 2]>(anchor.wrapping_add_signed(layout.all_processors.into()), 0)?;
        if count > MOST_PROCESSORS {
            return Err(Miss::TooLarge);
        }
        let mut state = [0u64; 2];
        memory.repeat(count as u32, &mut state, |[fresh_from, read], index| {
            let cache = memory
                .word(processors, index.wrapping_mul(8))
                .and_then(|processor| memory.at::<[u64; 2]>(processor, layout.p_goid_cache));
            let Ok([next, end]) = cache else {
                return false;
            };
            // A processor that is taking a batch has set `next` and not yet `end`.
            *fresh_from = (*fresh_from).max(next).max(end);
            *read += 1;
            let left = end.wrapping_sub(next);
            if index < NOTED as u32 && left <= BATCH {
                births.unused[index as usize % NOTED] = [next as u32, left as u32];
            }
            true
        });
        let [fresh_from, read] = state;
        if read != count {
            return Err(Miss::Unreadable);
        }
        (births.processors, births.fresh_from) = (count, fresh_from);
        Ok(())
    }
}
