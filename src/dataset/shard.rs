//! One mapped shard: where its groups are, and which of them have been checked.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, fence};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{Error, HEADER_SIZE, Header, Reader, Span};

use crate::decode::{self, Decoder, Reading};
use crate::errors::{BoxedError, Result, UnpackError};
use crate::frame::Frame;
use crate::options::{Keywords, UnpackOptions};
use crate::raw::{self, Object, Source};

/// A larger group is not worth reading whole for a part of it.
const SMALL_GROUP: usize = 256 << 10;
/// A scan that builds its samples one by one stops once they take this much memory.
const SCAN_BYTES: usize = 16 << 20;

#[pyclass(frozen, module = "treepack._native")]
pub struct Shard {
    /// As errors show it.
    name: String,
    content: Source,
    /// Each has one more item than there are groups: where each starts, and where the last ends.
    offsets: Vec<usize>,
    rows: Vec<usize>,
    checked: Vec<AtomicBool>,
    /// What tells this content from any other that a file of this name may get.
    #[pyo3(get)]
    fingerprint: u128,
    /// The last four bytes of each group, if the index has them.
    trailers: Option<Vec<[u8; 4]>>,
    /// For a file that is one group, whose trailer changes only when a rewrite ends.
    stamp: Option<Stamp>,
}

/// A file's path, its inode, and when it was last written, in nanoseconds.
type Stamp = (PathBuf, u128, i128);

/// How much of its samples a read uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Whole,
    Fields,
}

#[pymethods]
impl Shard {
    /// `offsets` and `rows` are buffers of 64-bit numbers.
    #[new]
    fn new(
        name: String,
        content: &Object,
        offsets: &Object,
        rows: &Object,
        trailers: Option<&Object>,
        stamp: Option<Stamp>,
    ) -> Result<Self> {
        let numbers = |buffer| {
            let buffer = Source::new(buffer)?;
            let numbers = buffer.bytes().as_chunks().0.iter().map(|&it| usize::from_le_bytes(it));
            Ok::<_, BoxedError>(grow::collect(numbers)?)
        };
        let (content, offsets, rows) = (Source::new(content)?, numbers(offsets)?, numbers(rows)?);
        let trailers = trailers.map(Source::new).transpose()?;
        let trailers = trailers
            .map(|it| grow::collect(it.bytes().as_chunks().0.iter().copied()))
            .transpose()?;
        if offsets.len() != rows.len()
            || trailers.as_ref().is_some_and(|trailers| trailers.len() + 1 != rows.len())
            || rows.first() != Some(&0)
            || !(offsets.is_sorted() && rows.is_sorted())
            || offsets.last() > Some(&content.bytes().len())
        {
            return Err(UnpackError::new_err("its index is damaged").into());
        }
        let checked = grow::collect((1..rows.len()).map(|_| AtomicBool::new(false)))?;
        Ok(Self {
            name,
            fingerprint: fingerprint(content.bytes()),
            content,
            offsets,
            rows,
            checked,
            trailers,
            stamp,
        })
    }

    #[getter]
    pub fn groups(&self) -> usize {
        self.checked.len()
    }

    /// At most `most` samples from `row` on, all of one group. Its first comes with its checksum.
    fn scan<'py>(
        &self,
        py: Python<'py>,
        row: usize,
        most: usize,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (options, group) = (sample_options(options)?, self.group_of(row)?);
        let rows = row..self.rows[group + 1].min(row.saturating_add(most));
        let read = || {
            let frame = self.frame(py, group, self.header(group)?, options.max_size)?;
            if row == self.rows[group] {
                frame.check_checksum(py)?;
            }
            let (span, mut budget) = (self.span(&frame.reader(), group, rows)?, frame.budget(None));
            let samples = if frame.header().references {
                unshared(py, &frame, span, &options)?
            } else {
                decode::unpack_spans(py, &frame, &[span], &options, &mut budget)?
            };
            Ok(raw::list_of(py, &samples)?)
        };
        raw::renew_map_guards();
        let samples = read().map_err(|fault| self.blame(py, group, fault));
        self.check_unchanged(group).and(self.check_stamp()).and(samples)
    }

    /// Checks all of a group. Returns its size, and whether it has a checksum.
    fn verify(&self, py: Python, group: usize) -> PyResult<(usize, bool)> {
        if group >= self.groups() {
            return Err(PyValueError::new_err("the shard has no such group"));
        }
        let check = || {
            let frame = self.frame(py, group, self.header(group)?, None)?;
            decode::verify_frame(py, &frame)?;
            self.span(&frame.reader(), group, self.rows_of(group))?;
            Ok((frame.header().length, frame.header().checksum))
        };
        let facts = check().map_err(|fault| self.blame(py, group, fault));
        self.check_unchanged(group).and(facts)
    }
}

impl Shard {
    #[inline]
    pub fn group_of(&self, row: usize) -> PyResult<usize> {
        let group = self.rows.partition_point(|&start| start <= row) - 1;
        let is_there = group < self.groups();
        is_there.then_some(group).ok_or_else(|| PyValueError::new_err("the shard has no such row"))
    }

    pub fn rows_of(&self, group: usize) -> Range<usize> {
        self.rows[group]..self.rows[group + 1]
    }

    #[inline]
    pub fn bytes_of(&self, group: usize) -> &[u8] {
        &self.content.bytes()[self.offsets[group]..self.offsets[group + 1]]
    }

    /// Follows each read of a group. Fails if the file was rewritten or cut short since it was opened.
    #[inline]
    pub fn check_unchanged(&self, group: usize) -> PyResult<()> {
        fence(Acquire);
        if fingerprint(self.content.bytes()) == self.fingerprint
            && (self.trailers.as_ref())
                .is_none_or(|all| self.bytes_of(group).ends_with(&all[group]))
        {
            return Ok(());
        }
        Err(self.changed())
    }

    /// As [`Shard::check_unchanged`], for what takes a system call and so follows a batch of reads.
    pub fn check_stamp(&self) -> PyResult<()> {
        if self.stamp.as_ref().is_some_and(was_written_since) {
            Err(self.changed())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn changed(&self) -> PyErr {
        let why = format!("the file was changed or lost while it was open, in {}", self.name);
        UnpackError::new_err(why)
    }

    /// Whether a read of a group that has been checked takes all of it from the disk.
    #[inline]
    fn is_read_whole(&self, group: usize, usage: Use) -> bool {
        self.bytes_of(group).len() <= SMALL_GROUP
            || (usage == Use::Whole && self.rows_of(group).len() == 1)
    }

    /// Asks for a group's pages in one request, if it is new or the cache may have lost it.
    #[inline]
    pub fn prefetch(&self, group: usize, usage: Use, is_cold: bool) {
        if (is_cold || !self.checked[group].load(Relaxed)) && self.is_read_whole(group, usage) {
            raw::read_ahead(self.bytes_of(group));
        }
    }

    /// The header of a group, whose checksum is checked if this is the first read of it.
    #[inline(always)]
    pub fn open(&self, py: Python, group: usize) -> Result<Header> {
        let header = self.header(group)?;
        if !self.checked[group].load(Relaxed) {
            // A large sample, of which `prefetch` may have left all to be read page by page.
            let bytes = self.bytes_of(group);
            if header.checksum && bytes.len() > SMALL_GROUP && self.rows_of(group).len() == 1 {
                raw::read_ahead(bytes);
            }
            self.frame(py, group, header, None)?.check_checksum(py)?;
            self.checked[group].store(true, Relaxed);
        }
        Ok(header)
    }

    #[inline]
    pub fn sample<'py>(
        &self,
        py: Python<'py>,
        (group, row): (usize, usize),
        options: &UnpackOptions<'py>,
    ) -> PyResult<Object<'py>> {
        let read = || {
            let frame = self.frame(py, group, self.open(py, group)?, options.max_size)?;
            let span = self.span(&frame.reader(), group, row..row + 1)?;
            let mut decoder = Decoder::new(py, &frame, options);
            Ok(decoder.run(Some(&[span]), &mut frame.budget(None))?.swap_remove(0))
        };
        read().map_err(|fault| self.blame(py, group, fault))
    }

    #[inline(always)]
    fn header(&self, group: usize) -> Result<Header> {
        let header = Header::parse(self.bytes_of(group))?;
        if header.length != self.bytes_of(group).len() {
            return Err(Error::damaged("it is not as long as the shard's index says", 8).into());
        }
        Ok(header)
    }

    #[inline(always)]
    pub fn frame(
        &self,
        py: Python,
        group: usize,
        header: Header,
        max_size: Option<usize>,
    ) -> Result<Reading> {
        let source = self.content.part(py, self.offsets[group]..self.offsets[group + 1]);
        Ok(Reading::new(py, Frame::of(source, header), max_size)?)
    }

    /// Where `rows` of the shard are in their group's frame.
    #[inline(always)]
    pub fn span(&self, reader: &Reader, group: usize, rows: Range<usize>) -> Result<Span> {
        let (all, first) = (reader.list()?, self.rows[group]);
        if all.count() != self.rows_of(group).len() {
            let what = "it has not as many samples as the shard's index says";
            return Err(Error::damaged(what, reader.header.root).into());
        }
        Ok(Span::new(all.column, all.start + (rows.start - first)..all.start + (rows.end - first)))
    }

    /// Adds the file's name to an `UnpackError`.
    #[cold]
    pub fn blame(&self, py: Python, group: usize, fault: BoxedError) -> PyErr {
        let error = PyErr::from(fault);
        let named = || {
            let (cause, path) =
                (error.value(py).getattr("cause")?, error.value(py).getattr("path")?);
            let place = format!(", in the frame at byte {} of {}", self.offsets[group], self.name);
            let named = UnpackError::new_err((cause.add(place)?.unbind(), path.unbind()));
            named.set_cause(py, error.cause(py));
            Ok(named)
        };
        if error.is_instance_of::<UnpackError>(py) {
            named().unwrap_or_else(|it| it)
        } else {
            error
        }
    }
}

/// A file that has been replaced or removed is still whole in its map.
#[cfg(unix)]
fn was_written_since((path, inode, time): &Stamp) -> bool {
    use std::os::unix::fs::MetadataExt;
    std::fs::metadata(path).is_ok_and(|now| {
        let written = i128::from(now.mtime()) * 1_000_000_000 + i128::from(now.mtime_nsec());
        u128::from(now.ino()) == *inode && written != *time
    })
}

#[cfg(not(unix))]
fn was_written_since(_: &Stamp) -> bool {
    false
}

/// The end of the first header and the end of the last frame, each of which is a checksum.
#[inline]
fn fingerprint(content: &[u8]) -> u128 {
    let end_of = |bytes: &[u8]| bytes.last_chunk().map_or(0, |&word| u64::from_le_bytes(word));
    u128::from(end_of(content.get(..HEADER_SIZE).unwrap_or_default())) << 64
        | u128::from(end_of(content))
}

/// The first samples of `span`, each built alone, so that none shares an object with another.
fn unshared<'py>(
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

/// A sample owns its arrays unless the caller says otherwise: it may be changed, and keeps no map.
#[inline]
pub fn sample_options<'py>(keywords: Option<&Keywords<'py>>) -> PyResult<UnpackOptions<'py>> {
    UnpackOptions { copy: true, ..UnpackOptions::default() }.with(keywords)
}
