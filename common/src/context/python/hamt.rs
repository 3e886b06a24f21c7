//! Finds the SDK's variable in a `contextvars.Context`, which is a hash array mapped trie (CPython's `hamt.c`).

use bytemuck::{Pod, Zeroable};

use super::{Route, Walker, object::Name};
use crate::{context::Miss, memory::Memory, mix};

const CONTEXT_VARS: u32 = 24;
/// `h_root`; `h_count` is two words on.
const HAMT_ROOT: u32 = 16;
const VAR_NAME: u32 = 16;
const VAR_HASH: u32 = 56;
/// A bitmap node has its size here, then its bitmap, then pairs; an array node has its 32 children here.
const NODE_BODY: u32 = 16;
const NODE_PAIRS: u32 = 32;

/// Each level uses 5 bits of a 32-bit hash.
const LEVELS: u32 = 7;
/// Enough for a context of more than 5,000 variables.
const SEARCH_STEPS: u32 = 1 << 15;
/// The most variables that are searched again at each call, until the SDK's is found.
const SHORT_SEARCH: u64 = 8;
/// A process that has shown no span after this many searches may have no SDK. From then on a search of N variables,
/// unless it is a short one of a new trie, is made at one call in N, which costs a call about a microsecond.
const FREE_SEARCHES: u64 = 1024;

enum Child {
    /// Nothing is in this many slots, from this one on.
    Empty(u32),
    Node(u64),
    Variable {
        variable: u64,
        value: u64,
    },
}

/// A place in a walk over the whole trie. With no stack, the walk goes back up by starting again from the root.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Cursor {
    node: u64,
    level: u64,
    /// The slot at each level, the root's in the highest bits, so that adding carries to the level above.
    path: u64,
    found: u64,
}

impl<M: Memory> Walker<'_, M> {
    /// The value of the SDK's `current_context` variable.
    #[inline(always)]
    pub(super) fn sdk_context(&self, context: u64, route: &mut Route) -> Result<u64, Miss> {
        let hamt = self.memory.word(context, CONTEXT_VARS)?;
        let [root, _, count] = self.memory.at::<[u64; 3]>(hamt, HAMT_ROOT)?;
        if count == 0 {
            return Err(Miss::NoSpan);
        }
        if route.variable == 0 {
            // A trie never changes, so a long search is not repeated. A short one is, as addresses are reused.
            let identity = mix(mix(mix(1, hamt), root), count) << 1;
            let is_short_and_new = count <= SHORT_SEARCH && route.searched != identity;
            match route.searched ^ identity {
                0 if count > SHORT_SEARCH => return Err(Miss::NoSpan),
                1 => return Err(Miss::TooLarge),
                _ => {}
            }
            route.searches = route.searches.wrapping_add(1);
            // Not every Nth: a process that repeats itself could make all its calls in spans between those.
            let is_drawn = mix(0, route.searches).is_multiple_of(count);
            if route.searches > FREE_SEARCHES && !is_short_and_new && !is_drawn {
                return Err(Miss::NoSpan);
            }
            let variable = self.search(root).inspect_err(|&miss| {
                route.searched = identity | u64::from(miss == Miss::TooLarge)
            })?;
            self.remember_variable(variable, route)?;
        }
        // Most contexts hold this variable alone.
        if count == 1 {
            let [variable, value] = self.memory.at::<[u64; 2]>(root, NODE_PAIRS)?;
            if variable == route.variable {
                return Ok(value);
            }
        }
        self.look_up(root, route.variable, route.variable_hash)
    }

    #[inline(always)]
    pub(super) fn remember_variable(&self, variable: u64, route: &mut Route) -> Result<(), Miss> {
        let hash = self.memory.word(variable, VAR_HASH)?;
        route.variable_hash = match (hash ^ (hash >> 32)) as u32 {
            u32::MAX => u32::MAX - 1,
            folded => folded,
        }
        .into();
        route.variable = variable;
        Ok(())
    }

    #[inline(always)]
    fn look_up(&self, root: u64, wanted: u64, hash: u64) -> Result<u64, Miss> {
        let mut state = [root, 0];
        self.memory
            .repeat(LEVELS, &mut state, |[node, found], level| {
                match self.child(*node, hash.wrapping_shr(5 * level) as u32 & 31) {
                    Ok(Child::Node(child)) => {
                        *node = child;
                        return true;
                    }
                    Ok(Child::Variable { variable, value }) if variable == wanted => *found = value,
                    Ok(_) => {}
                    Err(_) => *node = 0,
                }
                false
            });
        match state {
            [0, _] => Err(Miss::Unreadable),
            [_, 0] => Err(Miss::NoSpan),
            [_, found] => Ok(found),
        }
    }

    #[inline(always)]
    fn search(&self, root: u64) -> Result<u64, Miss> {
        const END: u64 = 1 << (5 * LEVELS);
        let mut cursor = Cursor {
            node: root,
            ..Cursor::zeroed()
        };
        self.memory.repeat(SEARCH_STEPS, &mut cursor, |cursor, _| {
            let shift = (5 * (LEVELS - 1)).wrapping_sub((cursor.level as u32).wrapping_mul(5));
            let slot = cursor.path.wrapping_shr(shift) & 31;
            let stride = match self.child(cursor.node, slot as u32) {
                Ok(Child::Node(child)) if shift != 0 => {
                    cursor.node = child;
                    cursor.level += 1;
                    return true;
                }
                Ok(Child::Variable { variable, value })
                    if self.is_sdk_variable(variable, value) =>
                {
                    cursor.found = variable;
                    return false;
                }
                Ok(Child::Empty(slots)) => u64::from(slots).min(32 - slot),
                Ok(_) => 1,
                Err(_) => 32 - slot,
            };
            cursor.path += stride.wrapping_shl(shift);
            if slot + stride == 32 {
                (cursor.node, cursor.level) = (root, 0);
            }
            cursor.path < END
        });
        match cursor {
            Cursor {
                found: 0,
                path: END..,
                ..
            } => Err(Miss::NoSpan),
            Cursor { found: 0, .. } => Err(Miss::TooLarge),
            Cursor { found, .. } => Ok(found),
        }
    }

    /// Applications name variables `current_context` too, so the SDK's is the one that holds a span.
    #[inline(always)]
    pub(super) fn is_sdk_variable(&self, variable: u64, value: u64) -> bool {
        let name = self.memory.word(variable, VAR_NAME).unwrap_or(0);
        self.text_is(name, const { Name::of("current_context") })
            && self.span_in(value, &mut 0).is_ok()
    }

    /// A node for two variables with one hash is taken for a bitmap node: at worst the variable is not found.
    #[inline(always)]
    fn child(&self, node: u64, slot: u32) -> Result<Child, Miss> {
        let [size, bitmap] = self.memory.at::<[u64; 2]>(node, NODE_BODY)?;
        // An array node has a pointer or null where a bitmap node has its size.
        if !(1..=64).contains(&size) {
            return Ok(match self.memory.word(node, NODE_BODY + 8 * slot)? {
                0 => Child::Empty(1),
                child => Child::Node(child),
            });
        }
        let onward = (bitmap as u32).wrapping_shr(slot);
        let pair = (bitmap as u32 ^ onward.wrapping_shl(slot)).count_ones();
        if onward & 1 == 0 || u64::from(2 * pair) >= size {
            return Ok(Child::Empty(onward.trailing_zeros().max(1)));
        }
        Ok(
            match self.memory.at::<[u64; 2]>(node, NODE_PAIRS + 16 * pair)? {
                [0, child] => Child::Node(child),
                [variable, value] => Child::Variable { variable, value },
            },
        )
    }
}
