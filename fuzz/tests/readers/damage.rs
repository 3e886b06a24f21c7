//! A copy of a real executable, and the ways to damage it.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use fastrand::Rng;

#[derive(Clone, Debug)]
pub enum Damage {
    Write { at: usize, bytes: Vec<u8> },
    Truncate { at: usize },
}

pub struct Specimen {
    original: Vec<u8>,
    copy: File,
}

impl Specimen {
    pub fn of(path: &Path) -> Self {
        let (original, copy) = (fs::read(path).unwrap(), tempfile::tempfile().unwrap());
        copy.write_all_at(&original, 0).unwrap();
        Self { original, copy }
    }

    /// Aims at one of `reads`: nearly all of an executable is never read, and damage there proves nothing.
    pub fn choose_damage(&self, reads: &[Range<u64>], rng: &mut Rng) -> Damage {
        let width = [1, 2, 4, 8, 8][rng.usize(..5)];
        let (at, elsewhere) = (
            self.place(reads, rng) / width * width,
            self.place(reads, rng),
        );
        let word = |at: usize| u64::from_le_bytes(self.original[at..][..8].try_into().unwrap());
        let top = 1u64 << (8 * width - 1);
        let value = match rng.u8(..100) {
            0 => return Damage::Truncate { at },
            1..25 => [0, 1, top - 1, top, u64::MAX - 7, u64::MAX][rng.usize(..6)],
            25..45 => word(at).wrapping_add_signed(rng.i64(-64..=64)),
            45..65 => word(at) ^ 1 << rng.usize(..8 * width),
            // Likely a sound pointer or offset, to the wrong thing.
            65..90 => word(elsewhere / width * width),
            _ => rng.u64(..),
        };
        let bytes = value.to_le_bytes()[..width].to_vec();
        Damage::Write { at, bytes }
    }

    fn place(&self, reads: &[Range<u64>], rng: &mut Rng) -> usize {
        // The headers come first, and are few reads of many fields.
        let among = if rng.u8(..4) == 0 { 8 } else { reads.len() };
        let read = &reads[rng.usize(..among.min(reads.len()))];
        let at = rng.u64(read.start..=read.end.saturating_sub(1).max(read.start));
        (at as usize).min(self.original.len() - 8)
    }

    /// Gives `inspect` the damaged file, and mends it afterwards.
    pub fn with<T>(&self, damages: &[Damage], inspect: impl FnOnce(&File) -> T) -> T {
        for damage in damages {
            match damage {
                Damage::Write { at, bytes } => self.copy.write_all_at(bytes, *at as u64).unwrap(),
                Damage::Truncate { at } => self.copy.set_len(*at as u64).unwrap(),
            }
        }
        let outcome = inspect(&self.copy);
        for damage in damages {
            let (at, bytes) = match damage {
                Damage::Write { at, bytes } => (at, &self.original[*at..][..bytes.len()]),
                Damage::Truncate { at } => (at, &self.original[*at..]),
            };
            self.copy.write_all_at(bytes, *at as u64).unwrap();
        }
        outcome
    }
}
