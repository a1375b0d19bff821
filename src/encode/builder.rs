//! The state of a frame that is being planned, which the short cut and the encoder share.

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
    /// Scratch space for a column of ints or floats.
    pub numbers: Vec<i64>,
    pub data: Data,
    pub interrupts: Interrupts<'py>,
    /// Whether the tree may hold a [`Blank`], an array that the sender fills in place later.
    pub allows_blanks: bool,
    /// Whether the survey has run, so that it is known which of the remaining objects appear twice.
    pub is_surveyed: bool,
}

/// The memory that will be copied into the frame when the plan is filled.
#[derive(Default)]
pub struct Data {
    /// The content of the data section, after one placeholder for the structure. Empty until
    /// [`Data::begin`] is called.
    pub pieces: Vec<Piece>,
    /// Whether any piece is in device memory.
    pub has_holes: bool,
    /// The strings that are copied from their objects straight into gaps in the structure.
    pub gaps: Vec<Piece>,
    /// The addresses of memory in the tree that was copied during planning, and so belongs to no
    /// piece.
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

    /// Returns the scratch buffers to their pools, for the next call.
    #[inline(always)]
    pub fn release(&mut self, py: Python) {
        LINKS.give(py, take(&mut self.links));
        NUMBERS.give(py, take(&mut self.numbers));
        self.names.release(py);
    }
}

impl Data {
    /// Adds the placeholder. This must be called before the first piece is added.
    #[inline]
    pub fn begin(&mut self, py: Python) {
        if self.pieces.is_empty() {
            self.pieces = Image::spare_data(py);
        }
    }

    /// Writes a column of one array. Returns `None`, having written nothing, unless the array has a
    /// plain dtype, C order and at least one axis, or if memory runs out.
    #[inline]
    pub fn write_array(&mut self, writer: &mut Writer, array: Array) -> Option<usize> {
        let (dtype, (_, rank @ 1.., order)) = (array.dtype(), array.signature()) else {
            return None;
        };
        let plain = raw::plain_dtype(&dtype).filter(|_| order == raw::Order::C)?;
        self.reserve_piece(dtype.py())?;
        Piece::push_array(&mut self.pieces, array, order, None);
        array.with_shape(|shape| self.write_last(writer, plain, rank, shape))
    }

    /// Like [`Data::write_array`], for a blank.
    pub fn write_blank(&mut self, py: Python, writer: &mut Writer, blank: &Blank) -> Option<usize> {
        let plain = blank.plain.filter(|_| !blank.shape.is_empty())?;
        self.reserve_piece(py)?;
        self.pieces.push(Piece::blank(plain.item_size() * blank.shape.iter().product::<usize>()));
        self.write_last(writer, plain, blank.shape.len() as u8, &blank.shape)
    }

    #[inline(always)]
    fn reserve_piece(&mut self, py: Python) -> Option<()> {
        self.begin(py);
        self.pieces.checked_reserve(1).ok()
    }

    /// Assigns an offset to the last piece, and writes its column.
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
