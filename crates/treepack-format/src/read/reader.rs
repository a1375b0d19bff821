//! Bounds-checked access to a frame's *image* (its uncompressed bytes), and to the varints and
//! links in the image.

use std::ops::Range;
use std::sync::Mutex;

use foldhash::HashMap;

use crate::cost::{Budget, default_limit};
use crate::{Error, HEADER_SIZE, Header, Result, Span};

/// Provides the image of a compressed frame, and decompresses blocks on demand.
pub trait Pager {
    /// Returns exactly the bytes of `range`, which lies inside the image.
    fn read(&self, range: Range<usize>) -> Result<&[u8]>;
}

/// The last item that was read in each mixed column. Reading the next item then needs no counting
/// of tags.
#[derive(Debug, Default)]
pub struct Bookmarks(pub(crate) Mutex<HashMap<usize, Bookmark>>);

#[derive(Debug)]
pub(crate) struct Bookmark {
    /// The index of an item in the mixed column.
    pub at: usize,
    /// For each variant, its first item at or after `at`.
    pub next: Vec<Span>,
}

/// A reader of one frame. It reads lazily, and validates everything that it reads.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub header: &'a Header,
    /// The header and the structure of an uncompressed frame, which serve most reads without a call
    /// to the pager. Empty if the frame is compressed.
    pub(crate) structure: &'a [u8],
    image: Image<'a>,
    pub(crate) bookmarks: Option<&'a Bookmarks>,
    max_size: Option<usize>,
}

#[derive(Clone, Copy)]
enum Image<'a> {
    Plain(&'a [u8]),
    Paged(&'a dyn Pager),
}

impl<'a> Reader<'a> {
    /// A reader of an uncompressed frame.
    pub fn plain(header: &'a Header, frame: &'a [u8]) -> Self {
        let frame = frame.get(header.legend_size..).unwrap_or_default();
        let structure = frame.get(..header.structure().end).unwrap_or_default();
        Self { header, structure, image: Image::Plain(frame), bookmarks: None, max_size: None }
    }

    /// A reader of a compressed frame.
    pub fn paged(header: &'a Header, pager: &'a dyn Pager) -> Self {
        Self { header, structure: &[], image: Image::Paged(pager), bookmarks: None, max_size: None }
    }

    /// Makes the reader remember its place in mixed columns, which speeds up reading a few items at
    /// a time.
    #[must_use]
    pub fn with_bookmarks(self, bookmarks: Option<&'a Bookmarks>) -> Self {
        Self { bookmarks, ..self }
    }

    /// Replaces the default limit on the memory of each read.
    #[must_use]
    pub fn with_max_size(self, max_size: Option<usize>) -> Self {
        Self { max_size, ..self }
    }

    #[inline]
    pub fn budget(&self) -> Budget {
        Budget::new(self.max_size.unwrap_or_else(|| default_limit(self.header.length)))
    }

    /// The bytes of `range`, counted from the start of the data section.
    #[inline]
    pub fn data(&self, range: Range<usize>) -> Result<&'a [u8]> {
        let section = self.header.data();
        if range.start > range.end || range.end > section.len() {
            return Err(Error::damaged("an array lies outside the data", section.start));
        }
        self.image(section.start + range.start..section.start + range.end)
    }

    /// Reads `size` bytes of the structure, from position `at`.
    #[inline]
    pub(crate) fn read(&self, at: usize, size: usize) -> Result<&'a [u8]> {
        let range = at..at.saturating_add(size);
        match self.structure.get(range.clone()) {
            Some(bytes) => Ok(bytes),
            None => self.read_paged(range),
        }
    }

    #[inline(never)]
    fn read_paged(&self, range: Range<usize>) -> Result<&'a [u8]> {
        if range.start < HEADER_SIZE || range.end > self.header.structure().end {
            return Err(Error::damaged("a column lies outside the structure", range.start));
        }
        self.image(range)
    }

    #[inline]
    fn image(&self, range: Range<usize>) -> Result<&'a [u8]> {
        match self.image {
            Image::Plain(frame) => frame
                .get(range.clone())
                .ok_or(Error::Truncated { needed: range.end, available: frame.len() }),
            Image::Paged(pager) => pager.read(range),
        }
    }
}

/// Reads the fields of the column at `origin`, in order.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cursor {
    pub origin: usize,
    pub at: usize,
}

impl Cursor {
    pub fn damaged(&self, what: &'static str) -> Error {
        Error::damaged(what, self.origin)
    }

    #[inline]
    pub fn byte(&mut self, reader: &Reader) -> Result<u8> {
        let byte = match reader.structure.get(self.at) {
            Some(&byte) => byte,
            None => reader.read_paged(self.at..self.at.saturating_add(1))?[0],
        };
        self.at += 1;
        Ok(byte)
    }

    #[inline(always)]
    pub fn varint(&mut self, reader: &Reader) -> Result<usize> {
        match reader.structure.get(self.at..) {
            Some(&[byte @ 0..0x80, ..]) => {
                self.at += 1;
                Ok(byte.into())
            }
            Some(&[low, high @ 0..0x80, ..]) => {
                self.at += 2;
                Ok(usize::from(low & 0x7f) | (usize::from(high) << 7))
            }
            _ => self.long_varint(reader),
        }
    }

    #[inline(never)]
    fn long_varint(&mut self, reader: &Reader) -> Result<usize> {
        let origin = self.origin;
        read_varint(|| self.byte(reader))?
            .ok_or_else(|| Error::damaged("a varint is too long", origin))
    }

    #[inline(always)]
    pub fn link(&mut self, reader: &Reader) -> Result<usize> {
        let distance = self.varint(reader)?;
        match self.origin.checked_sub(distance) {
            Some(position) if distance > 0 && position >= HEADER_SIZE => Ok(position),
            _ => Err(self.damaged("a link does not point to an earlier column")),
        }
    }

    /// Skips `count` values of `width` bytes, and returns the position of the first.
    #[inline]
    pub fn skip(&mut self, reader: &Reader, count: usize, width: usize) -> Result<usize> {
        let start = self.at;
        self.at = start.saturating_add(count.saturating_mul(width));
        if self.at > reader.header.structure().end {
            return Err(self.damaged("a column runs past the structure"));
        }
        Ok(start)
    }

    /// Locates the `count` links that end a column.
    #[inline]
    pub fn links(self, reader: &Reader, count: usize) -> Result<Links> {
        // Each link takes at least a byte. Checking that bounds what a caller allocates for the
        // links.
        { self }.skip(reader, count, 1)?;
        Ok(Links { cursor: self, count })
    }
}

/// Links that have not been read yet. A link is the distance back to an earlier column.
#[derive(Debug, Clone, Copy)]
pub struct Links {
    cursor: Cursor,
    pub count: usize,
}

impl Links {
    /// The positions of the linked columns.
    pub fn iter<'r>(&self, reader: &'r Reader) -> impl Iterator<Item = Result<usize>> + 'r {
        let mut cursor = self.cursor;
        (0..self.count).map(move |_| cursor.link(reader))
    }
}

/// Reads a varint from the bytes that `next` gives. Returns `None` if it does not fit 64 bits.
#[inline]
pub(crate) fn read_varint(mut next: impl FnMut() -> Result<u8>) -> Result<Option<usize>> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = next()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((shift < 63 || byte <= 1).then_some(value));
        }
    }
    Ok(None)
}

#[inline]
pub(crate) fn write_varint(out: &mut Vec<u8>, value: usize) {
    let (block, size) = crate::write::out::varint(value);
    out.extend_from_slice(&block.to_le_bytes()[..size]);
}
