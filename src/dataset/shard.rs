//! One open shard of a dataset: where its groups are, and which of their checksums have passed.
//!
//! A group is a frame that holds a list of consecutive samples. A row is a sample's index within
//! the shard.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{Error, Extensions, HEADER_SIZE, Header, Reader, Span};

use super::stored_group::{Checks, StoredGroup, Use};
use crate::byte_source::ByteSource;
use crate::decode::{self, Decoder, Reading};
use crate::errors::{BoxedError, Result, UnpackError};
use crate::options::{Keywords, UnpackOptions};
use crate::raw::{self, Object, Source};

/// A group up to this size is prefetched whole, even if only one of its samples is wanted.
const SMALL_GROUP: usize = 256 << 10;
/// Of a longer group, a read of a few fields may prefetch only the two ends, each this long.
const END_SIZE: usize = 4096;
/// A scan that builds its samples one by one stops once they take this much memory.
const SCAN_BYTES: usize = 16 << 20;

#[pyclass(frozen, module = "treepack._native")]
pub struct Shard {
    pub(super) source: ByteSource,
    /// The byte offset at which each group starts, followed by the end of the last group.
    offsets: Vec<usize>,
    /// The first row of each group, followed by the number of rows.
    rows: Vec<usize>,
    pub(super) checks: Checks,
    /// The file's first and last checksums when it was opened. They identify its content.
    #[pyo3(get)]
    fingerprint: u128,
    /// The last four bytes of each group, if the shard's index records them.
    trailers: Option<Vec<[u8; 4]>>,
}

#[pymethods]
impl Shard {
    /// `source` must be mapped. `offsets` and `rows` are buffers of little-endian 64-bit integers.
    #[new]
    fn new(
        source: &ByteSource,
        offsets: &Object,
        rows: &Object,
        trailers: Option<&Object>,
    ) -> Result<Self> {
        let integers = |buffer| {
            let buffer = Source::new(buffer)?;
            let words = buffer.bytes().as_chunks().0.iter();
            Ok::<_, BoxedError>(grow::collect(words.map(|&word| usize::from_le_bytes(word)))?)
        };
        let (py, offsets, rows) = (offsets.py(), integers(offsets)?, integers(rows)?);
        let trailers = trailers.map(Source::new).transpose()?;
        let trailers = trailers
            .map(|buffer| grow::collect(buffer.bytes().as_chunks().0.iter().copied()))
            .transpose()?;
        if offsets.len() != rows.len()
            || trailers.as_ref().is_some_and(|trailers| trailers.len() + 1 != rows.len())
            || rows.first() != Some(&0)
            || !(offsets.is_sorted() && rows.is_sorted())
            || offsets.last() > Some(&source.bytes().len())
        {
            return Err(UnpackError::new_err("its index is damaged").into());
        }
        Ok(Self {
            source: source.clone_ref(py),
            checks: Checks::new(rows.len() - 1)?,
            fingerprint: fingerprint(source.bytes()),
            offsets,
            rows,
            trailers,
        })
    }

    #[getter]
    pub fn groups(&self) -> usize {
        self.rows.len() - 1
    }

    /// Up to `limit` samples from `row` on, stopping at the end of that row's group. A scan that
    /// starts at the first row of a group checks the group's checksum.
    fn scan<'py>(
        &self,
        py: Python<'py>,
        row: usize,
        limit: usize,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (options, group) = (sample_options(options)?, self.group_of(row)?);
        let rows = row..self.rows[group + 1].min(row.saturating_add(limit));
        let read = || {
            let frame = self.group(group, self.header(group)?).frame(py);
            if row == self.rows[group] {
                frame.check_checksum(py)?;
            }
            let frame = Reading::new(py, frame.unchecked(py), options.max_size)?;
            let (span, mut budget) = (self.span(&frame.reader(), group, rows)?, frame.budget(None));
            let samples = if frame.header().references {
                decode_separately(py, &frame, span, &options)?
            } else {
                decode::unpack_spans(py, &frame, &[span], &options, &mut budget)?
            };
            Ok(raw::list_of(py, &samples)?)
        };
        raw::renew_map_guards();
        let samples = read().map_err(|error| self.locate_error(py, group, error));
        self.check_unchanged(group).and(self.check_mtime()).and(samples)
    }

    /// Checks a group's structure and checksum. Returns its size, and whether it has a checksum.
    fn verify(&self, py: Python, group: usize) -> PyResult<(usize, bool)> {
        if group >= self.groups() {
            return Err(PyValueError::new_err("the shard has no such group"));
        }
        let check = || {
            let frame = Reading::new(py, self.group(group, self.header(group)?).frame(py), None)?;
            decode::verify_frame(py, &frame)?;
            self.span(&frame.reader(), group, self.rows_of(group))?;
            Ok((frame.header().length, frame.header().checksum))
        };
        let result = check().map_err(|error| self.locate_error(py, group, error));
        self.check_unchanged(group).and(result)
    }
}

impl Shard {
    #[inline]
    pub fn group_of(&self, row: usize) -> PyResult<usize> {
        let group = self.rows.partition_point(|&start| start <= row) - 1;
        if group >= self.groups() {
            return Err(PyValueError::new_err("the shard has no such row"));
        }
        Ok(group)
    }

    pub fn rows_of(&self, group: usize) -> Range<usize> {
        self.rows[group]..self.rows[group + 1]
    }

    #[inline]
    pub(super) fn range_of(&self, group: usize) -> Range<usize> {
        self.offsets[group]..self.offsets[group + 1]
    }

    #[inline]
    pub fn bytes_of(&self, group: usize) -> &[u8] {
        &self.source.bytes()[self.range_of(group)]
    }

    /// Fails if the file was rewritten or truncated since it was opened. Call it after each read of
    /// a group: the read may have seen the new content, or the zeros of a guarded map.
    #[inline]
    pub fn check_unchanged(&self, group: usize) -> PyResult<()> {
        fence(Acquire);
        if fingerprint(self.source.bytes()) == self.fingerprint
            && (self.trailers.as_ref())
                .is_none_or(|trailers| self.bytes_of(group).ends_with(&trailers[group]))
        {
            return Ok(());
        }
        Err(self.changed_error())
    }

    /// Fails if a file that `save` made has a new modification time. Such a file is one large
    /// group, so [`Shard::check_unchanged`] can miss a rewrite until it reaches the trailer. This
    /// takes a system call, so call it once after a batch of reads.
    #[inline]
    pub fn check_mtime(&self) -> PyResult<()> {
        // A `Writer`'s shard starts with a head frame, so its first group is not at offset 0.
        if self.offsets[0] == 0 && self.source.was_modified() {
            return Err(self.changed_error());
        }
        Ok(())
    }

    #[cold]
    fn changed_error(&self) -> PyErr {
        let message = |name| format!("the file was changed or lost while it was open, in {name}");
        Python::attach(|py| self.source.name(py))
            .map_or_else(|error| error, |name| UnpackError::new_err(message(name)))
    }

    /// Whether the group is small, or is one sample. Any other is a long list that `save` wrote.
    #[inline]
    pub(super) fn is_compact(&self, group: usize) -> bool {
        self.range_of(group).len() <= SMALL_GROUP || self.rows_of(group).len() == 1
    }

    /// Asks the disk for what a read of a group will need. It skips a group that has been read
    /// before, unless `is_cold` says that the page cache may have evicted it.
    #[inline]
    pub fn prefetch(&self, group: usize, usage: Use, is_cold: bool) {
        if !(is_cold || self.checks.is_new(group)) || !self.is_compact(group) {
            return;
        }
        let Range { start, end } = self.range_of(group);
        if usage == Use::Whole || end - start <= 4 * END_SIZE || self.checks.fields_are_large() {
            self.source.prefetch(start..end);
        } else {
            // The structure and the index. Each other block is asked for when it is checked.
            self.source.prefetch(start..start + END_SIZE);
            self.source.prefetch(end - END_SIZE..end);
        }
    }

    /// The header of a group. If its blocks have no checksums, the first call checks the group whole.
    #[inline(always)]
    pub fn open(&self, py: Python, group: usize) -> Result<Header> {
        let header = self.header(group)?;
        if !header.extensions.has(Extensions::BLOCKS) && self.checks.is_new(group) {
            self.group(group, header).check_whole(py)?;
        }
        Ok(header)
    }

    #[inline(always)]
    pub(super) fn group(&self, number: usize, header: Header) -> StoredGroup<'_> {
        let (start, bytes) = (self.offsets[number], self.bytes_of(number));
        let (source, checks, is_compact) = (&self.source, &self.checks, self.is_compact(number));
        StoredGroup { source, checks, number, header, start, bytes, is_compact }
    }

    #[inline]
    pub fn sample<'py>(
        &self,
        py: Python<'py>,
        (group, row): (usize, usize),
        options: &UnpackOptions<'py>,
    ) -> PyResult<Object<'py>> {
        let read = || {
            let stored = self.group(group, self.open(py, group)?);
            let frame = stored.reading(py, stored.access_for(Use::Whole)?, options.max_size)?;
            let span = self.span(&frame.reader(), group, row..row + 1)?;
            let mut decoder = Decoder::new(py, &frame, options);
            let sample = decoder.run(Some(&[span]), &mut frame.budget(None))?.swap_remove(0);
            if let Some(excerpt) = frame.excerpt() {
                stored.record_checks(excerpt, Use::Whole);
            }
            Ok(sample)
        };
        read().map_err(|error| self.locate_error(py, group, error))
    }

    #[inline(always)]
    fn header(&self, group: usize) -> Result<Header> {
        let header = Header::parse(self.bytes_of(group))?;
        if header.length != self.range_of(group).len() {
            return Err(Error::damaged("it is not as long as the shard's index says", 8).into());
        }
        Ok(header)
    }

    /// A reading of a group that is [open](Shard::open). It checks the blocks that it reads.
    pub fn frame(
        &self,
        py: Python,
        group: usize,
        header: Header,
        max_size: Option<usize>,
    ) -> Result<Reading> {
        let stored = self.group(group, header);
        stored.reading(py, stored.access_for(Use::Fields)?, max_size)
    }

    /// The items of the group's list that hold the shard's `rows`.
    #[inline(always)]
    pub fn span(&self, reader: &Reader, group: usize, rows: Range<usize>) -> Result<Span, Error> {
        let (all, first) = (reader.list()?, self.rows[group]);
        if all.count() != self.rows_of(group).len() {
            let what = "it has not as many samples as the shard's index says";
            return Err(Error::damaged(what, reader.header.root));
        }
        Ok(Span::new(all.column, all.start + (rows.start - first)..all.start + (rows.end - first)))
    }

    /// Adds the file's name and the group's offset to an `UnpackError`.
    #[cold]
    pub fn locate_error(&self, py: Python, group: usize, error: BoxedError) -> PyErr {
        with_place(py, error.into(), || {
            Ok(format!("in the frame at byte {} of {}", self.offsets[group], self.source.name(py)?))
        })
    }
}

/// Adds `place` to the cause of an `UnpackError`. Other errors pass through.
#[cold]
pub fn with_place(py: Python, error: PyErr, place: impl FnOnce() -> PyResult<String>) -> PyErr {
    if !error.is_instance_of::<UnpackError>(py) {
        return error;
    }
    let located = || {
        let (cause, path) = (error.value(py).getattr("cause")?, error.value(py).getattr("path")?);
        let cause = cause.add(format!(", {}", place()?))?;
        let located = UnpackError::new_err((cause.unbind(), path.unbind()));
        located.set_cause(py, error.cause(py));
        Ok(located)
    };
    located().unwrap_or_else(|failure| failure)
}

/// The last eight bytes of the file's first header and of its last frame. Each holds a checksum.
#[inline]
fn fingerprint(content: &[u8]) -> u128 {
    let end_of = |bytes: &[u8]| bytes.last_chunk().map_or(0, |&word| u64::from_le_bytes(word));
    u128::from(end_of(content.get(..HEADER_SIZE).unwrap_or_default())) << 64
        | u128::from(end_of(content))
}

/// Decodes the samples of `span` one at a time, so that no two of them share a mutable object. It
/// stops early once they take `SCAN_BYTES`.
fn decode_separately<'py>(
    py: Python<'py>,
    frame: &Reading,
    span: Span,
    options: &UnpackOptions<'py>,
) -> Result<Vec<Object<'py>>> {
    let (mut samples, mut spent) = (Vec::new(), 0);
    for index in span.items() {
        let (item, mut budget) = ([Span::item(span.column, index)], frame.budget(None));
        samples
            .add(Decoder::new(py, frame, options).run(Some(&item), &mut budget)?.swap_remove(0))?;
        spent += budget.spent();
        if spent > SCAN_BYTES {
            break;
        }
    }
    Ok(samples)
}

/// The options for reading samples. Unlike in `unpack`, `copy` defaults to true, so that a sample's
/// arrays are writable and do not keep the shard mapped.
#[inline]
pub fn sample_options<'py>(keywords: Option<&Keywords<'py>>) -> PyResult<UnpackOptions<'py>> {
    UnpackOptions { copy: true, ..UnpackOptions::default() }.with(keywords)
}
