//! A map for keys that are usually few.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

use crate::grow::{Grow, NoMemory, no_memory};

/// Up to this many keys, comparing them all is faster than setting up a hash table.
const MAX_LISTED: usize = 8;

/// A map that is a list while it is small. It allocates nothing until it is used.
#[derive(Debug)]
pub struct SmallMap<K, V> {
    /// Empty once there is a `table`.
    list: Vec<(K, V)>,
    table: Option<Box<HashMap<K, V>>>,
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self { list: Vec::new(), table: None }
    }
}

impl<K: Hash + Eq, V: Copy> SmallMap<K, V> {
    /// The number of keys.
    #[inline]
    pub fn count(&self) -> usize {
        self.table.as_ref().map_or(self.list.len(), |table| table.len())
    }

    /// Reserves capacity for `count` more keys.
    #[inline]
    pub fn reserve(&mut self, count: usize) -> Result<(), NoMemory> {
        match &mut self.table {
            Some(table) => table.try_reserve(count).map_err(no_memory),
            None if self.list.len() + count > MAX_LISTED => self.make_table(count),
            None => self.list.checked_reserve(MAX_LISTED - self.list.len()),
        }
    }

    #[inline(never)]
    fn make_table(&mut self, spare: usize) -> Result<(), NoMemory> {
        let mut table = HashMap::default();
        table.try_reserve(self.list.len() + spare).map_err(no_memory)?;
        table.extend(self.list.drain(..));
        self.table = Some(Box::new(table));
        Ok(())
    }

    /// Returns the value of `key`. If the key is new, stores `value` for it and returns `None`.
    #[inline]
    pub fn get_or_insert(&mut self, key: K, value: V) -> Result<Option<V>, NoMemory> {
        self.reserve(1)?;
        if let Some(table) = &mut self.table {
            match table.entry(key) {
                Entry::Occupied(known) => return Ok(Some(*known.get())),
                Entry::Vacant(entry) => entry.insert(value),
            };
        } else if let Some(&(_, known)) = self.list.iter().find(|(known, _)| *known == key) {
            return Ok(Some(known));
        } else {
            self.list.push((key, value));
        }
        Ok(None)
    }
}
