//! The keys of records and the names of types, which a frame stores once.

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow, NoMemory};
use treepack_format::{BlobKind, Writer};

use crate::raw::{self, Builtin, Object, Spare, Text};

/// Longer strings are not keys of records.
const MAX_KEY_SIZE: usize = 256;
const FIRST_CHAINS: usize = 32;

static SPARE: Spare<[usize; 4]> = Spare::new();

struct Name<'py> {
    object: Object<'py>,
    position: usize,
    /// Of its column.
    size: usize,
    hash: u32,
    /// One more than the index of the name before it in its chain, or 0.
    before: u32,
}

/// A chained table, from which the last names are easily taken out again.
pub struct Names<'py> {
    entries: Vec<Name<'py>>,
    /// Where each chain ends, as [`Name::before`] says it.
    few: [u32; FIRST_CHAINS],
    /// In place of those, once there are more names.
    many: Vec<u32>,
}

/// Whether `key` can be the key of a record: [`raw::same_key`] compares it, and it is small.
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
        Self { entries: SPARE.take(py), few: [0; FIRST_CHAINS], many: Vec::new() }
    }

    #[inline(always)]
    pub fn release(&mut self, py: Python) {
        SPARE.give(py, std::mem::take(&mut self.entries));
    }

    /// As [`Names::position`], if [`is_name`] accepts `key`.
    #[inline(always)]
    pub fn of_key(
        &mut self,
        writer: &mut Writer,
        key: &Object<'py>,
    ) -> Result<Option<usize>, NoMemory> {
        if is_name(key) { self.inlined_position(writer, key).map(Some) } else { Ok(None) }
    }

    /// The position of a column that holds just `name`: a string, or what [`is_name`] accepts.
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
        // An int is its own hash.
        let hash = (raw::key_hash(name).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        let mut next = *self.chain(hash);
        while let Some(known) = self.entries.get((next as usize).wrapping_sub(1)) {
            if known.object.is(name) || (known.hash == hash && raw::same_key(&known.object, name)) {
                writer.reuse_blob(known.size);
                return Ok(known.position);
            }
            next = known.before;
        }
        let (position, size) = match Text::of(name) {
            Some(text) if text.is_plain() => {
                writer.append(text.bytes);
                (writer.one_blob(BlobKind::Str, text.bytes.len()), text.bytes.len())
            }
            _ => write_unusual(writer, name),
        };
        if self.entries.len() == self.many.len().max(FIRST_CHAINS) {
            self.spread_out()?;
        }
        self.entries.checked_reserve(1)?;
        let number = self.entries.len() as u32 + 1;
        let before = std::mem::replace(self.chain(hash), number);
        self.entries.push(Name { object: name.clone(), position, size, hash, before });
        Ok(position)
    }

    /// Forgets those whose columns are at `position` or after it.
    pub fn forget_from(&mut self, position: usize) {
        while let Some(name) = self.entries.pop_if(|name| name.position >= position) {
            *self.chain(name.hash) = name.before;
        }
    }

    #[inline(always)]
    fn chain(&mut self, hash: u32) -> &mut u32 {
        let index = hash as usize & self.many.len().wrapping_sub(1);
        self.many.get_mut(index).unwrap_or(&mut self.few[hash as usize % FIRST_CHAINS])
    }

    #[cold]
    fn spread_out(&mut self) -> Result<(), NoMemory> {
        let chains = u32::try_from(8 * self.entries.len()).map_err(grow::no_memory)?;
        self.many = grow::filled(0, chains as usize)?;
        for (name, number) in self.entries.iter_mut().zip(1..) {
            name.before = std::mem::replace(&mut self.many[(name.hash % chains) as usize], number);
        }
        Ok(())
    }
}

/// Returns the position of its column, and the size of its blob.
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
