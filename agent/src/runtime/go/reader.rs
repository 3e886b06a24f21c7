//! Bounded positional reads of an untrusted file.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use memchr::memmem::Finder;

use super::{Refusal, Result};

/// How much is streamed at a time.
const CHUNK: u64 = 64 << 10;
/// The longest single read, which bounds memory.
const LONGEST_READ: u64 = 1 << 20;
/// All that one inspection may read, which bounds time. Real programs need under half their size.
const BUDGET: u64 = 1 << 30;
/// What a read costs at least, so that many small ones exhaust the budget too.
const LEAST_COST: u64 = 16 << 10;

pub struct Reader<'f> {
    file: &'f File,
    budget: Cell<u64>,
}

impl<'f> Reader<'f> {
    pub fn new(file: &'f File) -> Self {
        let budget = Cell::new(BUDGET);
        Self { file, budget }
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let cost = LEAST_COST.max(buffer.len() as u64);
        let left = self.budget.get().checked_sub(cost);
        self.budget.set(left.ok_or(Refusal::Malformed {
            part: "metadata, too large to search,",
        })?);
        let read = self.file.read_exact_at(buffer, offset);
        read.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::InvalidInput => Refusal::Malformed {
                part: "file, shorter than its headers say,",
            },
            _ => Refusal::Unreadable {
                cause: error.to_string(),
            },
        })
    }

    pub fn value<T: Pod>(&self, offset: u64) -> Result<T> {
        let mut value = T::zeroed();
        self.fill(offset, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    pub fn bytes(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        if len > LONGEST_READ {
            return Err(Refusal::Malformed {
                part: "table, over 1 MiB long,",
            });
        }
        let mut bytes = vec![0; len as usize];
        self.fill(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Gives `visit` the index and file offset of each needle in `range`, until it has an answer.
    pub fn search<T>(
        &self,
        range: Range<u64>,
        needles: &[impl AsRef<[u8]>],
        mut visit: impl FnMut(usize, u64) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let finders: Vec<_> = needles.iter().map(Finder::new).collect();
        let overlap = finders.iter().map(|finder| finder.needle().len()).max();
        let mut buffer = vec![0; CHUNK as usize + overlap.unwrap_or(0)];
        for start in range.clone().step_by(CHUNK as usize) {
            let len = (range.end - start).min(buffer.len() as u64);
            let chunk = &mut buffer[..len as usize];
            self.fill(start, chunk)?;
            for (needle, finder) in finders.iter().enumerate() {
                // Not `find_iter`: neighbouring matches may share bytes.
                let mut from = 0;
                while let Some(at) = finder.find(&chunk[from..]).map(|at| from + at)
                    && (at as u64) < CHUNK
                {
                    if let Some(answer) = visit(needle, start + at as u64)? {
                        return Ok(Some(answer));
                    }
                    from = at + 1;
                }
            }
        }
        Ok(None)
    }

    /// A buffered view of `range`, for many small reads that mostly go forward.
    pub fn window(&self, range: Range<u64>) -> Window<'_> {
        Window {
            reader: self,
            range,
            start: 0,
            buffer: Vec::new(),
        }
    }
}

pub struct Window<'r> {
    reader: &'r Reader<'r>,
    range: Range<u64>,
    start: u64,
    buffer: Vec<u8>,
}

impl Window<'_> {
    /// The value `at` bytes into the range, or `None` past its end.
    pub fn value<T: Pod>(&mut self, at: u64) -> Result<Option<T>> {
        if let Some(value) = self.buffered(at) {
            return Ok(Some(value));
        }
        let offset = self.range.start.saturating_add(at);
        let len = self.range.end.saturating_sub(offset).min(CHUNK);
        self.buffer.resize(len as usize, 0);
        self.start = at;
        self.reader.fill(offset, &mut self.buffer)?;
        Ok(self.buffered(at))
    }

    fn buffered<T: Pod>(&self, at: u64) -> Option<T> {
        let rest = self.buffer.get(at.checked_sub(self.start)? as usize..)?;
        rest.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

/// Splits off the front of `bytes` a string that is preceded by its length as a varint.
pub fn counted<'b>(bytes: &mut &'b [u8]) -> Option<&'b [u8]> {
    let len = prost::encoding::decode_varint(bytes).ok()?;
    bytes.split_off(..len as usize)
}
