//! Columns of strings and bytes.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};
use treepack_format::BlobKind;

use super::encoder::{Encoder, Job};
use super::guard::BYTES_PER_ITEM;
use crate::raw::{self, Kind, Object, Piece, Source, Text};
use crate::short::Short;

/// A string this long is not copied into the structure, but from its object to the frame.
const BORROWED_FROM: usize = 16 << 10;
/// Fewer strings are not searched for repeats.
const CODED_FROM: usize = 16;
/// Longer strings use the hash that Python caches.
const SHORT: usize = 256;

/// A distinct string, and where on the stack it is first found.
struct Word {
    hash: u64,
    short: Option<Short>,
    index: usize,
}

impl<'py> Encoder<'py> {
    /// Writes a column of just the string at `index`, if it is short.
    #[inline]
    pub fn one_string(&mut self, index: usize) -> Option<usize> {
        let text = Text::of(&self.items[index]).filter(|text| text.bytes.len() < BYTES_PER_ITEM)?;
        let start = self.writer.position();
        text.encode(self.writer.blob());
        Some(self.writer.one_blob(BlobKind::Str, self.writer.position() - start))
    }

    pub fn strings(&mut self, job: Job) -> PyResult<()> {
        let mark = self.sizes.len();
        let position = match (job.count() >= CODED_FROM).then(|| self.vocabulary(job)).flatten() {
            Some(words) => {
                let words =
                    self.blobs(job, words.iter().map(|word| word.index), BlobKind::Str, |_| {
                        Ok(None)
                    })?;
                self.writer.coded(words, &self.sizes[mark..])
            }
            None => self.blobs(job, job.items(), BlobKind::Str, |_| Ok(None))?,
        };
        self.sizes.truncate(mark);
        self.links.push(position);
        Ok(())
    }

    pub fn byte_strings(&mut self, job: Job) -> PyResult<()> {
        let is_bytes = raw::kind(&self.items[job.start]) == Kind::Bytes;
        let kind = if is_bytes { BlobKind::Bytes } else { BlobKind::ByteArray };
        let position = self.blobs(job, job.items(), kind, |_| Ok(None))?;
        self.links.push(position);
        Ok(())
    }

    /// Writes the objects at `indices`, or what `convert` gives in place of each.
    #[inline]
    pub fn blobs(
        &mut self,
        job: Job,
        indices: impl ExactSizeIterator<Item = usize> + Clone,
        kind: BlobKind,
        convert: impl Fn(&Object<'py>) -> PyResult<Option<Object<'py>>>,
    ) -> PyResult<usize> {
        let (mark, start) = (self.sizes.len(), self.writer.position());
        self.sizes.reserve(indices.len());
        let mut ahead = indices.clone().skip(raw::AHEAD);
        for index in indices {
            let (item, before) = (&self.items[index], self.writer.position());
            raw::prefetch(&self.items, ahead.next().unwrap_or(index));
            let converted = convert(item)?;
            let content = converted.as_ref().unwrap_or(item);
            let borrowed = match Text::of(content) {
                Some(text) if text.bytes.len() < BORROWED_FROM || !text.is_ascii() => {
                    text.encode(self.writer.blob());
                    None
                }
                _ => append_or_borrow(content, self.writer.blob())?,
            };
            if let Some(mut piece) = borrowed {
                piece.offset = before;
                self.writer.leave_gap(piece.size());
                self.gaps.push(piece);
            }
            let end = self.writer.position();
            self.sizes.push(end - start);
            let weight = (end - before) / BYTES_PER_ITEM;
            if weight > 0 && self.guard.is_watching(weight) {
                self.culprit = index;
                self.guard.count(item, weight, &job)?;
            }
        }
        let position = self.writer.blobs(kind, &self.sizes[mark..]);
        self.sizes.truncate(mark);
        Ok(position)
    }

    /// If enough strings repeat: pushes the code of each on `sizes`, and returns the
    /// distinct ones.
    fn vocabulary(&mut self, job: Job) -> Option<Vec<Word>> {
        let (items, count, state) = (&self.items, job.count(), RandomState::default());
        // Strings that are all different should cost little, so a sample decides whether to go on.
        let sample = (count / 8).clamp(CODED_FROM, 2048);
        let mut table: HashTable<u32> = HashTable::with_capacity(sample);
        let mut words: Vec<Word> = Vec::with_capacity(sample);
        let most = (count - count / 4).min(u32::MAX as usize);
        self.sizes.reserve(count);
        for (seen, index) in job.items().enumerate() {
            let is_hopeless = seen == sample && seen - words.len() < sample / 16;
            if is_hopeless || words.len() >= most {
                return None;
            }
            raw::prefetch(items, index + raw::AHEAD);
            if seen == sample {
                table
                    .reserve(words.len() * (count / sample) / 4, |&code| words[code as usize].hash);
            }
            let text = Text::of(&items[index])?;
            let short = Short::of(text.bytes, text.width);
            let hash = match short {
                Some(short) => short.hash(&state),
                None if text.bytes.len() > SHORT => raw::key_hash(&items[index]),
                None => state.hash_one(text.bytes),
            };
            let is_same = |&code: &u32| {
                let word = &words[code as usize];
                word.hash == hash
                    && word.short == short
                    && (short.is_some()
                        || Text::of(&items[word.index]).is_some_and(|word| word.equals(text)))
            };
            let code = table.find(hash, is_same).copied().unwrap_or_else(|| {
                words.push(Word { hash, short, index });
                *table
                    .insert_unique(hash, words.len() as u32 - 1, |&code| words[code as usize].hash)
                    .get()
            });
            self.sizes.push(code as usize);
        }
        Some(words)
    }
}

/// Appends short bytes or a short bytearray to `blob`. Returns a long one, or a long ASCII string.
fn append_or_borrow(content: &Object, blob: &mut Vec<u8>) -> PyResult<Option<Piece>> {
    if let Ok(array) = content.cast_exact::<PyByteArray>() {
        if array.len() >= BORROWED_FROM {
            return Ok(Some(Piece::of_source(content.py(), &Source::new(content)?)));
        }
        blob.extend(array.to_vec());
    } else if let Ok(bytes) = content.cast_exact::<PyBytes>()
        && bytes.as_bytes().len() < BORROWED_FROM
    {
        blob.extend_from_slice(bytes.as_bytes());
    } else {
        return Ok(Piece::of_immutable(content));
    }
    Ok(None)
}
