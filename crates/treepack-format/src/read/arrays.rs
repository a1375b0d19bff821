//! Reading array columns: the shape of each item, and where its bytes are.

use std::ops::Range;

use smallvec::SmallVec;

use crate::dtype::{Dtype, Plain};
use crate::read::reader::Cursor;
use crate::{Axes, BlobKind, Error, Extensions, Ints, MAX_RANK, Offsets, Ranges, Reader, Result};

/// Every buffer starts at a multiple of this, which aligns it for any dtype.
pub(crate) const BUFFER_ALIGNMENT: usize = 16;
/// The flag of a column whose items are ranges of the rows of one array.
pub(crate) const STACKED: u8 = 8;
/// The flag of a column that stores an order of axes.
pub(crate) const PERMUTED: u8 = 16;
/// The dtype code that is followed by a link to a description.
pub(crate) const DESCRIBED: u8 = 0;

pub type Shape = SmallVec<[usize; 4]>;

/// The code of the library that an array came from. The format has rules only for the codes named
/// here. The Python package assigns the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Library(pub u8);

impl Library {
    pub const NUMPY: Self = Self(0);
    pub const NUMPY_SCALAR: Self = Self(3);
    pub const JAX: Self = Self(4);
}

/// What the items of an array column have in common, besides their dtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ArrayStyle {
    pub library: Library,
    /// The CUDA device that the arrays came from, or `None` for the host.
    pub device: Option<u32>,
    /// [`Self::FORTRAN`] and [`Self::MARKS`] bits.
    pub flags: u8,
    pub rank: u8,
    /// The order of the axes, if the arrays are in neither C nor Fortran order.
    pub axes: Option<Axes>,
}

impl ArrayStyle {
    pub const FORTRAN: u8 = 1;
    /// The flag bits whose meaning is up to the library, such as torch's `requires_grad`.
    pub const MARKS: u8 = 2 | 4;

    /// The style of host arrays in C order.
    #[inline]
    pub fn plain(library: Library, rank: u8) -> Self {
        Self { library, device: None, flags: 0, rank, axes: None }
    }

    #[inline]
    pub fn is_c_order(self) -> bool {
        !self.is_fortran() && self.axes.is_none()
    }

    pub fn is_fortran(self) -> bool {
        self.flags & Self::FORTRAN != 0
    }
}

/// The parsed fields of an array column.
#[derive(Debug, Clone, Copy)]
pub struct Arrays {
    pub style: ArrayStyle,
    dtype: StoredDtype,
    base: usize,
    /// In a stacked column, the dims after the first. Otherwise all dims of all items.
    dims: Ints,
    places: Places,
    origin: usize,
}

#[derive(Debug, Clone, Copy)]
enum StoredDtype {
    Plain(Plain),
    Described(usize),
}

/// How the items are located: as ranges of rows if stacked, and otherwise by byte offsets.
#[derive(Debug, Clone, Copy)]
enum Places {
    Rows(Offsets),
    Starts(Ints),
}

/// One array: its shape, and its bytes as a range of the data section.
#[derive(Debug)]
pub struct Placement {
    pub shape: Shape,
    pub bytes: Range<usize>,
}

impl Arrays {
    #[inline(always)]
    pub(crate) fn parse(cursor: &mut Cursor, reader: &Reader, count: usize) -> Result<Self> {
        let flags = cursor.byte(reader)?;
        let library = Library(cursor.byte(reader)?);
        let device = u32::try_from(cursor.varint(reader)?);
        let dtype = match cursor.byte(reader)? {
            DESCRIBED => StoredDtype::Described(cursor.link(reader)?),
            code => StoredDtype::Plain(
                Plain::from_code(code).ok_or_else(|| cursor.damaged("a dtype is unknown"))?,
            ),
        };
        let rank = cursor.byte(reader)?;
        let base = cursor.varint(reader)?;
        let device = device.map_err(|_| cursor.damaged("an array's device is impossible"))?;
        let mut style = ArrayStyle::plain(library, rank);
        (style.device, style.flags) = (device.checked_sub(1), flags & !STACKED);
        if flags & (PERMUTED | ArrayStyle::FORTRAN) == PERMUTED
            && reader.header.extensions.has(Extensions::PERMUTED_AXES)
        {
            style.axes = Axes::new(reader.read(cursor.skip(reader, rank.into(), 1)?, rank.into())?);
            style.flags &= !style.axes.map_or(0, |_| PERMUTED);
        }
        let (rank, stacked) = (usize::from(rank), flags & STACKED != 0);
        if style.flags & !(ArrayStyle::FORTRAN | ArrayStyle::MARKS) != 0
            || rank > MAX_RANK
            || (stacked && (rank == 0 || !style.is_c_order()))
            || (library == Library::NUMPY_SCALAR && rank != 0)
            || !base.is_multiple_of(BUFFER_ALIGNMENT)
        {
            return Err(cursor.damaged("an array's flags, rank, axes or base are impossible"));
        }
        let dims = if stacked { rank - 1 } else { count.saturating_mul(rank) };
        let dims = Ints::parse(cursor, reader, dims)?;
        let places = if stacked {
            Places::Rows(Offsets::parse(cursor, reader, count)?)
        } else {
            Places::Starts(Ints::parse(cursor, reader, count)?)
        };
        Ok(Self { style, dtype, base, dims, places, origin: cursor.origin })
    }

    #[inline]
    pub fn dtype(&self, reader: &Reader) -> Result<Dtype> {
        match self.dtype {
            StoredDtype::Plain(plain) => Ok(Dtype::Plain(plain)),
            StoredDtype::Described(position) => Dtype::parse(self.description(reader)?, position),
        }
    }

    #[inline]
    pub fn plain_dtype(&self) -> Option<Plain> {
        if let StoredDtype::Plain(plain) = self.dtype { Some(plain) } else { None }
    }

    /// The stored description of the dtype, which is empty for a plain dtype.
    pub fn description<'a>(&self, reader: &Reader<'a>) -> Result<&'a [u8]> {
        match self.dtype {
            StoredDtype::Plain(_) => Ok(&[]),
            StoredDtype::Described(position) => reader.first_blob(position, BlobKind::Bytes),
        }
    }

    /// Returns `items` as one array, with the range of its rows that each item takes. Returns
    /// `None` if the column is not stacked.
    #[inline(always)]
    pub fn stack<'a>(
        &self,
        reader: &Reader<'a>,
        items: Range<usize>,
        item_size: usize,
    ) -> Result<Option<(Placement, Ranges<'a>)>> {
        let Places::Rows(offsets) = self.places else { return Ok(None) };
        let (rows, mut shape) = (offsets.load(reader, items)?, self.blank_shape());
        let (bytes, _) = self.locate_rows(reader, &rows.extent, item_size, &mut shape)?;
        Ok(Some((Placement { shape, bytes }, rows)))
    }

    /// A shape of the column's rank, whose dims are yet to be set.
    #[inline(always)]
    fn blank_shape(&self) -> Shape {
        let rank = usize::from(self.style.rank);
        if rank <= 4 { Shape::from_buf_and_len([0; 4], rank) } else { Shape::from_elem(0, rank) }
    }

    /// Returns the bytes of `rows` of a stacked column and the size of one row, and sets `shape` to
    /// the shape of those rows.
    #[inline(always)]
    fn locate_rows(
        &self,
        reader: &Reader,
        rows: &Range<usize>,
        item_size: usize,
        shape: &mut [usize],
    ) -> Result<(Range<usize>, usize)> {
        let count = rows.end - rows.start;
        // `bound` is the overflow check of `Self::size`.
        let (mut row_size, mut bound) = (item_size, item_size.max(1).saturating_mul(count.max(1)));
        shape[0] = count;
        if shape.len() > 1 {
            let trailing = self.dims.load(reader, 0..shape.len() - 1)?;
            for (axis, dim) in shape[1..].iter_mut().enumerate() {
                *dim = trailing.size(axis);
                (row_size, bound) =
                    (row_size.wrapping_mul(*dim), bound.saturating_mul(1.max(*dim)));
            }
        }
        if bound > isize::MAX as usize {
            return Err(self.too_large());
        }
        Ok((self.locate(reader, rows.start.saturating_mul(row_size), count * row_size)?, row_size))
    }

    /// Calls `each` with the shape of every item, and the item's range in the data section.
    #[inline(always)]
    pub fn try_for_each<E: From<Error>>(
        &self,
        reader: &Reader,
        items: Range<usize>,
        item_size: usize,
        mut each: impl FnMut(&[usize], Range<usize>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut shape = self.blank_shape();
        let shape = shape.as_mut_slice();
        if let Places::Rows(offsets) = self.places {
            let rows = offsets.load(reader, items.clone())?;
            let (bytes, row_size) = self.locate_rows(reader, &rows.extent, item_size, shape)?;
            if items.len() == 1 {
                return each(shape, bytes);
            }
            for rows in rows {
                let rows = rows?;
                shape[0] = rows.len();
                each(
                    shape,
                    bytes.start + rows.start * row_size..bytes.start + rows.end * row_size,
                )?;
            }
        } else if let Places::Starts(starts) = self.places {
            let rank = usize::from(self.style.rank);
            let dims = items.start.saturating_mul(rank)..items.end.saturating_mul(rank);
            let (dims, starts) = (self.dims.load(reader, dims)?, starts.load(reader, items)?);
            let alignment = 1 << (item_size | BUFFER_ALIGNMENT).trailing_zeros();
            for item in 0..starts.count {
                for (axis, dim) in shape.iter_mut().enumerate() {
                    *dim = dims.size(item * rank + axis);
                }
                let start = starts.size(item);
                if !start.is_multiple_of(alignment) {
                    return Err(Error::damaged("an array is misaligned", self.origin).into());
                }
                each(shape, self.locate(reader, start, self.size(shape, item_size)?)?)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn locate(&self, reader: &Reader, start: usize, size: usize) -> Result<Range<usize>> {
        let start = self.base.saturating_add(start);
        let end = start.saturating_add(size);
        if end > reader.header.data_size {
            return Err(Error::damaged("an array lies outside the data", self.origin));
        }
        Ok(start..end)
    }

    /// The size of an array in bytes. The overflow check counts each zero as 1, because the strides
    /// of an empty array must fit an `isize` too.
    #[inline(always)]
    fn size(&self, shape: &[usize], item_size: usize) -> Result<usize> {
        let bound =
            shape.iter().fold(item_size.max(1), |size, &dim| size.saturating_mul(dim.max(1)));
        if bound > isize::MAX as usize {
            return Err(self.too_large());
        }
        Ok(shape.iter().product::<usize>() * item_size)
    }

    #[inline(always)]
    fn too_large(&self) -> Error {
        Error::damaged("an array's shape is too large", self.origin)
    }
}
