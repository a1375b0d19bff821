//! A frame that is laid out but not yet written: pieces in order, with zeros between them.

use std::mem::take;
use std::ops::Range;

use crc32fast::Hasher;
use pyo3::prelude::*;
use treepack_format::Header;
use treepack_format::grow::{Grow, NoMemory};

use crate::raw::{Destination, Piece, Spare};

static HEAD: Spare<u8> = Spare::new();
static PIECES: Spare<Piece> = Spare::new();

pub struct Image {
    pieces: Vec<Piece>,
    /// What the pieces with no owner point into.
    head: Vec<u8>,
}

impl Image {
    /// An empty `head` for [`Image::new`].
    #[inline]
    pub fn spare_head(py: Python) -> Vec<u8> {
        HEAD.take(py)
    }

    /// Keeps the room of a `head` that no image was made of.
    #[inline]
    pub fn release_head(py: Python, head: Vec<u8>) {
        HEAD.give(py, head);
    }

    /// A `data` for [`Image::new`], with just the spare piece.
    #[inline]
    pub fn spare_data(py: Python) -> Vec<Piece> {
        let mut pieces = PIECES.take(py);
        pieces.push(Piece::unowned(0, &[]));
        pieces
    }

    /// `head` is the start of the frame less `gaps`, whose offsets are positions. Those of `data`
    /// count from the start of that section, and its first piece is spare.
    pub fn new(
        header: &Header,
        head: Vec<u8>,
        gaps: Vec<Piece>,
        mut data: Vec<Piece>,
    ) -> Result<Self, NoMemory> {
        let data_start = header.stored_data().start;
        for piece in &mut data {
            piece.offset += data_start;
        }
        let (mut front, mut at, mut rest) = (Vec::new(), 0, head.as_slice());
        for mut gap in gaps {
            gap.offset += header.legend_size;
            let (before, after) = rest.split_at(gap.offset - at);
            if !before.is_empty() {
                front.add(Piece::unowned(at, before))?;
            }
            (at, rest) = (gap.range().end, after);
            front.add(gap)?;
        }
        data[0] = Piece::unowned(at, rest);
        if !front.is_empty() {
            data.checked_reserve(front.len())?;
            data.splice(..0, front);
        }
        Ok(Self { pieces: data, head })
    }

    /// `pieces` are in order, and do not overlap.
    pub fn of_pieces(pieces: Vec<Piece>) -> Self {
        Self { pieces, head: Vec::new() }
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The pieces that end after `start`.
    #[inline]
    pub fn pieces_from(&self, start: usize) -> &[Piece] {
        &self.pieces[self.pieces.partition_point(|piece| piece.range().end <= start)..]
    }

    #[inline]
    pub fn pieces_in(&self, range: Range<usize>) -> &[Piece] {
        let pieces = self.pieces_from(range.start);
        &pieces[..pieces.partition_point(|piece| piece.offset < range.end)]
    }

    /// The only way to the bytes in `range`. Any Python code can have moved an array since it was
    /// planned: a hook, a destructor, a signal handler or another thread.
    #[inline]
    pub fn unmoved(&self, py: Python, range: Range<usize>) -> PyResult<Unmoved<'_>> {
        let pieces = self.pieces_in(range);
        Piece::check_unmoved(py, pieces).map(|()| Unmoved(pieces))
    }
}

/// Pieces whose memory has just been seen to be where it was.
pub struct Unmoved<'a>(&'a [Piece]);

impl Unmoved<'_> {
    /// Fills `out` with the bytes from `start` on, but for device bytes. When large, this releases
    /// the GIL. With `hash`, returns the CRC of what `out` then holds.
    #[inline]
    pub fn fill(
        &self,
        py: Python,
        start: usize,
        out: Destination,
        hash: bool,
    ) -> PyResult<Option<Hasher>> {
        out.fill_with(py, hash, |at, part| self.fill_here(start + at, part))
    }

    /// As [`Unmoved::fill`], on the calling thread alone.
    pub fn fill_here(&self, start: usize, mut out: Destination) {
        let (mut at, end) = (start, start + out.len());
        let pieces = &self.0[self.0.partition_point(|piece| piece.range().end <= start)..];
        for piece in pieces.iter().take_while(|piece| piece.offset < end) {
            if piece.offset > at {
                out.take(piece.offset - at).zero();
                at = piece.offset;
            }
            let size = piece.range().end.min(end).saturating_sub(at);
            if size > 0 {
                piece.write(at - piece.offset, out.take(size));
                at += size;
            }
        }
        out.zero();
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            self.pieces.drain(..).for_each(|piece| piece.release(py));
            PIECES.give(py, take(&mut self.pieces));
            HEAD.give(py, take(&mut self.head));
        });
    }
}
