//! A short cut for columns of one common value, which is all that a small message is made of.
//!
//! It accepts only what the general reader accepts, at the same cost, and leaves it all the rest.

use crate::arrays::{BUFFER_ALIGNMENT, STACKED};
use crate::dtype::Plain;
use crate::terms::kind;
use crate::{BlobKind, HEADER_SIZE, Library, Reader, cost};

const MAX_RANK: usize = 4;

#[derive(Debug, Clone, Copy)]
pub enum Single<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float([u8; 8]),
    /// Not yet checked to be UTF-8.
    Str(&'a [u8]),
    /// A NumPy array in C order, whose shape is the first `rank` of `dims`.
    Array {
        dtype: Plain,
        rank: u8,
        dims: [usize; MAX_RANK],
        bytes: &'a [u8],
    },
}

impl<'a> Reader<'a> {
    /// The only item of the column at `position`, and what it costs.
    #[inline(always)]
    pub(crate) fn single(&self, position: usize) -> Option<(Single<'a>, usize)> {
        let (before, column) = self.structure.split_at_checked(position)?;
        let &[kind, 1, ref fields @ ..] = column else { return None };
        let (before, mut fields) = (before.get(HEADER_SIZE..)?, Fields(fields));
        Some(match kind {
            kind::STR => {
                let size = fields.varint()?;
                let bytes = before.get(before.len().checked_sub(size)?..)?;
                (fields.constant()? == size).then_some(())?;
                (Single::Str(bytes), cost::blobs(BlobKind::Str, 1, size))
            }
            kind::INT => {
                let zigzag = fields.constant()? as i64;
                (Single::Int((zigzag >> 1) ^ -(zigzag & 1)), cost::NUMBER)
            }
            kind::FLOAT => (Single::Float(*fields.0.first_chunk()?), cost::NUMBER),
            kind::NONE => (Single::None, cost::SLOT),
            kind::BOOL => match fields.constant()? {
                zigzag @ (0 | 2) => (Single::Bool(zigzag == 2), cost::SLOT),
                _ => return None,
            },
            kind::ARRAY => return self.single_array(fields),
            _ => return None,
        })
    }

    #[inline(always)]
    fn single_array(&self, fields: Fields) -> Option<(Single<'a>, usize)> {
        const NUMPY: u8 = Library::NUMPY.0;
        let &[STACKED, NUMPY, 0, code, rank @ 1..=4, ref fields @ ..] = fields.0 else {
            return None;
        };
        let (dtype, mut fields) = (Plain::from_code(code)?, Fields(fields));
        let base = fields.varint().filter(|base| base.is_multiple_of(BUFFER_ALIGNMENT))?;
        let mut dims = [1; MAX_RANK];
        let trailing = &mut dims[1..rank.into()];
        match fields.byte()? {
            0 => trailing.fill(fields.varint().filter(|zigzag| zigzag & 1 == 0)? / 2),
            1 => trailing
                .iter_mut()
                .try_for_each(|dim| fields.byte().map(|byte| *dim = byte.into()))?,
            _ => return None,
        }
        dims[0] = fields.constant()?;
        // Empty arrays have a bound of their own to keep.
        let size = dims.iter().try_fold(dtype.item_size(), |size, &dim| {
            size.checked_mul(dim).filter(|&size| size > 0)
        })?;
        let bytes = self.data(base..base.checked_add(size)?).ok()?;
        Some((Single::Array { dtype, rank, dims, bytes }, cost::arrays(1, rank.into(), 0)))
    }
}

#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Only those below 2^63.
    #[inline(always)]
    fn varint(&mut self) -> Option<usize> {
        let mut value = 0;
        for index in 0..9 {
            let byte = self.byte()?;
            value |= usize::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    /// The varint of constant ints or offsets.
    #[inline(always)]
    fn constant(&mut self) -> Option<usize> {
        self.byte().filter(|&code| code == 0).and_then(|_| self.varint())
    }
}
