//! The memory of a traced process, as a walker sees it.

use bytemuck::Pod;

use crate::context::Miss;

pub trait Memory {
    /// Fills `into`, or fails with [`Miss::Unreadable`].
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Miss>;

    /// Calls `step` with 0, 1, 2… until it returns false, at most `limit` times.
    ///
    /// Whatever one step leaves for the next, or for the caller, must be in `state`. Verifiers before Linux 6.7
    /// check a single step, and would delete the branches that only later steps take; the kernel's implementation
    /// hides `state` from them.
    #[inline(always)]
    fn repeat<S: Pod>(&self, limit: u32, state: &mut S, mut step: impl FnMut(&mut S, u32) -> bool) {
        for index in 0..limit {
            if !step(state, index) {
                break;
            }
        }
    }

    /// The value `offset` bytes past `base`.
    #[inline(always)]
    fn at<T: Pod>(&self, base: u64, offset: u32) -> Result<T, Miss> {
        let mut value = T::zeroed();
        self.read(
            base.wrapping_add(offset.into()),
            bytemuck::bytes_of_mut(&mut value),
        )?;
        Ok(value)
    }

    #[inline(always)]
    fn word(&self, base: u64, offset: u32) -> Result<u64, Miss> {
        self.at(base, offset)
    }

    /// The first 16 bytes of the `length` at `address`, padded with zeros. It reads no further than the text goes:
    /// the next page may be absent.
    #[inline(always)]
    fn prefix(&self, address: u64, length: u64) -> Result<Prefix, Miss> {
        let mut words = [0u64; 2];
        self.read_part(address, length.min(16), bytemuck::bytes_of_mut(&mut words))?;
        Ok(Prefix(words[0], words[1]))
    }

    /// Reads `length` bytes to the start of `into`, or fails with [`Miss::TooLarge`].
    #[inline(always)]
    fn read_part(&self, address: u64, length: u64, into: &mut [u8]) -> Result<(), Miss> {
        let part = into.get_mut(..length as usize).ok_or(Miss::TooLarge)?;
        self.read(address, part)
    }
}

/// The first 16 bytes of a text, as words: cheap to compare in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix(pub u64, pub u64);

impl Prefix {
    pub const fn of(text: &str) -> Self {
        let mut words = [0u64; 2];
        let mut index = 0;
        while index < text.len() && index < 16 {
            words[index / 8] |= (text.as_bytes()[index] as u64) << (index % 8 * 8);
            index += 1;
        }
        Self(words[0], words[1])
    }
}

/// A heap that tests fill by hand. Reads outside its objects fail, as reads of absent pages do.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct FakeMemory {
    pub objects: std::collections::BTreeMap<u64, Vec<u8>>,
}

#[cfg(test)]
impl FakeMemory {
    pub fn add(&mut self, bytes: &[u8]) -> u64 {
        let address = (self.objects.len() as u64 + 1) << 16;
        self.objects.insert(address, bytes.to_vec());
        address
    }

    pub fn add_words(&mut self, words: &[u64]) -> u64 {
        self.add(bytemuck::cast_slice(words))
    }

    pub fn set(&mut self, object: u64, offset: u32, word: u64) {
        let bytes = self.objects.get_mut(&object).unwrap();
        bytes[offset as usize..][..8].copy_from_slice(&word.to_ne_bytes());
    }
}

#[cfg(test)]
impl Memory for FakeMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Miss> {
        let object = self.objects.range(..=address).next_back();
        let bytes = object
            .and_then(|(start, bytes)| bytes.get((address - start) as usize..)?.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(Miss::Unreadable)?);
        Ok(())
    }
}
