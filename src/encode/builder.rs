//! A frame as it is being written, first by the short cut and then by the encoder.

use std::mem::take;
use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::dtype::Plain;
use treepack_format::grow::Grow;
use treepack_format::{ArrayLayout, ArrayStyle, DtypeField, Library, Writer};

use super::blank::Blank;
use super::names::Names;
use crate::raw::{self, Array, Image, Piece, Spare};
use crate::runtime::Interrupts;
use crate::types::KindCache;

static LINKS: Spare<usize> = Spare::new();
static NUMBERS: Spare<i64> = Spare::new();

pub struct FrameBuilder<'py> {
    pub writer: Writer,
    pub names: Names<'py>,
    pub kinds: KindCache,
    /// The positions of the finished children of each open column.
    pub links: Vec<usize>,
    pub numbers: Vec<i64>,
    pub data: Data,
    pub interrupts: Interrupts<'py>,
    pub allows_blanks: bool,
    /// Whether it is known which of the objects that are left are met twice.
    pub is_surveyed: bool,
}

/// The memory that the columns refer to.
#[derive(Default)]
pub struct Data {
    /// Empty, or the data section after one spare piece.
    pub pieces: Vec<Piece>,
    pub has_holes: bool,
    /// Long strings, which go from their objects straight to the frame.
    pub gaps: Vec<Piece>,
    /// Memory in the tree that was copied while planning, and so is in no piece.
    pub copied: Vec<Range<usize>>,
}

impl<'py> FrameBuilder<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>, allows_blanks: bool) -> Self {
        Self {
            writer: Writer::new(Image::spare_head(py)),
            names: Names::new(py),
            kinds: KindCache::default(),
            links: LINKS.take(py),
            numbers: NUMBERS.take(py),
            data: Data::default(),
            interrupts: Interrupts::new(py),
            allows_blanks,
            is_surveyed: false,
        }
    }

    /// Keeps the room that it worked in for the next call.
    #[inline(always)]
    pub fn release(&mut self, py: Python) {
        LINKS.give(py, take(&mut self.links));
        NUMBERS.give(py, take(&mut self.numbers));
        self.names.release(py);
    }
}

impl Data {
    /// To be called before the first piece is added.
    #[inline]
    pub fn begin(&mut self, py: Python) {
        if self.pieces.is_empty() {
            self.pieces = Image::spare_data(py);
        }
    }

    /// Writes a column of one array, if it is plain and there is room.
    #[inline]
    pub fn write_array(&mut self, writer: &mut Writer, array: Array) -> Option<usize> {
        let (dtype, (_, rank @ 1.., order)) = (array.dtype(), array.signature()) else {
            return None;
        };
        let plain = raw::plain_dtype(&dtype).filter(|_| order == raw::Order::C)?;
        self.make_room(dtype.py())?;
        Piece::push_array(&mut self.pieces, array, order, None);
        array.with_shape(|shape| self.write_last(writer, plain, rank, shape))
    }

    /// Likewise.
    pub fn write_blank(&mut self, py: Python, writer: &mut Writer, blank: &Blank) -> Option<usize> {
        let plain = blank.plain.filter(|_| !blank.shape.is_empty())?;
        self.make_room(py)?;
        self.pieces.push(Piece::blank(plain.item_size() * blank.shape.iter().product::<usize>()));
        self.write_last(writer, plain, blank.shape.len() as u8, &blank.shape)
    }

    #[inline(always)]
    fn make_room(&mut self, py: Python) -> Option<()> {
        self.begin(py);
        self.pieces.checked_reserve(1).ok()
    }

    /// The column of the piece that was added last.
    #[inline(always)]
    fn write_last(
        &mut self,
        writer: &mut Writer,
        plain: Plain,
        rank: u8,
        shape: &[usize],
    ) -> Option<usize> {
        let piece = self.pieces.last_mut()?;
        piece.offset = writer.reserve(piece.size());
        let (style, (ends, trailing)) =
            (ArrayStyle::plain(Library::NUMPY, rank), shape.split_at(1));
        let layout = ArrayLayout::Stacked { trailing, ends };
        Some(writer.arrays(style, DtypeField::Plain(plain), piece.offset, layout))
    }
}
