//! Remembers what each file holds, so that it is read once however many processes run it.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;

use super::{FileIdentity, Refusal};

/// The most files that are remembered, at well under a kilobyte each.
const FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The most files that are read at once, as each may take some megabytes meanwhile.
const READS: usize = 3;
/// A read that has taken this long waits for its file system, and gives up its turn.
const HUNG: Duration = Duration::from_secs(2);

pub struct Cache<T>(Mutex<Files<T>>);

struct Files<T> {
    known: LruCache<FileIdentity, Result<T, Refusal>>,
    being_read: HashMap<FileIdentity, Instant>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::new(Files {
            known: LruCache::new(FILES),
            being_read: HashMap::new(),
        }))
    }
}

impl<T: Clone> Cache<T> {
    /// Never waits for another thread's read: that is [`Refusal::Busy`]. A failure to read is not remembered.
    pub fn get_or_read(
        &self,
        file: FileIdentity,
        read: impl FnOnce() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut files = self.0.lock();
        if let Some(known) = files.known.get(&file) {
            return known.clone();
        }
        let reads = files.being_read.values();
        if reads.filter(|since| since.elapsed() < HUNG).count() >= READS
            || files.being_read.contains_key(&file)
        {
            return Err(Refusal::Busy);
        }
        files.being_read.insert(file, Instant::now());
        drop(files);

        let contents = read();
        let mut files = self.0.lock();
        files.being_read.remove(&file);
        if !matches!(contents, Err(Refusal::Unreadable(_))) {
            files.known.put(file, contents.clone());
        }
        contents
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(inode: usize) -> FileIdentity {
        FileIdentity {
            device: 1,
            inode: inode as u64,
            changed: (0, 0),
            first_page: 0,
        }
    }

    #[test]
    fn a_file_in_use_outlasts_any_number_of_others() {
        let cache = Cache::default();
        for other in 1..3 * FILES.get() {
            assert_eq!(cache.get_or_read(file(0), || Ok(other)).unwrap(), 1);
            cache.get_or_read(file(other), || Ok(0)).unwrap();
        }
        assert_eq!(cache.0.lock().known.len(), FILES.get());
    }

    #[test]
    fn a_file_that_is_being_read_holds_up_only_its_own_processes() {
        let cache = Cache::default();
        let outer = cache.get_or_read(file(1), || {
            let same = cache.get_or_read(file(1), || Ok(0));
            assert!(matches!(same, Err(Refusal::Busy)));
            cache.get_or_read(file(2), || Ok(2))
        });
        assert_eq!(outer.unwrap(), 2);
    }

    #[test]
    fn a_failed_read_is_tried_again() {
        let cache = Cache::default();
        let failed = cache.get_or_read(file(1), || Err(Refusal::Unreadable("EIO".into())));
        assert!(failed.is_err());
        assert_eq!(cache.get_or_read(file(1), || Ok(1)).unwrap(), 1);
    }
}
