use std::{hash::Hash, mem};

use foldhash::HashMap;

/// A cache that keeps at least the last `BUDGET` bytes of what was put in or used, and at most twice that.
pub struct Recent<K, V, const BUDGET: usize> {
    young: HashMap<K, (V, usize)>,
    old: HashMap<K, (V, usize)>,
    young_bytes: usize,
}

impl<K, V, const BUDGET: usize> Default for Recent<K, V, BUDGET> {
    fn default() -> Self {
        Self {
            young: HashMap::default(),
            old: HashMap::default(),
            young_bytes: 0,
        }
    }
}

impl<K: Copy + Eq + Hash, V: Clone, const BUDGET: usize> Recent<K, V, BUDGET> {
    /// `heap_bytes` is what `value` points to.
    pub fn insert(&mut self, key: K, value: V, heap_bytes: usize) {
        if self.young_bytes >= BUDGET {
            self.old = mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        self.young_bytes += heap_bytes + 2 * size_of::<(K, V, usize)>();
        self.young.insert(key, (value, heap_bytes));
    }

    pub fn get(&mut self, key: K) -> Option<V> {
        if let Some((value, _)) = self.young.get(&key) {
            return Some(value.clone());
        }
        let (value, heap_bytes) = self.old.remove(&key)?;
        self.insert(key, value.clone(), heap_bytes);
        Some(value)
    }
}
