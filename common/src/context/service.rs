//! The attributes of an SDK's resource that name its service. No other attribute leaves the kernel.

use bytemuck::{Pod, Zeroable};

use super::Miss;
use crate::memory::{Memory, Prefix};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Service {
    pub count: u64,
    pub attributes: [Attribute; 8],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Attribute {
    pub key_length: u16,
    /// In bytes.
    pub value_length: u16,
    /// The bytes in each of the value's code points, or [`Attribute::UTF8`].
    pub width: u32,
    pub key: [u8; 56],
    pub value: [u8; 512],
}

impl Attribute {
    pub const UTF8: u32 = 0;
}

/// Text in the process; `length` is in bytes.
#[derive(Clone, Copy)]
pub struct Text {
    pub address: u64,
    pub length: u64,
    pub width: u32,
}

impl Service {
    /// The most attributes of a resource that are looked at.
    pub(super) const SEARCHED: u64 = 256;

    #[inline(always)]
    pub(super) fn wants(memory: &impl Memory, key: Text) -> Result<bool, Miss> {
        let prefix = memory.prefix(key.address, key.length)?;
        Ok(prefix.0 == const { Prefix::of("service.").0 }
            || prefix == const { Prefix::of("deployment.environment") })
    }

    #[inline(always)]
    pub(super) fn push(
        &mut self,
        memory: &impl Memory,
        key: Text,
        value: Text,
    ) -> Result<(), Miss> {
        let count = self.count;
        let slot = self
            .attributes
            .get_mut(count as usize)
            .ok_or(Miss::TooLarge)?;
        memory.read_part(key.address, key.length, &mut slot.key)?;
        memory.read_part(value.address, value.length, &mut slot.value)?;
        slot.key_length = key.length as u16;
        slot.value_length = value.length as u16;
        slot.width = value.width;
        self.count = count + 1;
        Ok(())
    }

    /// Runs `read_one` for each of `count` attributes. One that fails does not cost the others.
    #[inline(always)]
    pub(super) fn gather(
        &mut self,
        memory: &impl Memory,
        count: u64,
        read_one: impl Fn(&mut Self, u32) -> Result<(), Miss>,
    ) -> Result<(), Miss> {
        let mut failures = 0u64;
        memory.repeat(
            count.min(Self::SEARCHED) as u32,
            &mut failures,
            |failures, index| {
                if read_one(self, index).is_err() {
                    *failures = 1;
                }
                true
            },
        );
        if failures == 0 {
            Ok(())
        } else {
            Err(Miss::Unreadable)
        }
    }
}
