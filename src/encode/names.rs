//! Deduplicating the keys of records and the names of types, which a frame stores once.
//!
//! The table is our own because it is faster than `hashbrown`'s, even when that is given Python's
//! cached hashes and reused between calls. With `hashbrown`, packing a dict takes 7% more
//! instructions for 3 keys and 14% more for 30 keys, where it takes a fifth more time.

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow, NoMemory};
use treepack_format::{BlobKind, Writer};

use crate::raw::{self, Builtin, Object, Spare, Text};

/// In bytes. A dict with a longer key is stored as a map, which stores the keys of every dict, and
/// not as a record, which stores them once.
const MAX_KEY_SIZE: usize = 256;
const INLINE_BUCKETS: usize = 32;

static SPARE: Spare<[usize; 4]> = Spare::new();

struct Name<'py> {
    object: Object<'py>,
    /// The byte offset in the frame of the one-item column that stores this key or type name. Every
    /// later use links to it.
    position: usize,
    /// The stored size of the name, in bytes.
    size: usize,
    hash: u32,
    /// The previous entry in the same bucket, as its index plus one, or 0 if there is none.
    previous: u32,
}

/// A hash table with separate chaining. Entries are kept in insertion order, so the newest are
/// cheap to remove when the writer rolls back.
pub struct Names<'py> {
    entries: Vec<Name<'py>>,
    /// The newest entry of each bucket, encoded like [`Name::previous`]. These buckets are inline, so
    /// a small tree allocates none.
    inline_buckets: [u32; INLINE_BUCKETS],
    /// The buckets that replace the inline ones once there are more than [`INLINE_BUCKETS`] names.
    /// Empty until then.
    buckets: Vec<u32>,
}

/// Whether `key` can be a key of a record. It must be small, and of a type that [`raw::same_key`]
/// compares.
#[inline(always)]
pub fn is_name(key: &Object) -> bool {
    match Text::of(key) {
        Some(text) => text.bytes.len() <= MAX_KEY_SIZE,
        None => is_unusual_name(key),
    }
}

fn is_unusual_name(key: &Object) -> bool {
    match raw::builtin(key) {
        Builtin::Int => raw::int_value(key).is_some_and(|value| i64::try_from(value).is_ok()),
        Builtin::Bytes => key.extract::<&[u8]>().is_ok_and(|bytes| bytes.len() <= MAX_KEY_SIZE),
        _ => false,
    }
}

impl<'py> Names<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>) -> Self {
        Self { entries: SPARE.take(py), inline_buckets: [0; INLINE_BUCKETS], buckets: Vec::new() }
    }

    #[inline(always)]
    pub fn release(&mut self, py: Python) {
        SPARE.give(py, std::mem::take(&mut self.entries));
    }

    /// Returns the byte offset of a column that holds only `name`, and first writes that column if
    /// the name is new. `name` is a string, or a key that [`is_name`] accepts.
    #[inline(never)]
    pub fn position(&mut self, writer: &mut Writer, name: &Object<'py>) -> Result<usize, NoMemory> {
        self.inlined_position(writer, name)
    }

    #[inline(always)]
    fn inlined_position(
        &mut self,
        writer: &mut Writer,
        name: &Object<'py>,
    ) -> Result<usize, NoMemory> {
        // Mix the bits, because Python hashes an int to itself.
        let hash = (raw::key_hash(name).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        let mut next = *self.bucket(hash);
        while let Some(known) = self.entries.get((next as usize).wrapping_sub(1)) {
            if known.object.is(name) || (known.hash == hash && raw::same_key(&known.object, name)) {
                writer.reuse_blob(known.size);
                return Ok(known.position);
            }
            next = known.previous;
        }
        let (position, size) = match Text::of(name) {
            Some(text) if text.is_plain() => {
                writer.append(text.bytes);
                (writer.one_blob(BlobKind::Str, text.bytes.len()), text.bytes.len())
            }
            _ => write_unusual(writer, name),
        };
        if self.entries.len() == self.buckets.len().max(INLINE_BUCKETS) {
            self.grow_buckets()?;
        }
        self.entries.checked_reserve(1)?;
        let number = self.entries.len() as u32 + 1;
        let previous = std::mem::replace(self.bucket(hash), number);
        self.entries.push(Name { object: name.clone(), position, size, hash, previous });
        Ok(position)
    }

    #[inline(always)]
    fn bucket(&mut self, hash: u32) -> &mut u32 {
        let index = hash as usize & self.buckets.len().wrapping_sub(1);
        self.buckets
            .get_mut(index)
            .unwrap_or(&mut self.inline_buckets[hash as usize % INLINE_BUCKETS])
    }

    #[cold]
    fn grow_buckets(&mut self) -> Result<(), NoMemory> {
        let count = u32::try_from(8 * self.entries.len()).map_err(grow::no_memory)?;
        self.buckets = grow::filled(0, count as usize)?;
        for (name, number) in self.entries.iter_mut().zip(1..) {
            name.previous =
                std::mem::replace(&mut self.buckets[(name.hash % count) as usize], number);
        }
        Ok(())
    }
}

/// Writes a name that is not an ASCII string. Returns the byte offset of its column, and its stored
/// size in bytes.
#[inline(never)]
fn write_unusual(writer: &mut Writer, name: &Object) -> (usize, usize) {
    let Some(text) = Text::stored(name) else {
        return (writer.one_int(raw::small_int(name).unwrap_or_default()), 0);
    };
    let start = writer.position();
    text.encode(|bytes| writer.append(bytes));
    let size = writer.position() - start;
    let kind = if raw::builtin(name) == Builtin::Str { BlobKind::Str } else { BlobKind::Bytes };
    (writer.one_blob(kind, size), size)
}
