//! The keys of records and the names of types, which a frame stores once.

use hashbrown::HashTable;
use pyo3::prelude::*;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Writer};

use crate::errors::{Done, out_of_memory};
use crate::raw::{self, Builtin, Object, Spare, Text};

/// Longer strings are not keys of records.
const MAX_KEY_SIZE: usize = 256;
/// Up to this many names are scanned, which is quicker than making a table.
const SCANNED: usize = 32;

static SPARE: Spare<[usize; 4]> = Spare::new();

struct Name<'py> {
    object: Object<'py>,
    hash: u64,
    position: usize,
    /// Of its column.
    size: usize,
}

pub struct Names<'py> {
    entries: Vec<Name<'py>>,
    /// A bit for the top of each hash: a name whose bit is clear is new.
    seen: u64,
    /// Indices into `entries`, once there are many.
    table: HashTable<usize>,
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
    #[inline]
    pub fn new(py: Python<'py>) -> Self {
        Self { entries: SPARE.take(py), seen: 0, table: HashTable::new() }
    }

    #[inline]
    pub fn release(&mut self, py: Python) {
        SPARE.give(py, std::mem::take(&mut self.entries));
    }

    /// The position of a column that holds just `name`: a string, or what [`is_name`] accepts.
    #[inline(always)]
    pub fn position(&mut self, writer: &mut Writer, name: Object<'py>) -> Done<usize> {
        // An int is its own hash, and the top bits are used.
        let hash = raw::key_hash(&name).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bit = 1 << (hash >> 58);
        if self.seen & bit != 0
            && let Some(known) = self.find(&name, hash)?
        {
            writer.reuse_blob(known.size);
            return Ok(known.position);
        }
        self.seen |= bit;
        let start = writer.position();
        let position = match Text::of(&name) {
            Some(text) => {
                text.encode(|bytes| writer.append(bytes));
                writer.one_blob(BlobKind::Str, writer.position() - start)
            }
            None => write_unusual(writer, &name),
        };
        self.entries.add(Name { object: name, hash, position, size: position - start })?;
        Ok(position)
    }

    fn find(&mut self, name: &Object, hash: u64) -> Done<Option<&Name<'py>>> {
        let names = &self.entries;
        let is_same = |known: &Name| known.hash == hash && raw::same_key(&known.object, name);
        if names.len() <= SCANNED {
            return Ok(names.iter().find(|known| is_same(known)));
        }
        let more = names.len() - self.table.len();
        self.table.try_reserve(more, |&index| names[index].hash).map_err(out_of_memory)?;
        for (index, known) in names.iter().enumerate().skip(self.table.len()) {
            self.table.insert_unique(known.hash, index, |&index| names[index].hash);
        }
        Ok(self.table.find(hash, |&index| is_same(&names[index])).map(|&index| &names[index]))
    }
}

fn write_unusual(writer: &mut Writer, name: &Object) -> usize {
    if let Some(value) = raw::int_value(name) {
        return writer.ints(&[value as i64], false);
    }
    let bytes: &[u8] = name.extract().unwrap_or_default();
    writer.append(bytes);
    writer.one_blob(BlobKind::Bytes, bytes.len())
}
