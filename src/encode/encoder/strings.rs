//! Encoding columns of strings and bytes.

use std::mem::take;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Strings, deduplicate};

use super::Encoder;
use crate::encode::forms::{HELD_AT_MOST, append_text};
use crate::encode::guard::BYTES_PER_ITEM;
use crate::encode::job::Job;
use crate::errors::{BoxedError, Result, out_of_memory};
use crate::raw::{AHEAD, Object, Piece, Source, Text, Texts, key_hash, prefetch};
use crate::runtime::Interrupts;

/// A string of at least this many bytes is not buffered in the writer. It is referenced, and later
/// copied from its object straight into the frame.
const MIN_BORROWED_SIZE: usize = 16 << 10;
/// The bytes of memory that referencing a string takes. Once the writer buffers [`HELD_AT_MOST`]
/// bytes, strings that average more than this are referenced too.
const REFERENCE_SIZE: usize = 64;

/// A range of the encoder's stack that holds `str` or `bytes` objects, for deduplication.
struct StringColumn<'a, 'py> {
    items: &'a [Object<'py>],
    indices: Range<usize>,
    interrupts: &'a Interrupts<'py>,
}

impl Strings for StringColumn<'_, '_> {
    type Error = BoxedError;

    #[inline(always)]
    fn indices(&self) -> Range<usize> {
        self.indices.clone()
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Option<(&[u8], u8)> {
        Text::stored(&self.items[index]).map(|text| (text.bytes, text.width))
    }

    /// Python caches a string's hash, so a string that appears many times is read only once.
    fn cached_hash(&self, index: usize) -> Option<u64> {
        Some(key_hash(&self.items[index]))
    }

    #[inline(always)]
    fn prefetch_after(&self, index: usize) {
        prefetch(self.items, index + AHEAD);
    }

    #[inline(always)]
    fn progress(&self, work: usize) -> Result {
        Ok(self.interrupts.check(work)?)
    }
}

impl<'py> Encoder<'_, 'py> {
    pub fn strings(&mut self, job: Job, kind: BlobKind) -> Result {
        let mark = self.sizes.len();
        let interrupts = &self.frame.interrupts;
        let column = StringColumn { items: &self.items, indices: job.items(), interrupts };
        let words = deduplicate(&column, kind, &mut self.sizes)?;
        let position = if let Some(words) = words {
            let words = self.blobs(job, words.iter().map(|word| word.index), kind, |_| Ok(None))?;
            self.frame.writer.coded(Some(kind), words, &self.sizes[mark..])
        } else {
            self.blobs(job, job.items(), kind, |_| Ok(None))?
        };
        self.sizes.truncate(mark);
        Ok(self.links.add(position)?)
    }

    /// Writes the objects at `indices` as a column of `kind`. If `convert` returns an object, that
    /// is written instead of the original.
    #[inline]
    pub fn blobs(
        &mut self,
        job: Job,
        indices: impl ExactSizeIterator<Item = usize> + Clone,
        kind: BlobKind,
        convert: impl Fn(&Object<'py>) -> PyResult<Option<Object<'py>>>,
    ) -> Result<usize> {
        let (mark, start) = (self.sizes.len(), self.frame.writer.position());
        self.sizes.checked_reserve(indices.len())?;
        let (mut ahead, mut borrowed) = (indices.clone().skip(AHEAD), Texts::default());
        let mut before = start;
        for index in indices {
            let item = &self.items[index];
            prefetch(&self.items, ahead.next().unwrap_or(index));
            let converted = convert(item)?;
            let content = converted.as_ref().unwrap_or(item);
            let is_buffered = |size: usize| {
                size < MIN_BORROWED_SIZE
                    && borrowed.is_empty()
                    && (self.frame.writer.buffered() < HELD_AT_MOST
                        || before - start + size < REFERENCE_SIZE * (self.sizes.len() - mark + 1))
            };
            match Text::stored(content) {
                Some(text) if is_buffered(text.bytes.len()) => {
                    append_text(&mut self.frame.writer, text);
                }
                _ => self.borrow(&content.clone(), &mut borrowed)?,
            }
            let end = self.frame.writer.position() + borrowed.size();
            self.sizes.push(end - start);
            let weight = (end - before) / BYTES_PER_ITEM;
            if weight > 0 && self.frame.guard.is_watching(weight) {
                self.culprit = index;
                self.frame.guard.count(&self.items[index], weight, job.sharing)?;
            }
            self.frame.interrupts.check(1 + weight)?;
            before = end;
        }
        self.flush(&mut borrowed)?;
        let position = self.frame.writer.blobs(kind, &self.sizes[mark..]);
        self.sizes.truncate(mark);
        Ok(position)
    }

    /// References `content` instead of buffering it. The writer leaves a gap, which is filled when
    /// the frame is copied out. A string of at least [`MIN_BORROWED_SIZE`] bytes that is stored as
    /// it is in memory gets its own gap. Any other joins `borrowed`, a batch of adjacent strings
    /// that share one.
    #[inline(never)]
    fn borrow(&mut self, content: &Object, borrowed: &mut Texts) -> Result {
        if let Ok(array) = content.cast_exact::<PyByteArray>() {
            let least =
                if self.frame.writer.buffered() < HELD_AT_MOST { MIN_BORROWED_SIZE } else { 512 };
            if array.len() < least {
                self.frame.writer.append(&array.to_vec());
                return Ok(());
            }
            return self.leave_gap(Piece::of_source(self.py, &Source::new(content)?));
        }
        let wide = Text::of(content).filter(|text| text.is_wide());
        if let Some(text) = wide {
            borrowed.add_mark(content, self.frame.writer.wide_text(text.width))?;
        }
        if let Some(piece) =
            Piece::of_immutable(content).filter(|piece| piece.size() >= MIN_BORROWED_SIZE)
        {
            self.flush(borrowed)?;
            return self.leave_gap(piece);
        }
        let mut rest = Some(0);
        while let Some(start) = rest {
            rest = borrowed.add(content, start, wide.is_some()).map_err(out_of_memory)?;
            if borrowed.is_full() {
                self.flush(borrowed)?;
                self.frame.interrupts.check(64)?;
            }
        }
        Ok(())
    }

    /// Leaves one gap for all the strings in `borrowed`.
    #[inline]
    fn flush(&mut self, borrowed: &mut Texts) -> Result {
        if borrowed.is_empty() { Ok(()) } else { self.leave_gap(Piece::of_texts(take(borrowed))) }
    }

    fn leave_gap(&mut self, mut piece: Piece) -> Result {
        piece.offset = self.frame.writer.position();
        self.frame.writer.leave_gap(piece.size());
        Ok(self.frame.data.gaps.add(piece)?)
    }
}
