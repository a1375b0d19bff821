//! The state of a frame that is being planned, which the row encoder and the column encoder share.

use std::mem::replace;
use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::dtype::Plain;
use treepack_format::grow::Grow;
use treepack_format::{
    ArrayLayout, ArrayStyle, DtypeField, Ending, FrameLayout, Library, SeenArrays, Writer,
};

use super::blank::Blank;
use super::guard::Guard;
use crate::errors::Result;
use crate::raw::{self, Array, Image, Kept, Object, Piece, Spare};
use crate::runtime::Interrupts;
use crate::types::KindCache;

/// A shorter list of numbers is written in its row, as tagged values.
const MIN_NUMBER_COLUMN: usize = 32;

static WRITER: Kept<Writer> = Kept::new();
static NUMBERS: Spare<i64> = Spare::new();

pub struct FrameBuilder<'py> {
    pub writer: Box<Writer>,
    pub kinds: KindCache,
    /// Scratch space for a column of ints or floats.
    pub numbers: Vec<i64>,
    pub data: Data,
    /// The NumPy arrays that may appear again, by address. Their pieces keep them alive.
    pub seen_arrays: SeenArrays<usize>,
    pub guard: Guard<'py>,
    pub interrupts: Interrupts<'py>,
    /// Whether the tree may hold a [`Blank`], an array that the sender fills in place later.
    pub allows_blanks: bool,
    /// Whether the survey has run, so that it is known which of the remaining objects appear twice.
    pub is_surveyed: bool,
    /// Whether the frame is a dataset's sample, which `gather` will copy. It copies a column much
    /// faster than tagged values.
    pub will_be_gathered: bool,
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
            writer: WRITER.take(py).unwrap_or_else(new_writer),
            kinds: KindCache::default(),
            numbers: Vec::new(),
            seen_arrays: SeenArrays::default(),
            guard: Guard::default(),
            data: Data::default(),
            interrupts: Interrupts::new(py),
            allows_blanks,
            is_surveyed: false,
            will_be_gathered: false,
        }
    }

    /// The frame as a `bytes` object, if it is short and has no device arrays.
    #[inline(always)]
    pub fn short_frame(&mut self, py: Python<'py>, root: usize) -> Option<PyResult<Object<'py>>> {
        let Data { pieces, has_holes: false, .. } = &self.data else { return None };
        self.writer.finish_in_place(
            root,
            #[inline(always)]
            |head, length| {
                if head.len() == length {
                    return raw::new_bytes(py, head);
                }
                Image::short_frame(py, head, pieces, length)
            },
        )
    }

    /// Ends the frame, as [`Writer::finish`] does.
    #[inline(always)]
    pub fn finish(
        &mut self,
        py: Python,
        root: usize,
        ending: Ending,
    ) -> Result<(FrameLayout, Vec<u8>)> {
        Ok(replace(&mut *self.writer, Writer::new(Image::spare_head(py))).finish(root, ending)?)
    }

    /// Keeps the writer and the scratch space for the next call. The frame must have been ended.
    #[inline(always)]
    pub fn release(self, py: Python) -> Data {
        keep(py, self.writer, self.numbers);
        self.data
    }

    /// Like [`Self::release`], once the data has been copied.
    #[inline(always)]
    pub fn discard(self, py: Python) {
        keep(py, self.writer, self.numbers);
        if self.data.pieces.capacity() > 0 {
            Image::release_data(py, self.data.pieces);
        } else {
            // Nothing is added to the data before `Data::begin`, which gives it pieces. So it owns
            // no memory, and dropping it would take a while to find that out.
            std::mem::forget(self.data);
        }
    }

    /// Empties `numbers`, and gives it the capacity for `count`.
    pub fn reserve_numbers(&mut self, py: Python, count: usize) -> Result {
        if self.numbers.capacity() == 0 {
            self.numbers = NUMBERS.take(py);
        }
        self.numbers.clear();
        Ok(self.numbers.checked_reserve(count)?)
    }

    /// The length from which a list of numbers gets a column.
    #[inline(always)]
    pub fn min_number_column(&self) -> usize {
        if self.will_be_gathered { 2 } else { MIN_NUMBER_COLUMN }
    }

    /// Writes a column of one array. Returns `None`, having written nothing, unless the array has a
    /// plain dtype, C order and at least one axis, and is not in the frame already.
    #[inline(always)]
    pub fn write_array(&mut self, array: Array, may_repeat: bool) -> Result<Option<usize>> {
        let (dtype, (_, rank, order)) = (array.dtype(), array.signature());
        let plain = raw::plain_dtype(&dtype).filter(|_| rank > 0 && order == raw::Order::C);
        let Some(plain) = plain else { return Ok(None) };
        if may_repeat && !self.seen_arrays.add_alone(&self.writer, array.object_address())? {
            return Ok(None);
        }
        self.data.reserve_piece(dtype.py())?;
        Piece::push_array(&mut self.data.pieces, array, order, None);
        Ok(array.with_shape(|shape| self.data.write_last(&mut self.writer, plain, rank, shape)))
    }

    /// Like [`Self::write_array`], for a blank.
    pub fn write_blank(&mut self, py: Python, blank: &Blank) -> Result<Option<usize>> {
        let plain = blank.plain.filter(|_| self.allows_blanks && !blank.shape.is_empty());
        let Some(plain) = plain else { return Ok(None) };
        self.data.reserve_piece(py)?;
        let (shape, data) = (&blank.shape, &mut self.data);
        data.pieces.push(Piece::blank(plain.item_size() * shape.iter().product::<usize>()));
        Ok(data.write_last(&mut self.writer, plain, shape.len() as u8, shape))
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

    #[inline(always)]
    fn reserve_piece(&mut self, py: Python) -> Result {
        self.begin(py);
        Ok(self.pieces.checked_reserve(1)?)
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

#[inline(always)]
fn keep(py: Python, writer: Box<Writer>, numbers: Vec<i64>) {
    if numbers.capacity() > 0 {
        NUMBERS.give(py, numbers);
    }
    WRITER.give(py, writer);
}

#[cold]
#[expect(clippy::unnecessary_box_returns, reason = "the allocation belongs on the cold path")]
fn new_writer() -> Box<Writer> {
    Box::new(Writer::new(Vec::new()))
}
