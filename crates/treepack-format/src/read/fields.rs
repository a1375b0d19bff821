//! A minimal parser of column fields, for the short cuts on uncompressed frames. Each method
//! returns `None` for anything unusual or invalid, and the general reader then takes over.

use crate::HEADER_SIZE;

#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    /// The position of the column, which its links are relative to.
    pub origin: usize,
    pub rest: &'a [u8],
}

impl Fields<'_> {
    #[inline(always)]
    pub fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// Reads a varint, but only one below 2^63.
    #[inline(always)]
    pub fn varint(&mut self) -> Option<usize> {
        let (mut value, mut shift) = (usize::from(self.byte()?), 14);
        if value < 0x80 {
            return Some(value);
        }
        value ^= (usize::from(self.byte()?) ^ 1) << 7;
        while value >> shift != 0 {
            if shift == 63 {
                return None;
            }
            value ^= (usize::from(self.byte()?) ^ 1) << shift;
            shift += 7;
        }
        Some(value)
    }

    /// Reads a vector of ints or offsets that is stored as a single constant.
    #[inline(always)]
    pub fn constant(&mut self) -> Option<usize> {
        if self.byte()? == 0 { self.varint() } else { None }
    }

    #[inline(always)]
    pub fn link(&mut self) -> Option<usize> {
        let distance = self.varint()?;
        (distance.wrapping_sub(1) < self.origin - HEADER_SIZE).then(|| self.origin - distance)
    }
}
