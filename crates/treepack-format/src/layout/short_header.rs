//! The 16-byte header of a small frame that has no checksum and no compression.
//!
//! After the magic come six 16-bit fields: the version, the features, the frame's length, the size
//! of the structure, the position of the root, and a check that makes all six XOR to `0xFFFF`.

use crate::{Error, MAGIC, Result};

pub(crate) const SIZE: usize = 16;
/// The length of a short frame, and the start of its data, are multiples of this. It keeps arrays
/// aligned for any dtype, in frames that are written end to end too.
pub(crate) const ALIGNMENT: usize = 16;
/// A longer frame gets the long header, which then costs next to nothing.
pub(crate) const MAX_LENGTH: usize = 32 << 10;
pub(super) const VERSION: u16 = 2;
/// A short frame has no legend to name a feature by, so it can have only the features that every
/// reader of this header knows: the bits from 8 to 4096.
pub(crate) const FEATURES: u32 = 0x1ff8;

/// The fields that differ between frames.
pub(super) struct Fields {
    pub features: u32,
    pub length: usize,
    pub structure_size: usize,
    pub root: usize,
}

/// Whether a header, of either kind, is a short one.
#[inline(always)]
pub(super) fn is_short(header: &[u8]) -> bool {
    header.get(MAGIC.len()..MAGIC.len() + 2) == Some(&VERSION.to_le_bytes())
}

impl Fields {
    /// `min_length` is the length of the shortest frame.
    #[inline(always)]
    pub fn parse(bytes: [u8; SIZE], min_length: usize) -> Result<Self> {
        let fields: [u16; 6] =
            std::array::from_fn(|field| u16::from_le_bytes(bytes.as_chunks().0[2 + field]));
        if fields.iter().fold(0, |check, field| check ^ field) != u16::MAX {
            return Err(Error::damaged("the header's checksum does not match", SIZE - 2));
        }
        let [_, features, length, structure_size, root, _] = fields.map(usize::from);
        let fields = Self { features: features as u32, length, structure_size, root };
        if fields.features & !FEATURES != 0 {
            return Err(Error::damaged("a short header cannot have these features", 6));
        }
        if length < min_length || !length.is_multiple_of(ALIGNMENT) {
            return Err(Error::damaged("its length is impossible", 8));
        }
        if fields.data_start() > length {
            return Err(Error::damaged("its sections do not fit its length", 10));
        }
        Ok(fields)
    }

    #[inline(always)]
    pub fn data_start(&self) -> usize {
        SIZE + self.structure_size.next_multiple_of(ALIGNMENT)
    }

    #[inline(always)]
    pub fn to_bytes(&self) -> [u8; SIZE] {
        let [length, structure_size, root] =
            [self.length, self.structure_size, self.root].map(|size| size as u16);
        let mut fields = [VERSION, self.features as u16, length, structure_size, root, 0];
        fields[5] = fields.iter().fold(u16::MAX, |check, field| check ^ field);
        let mut bytes = [0; SIZE];
        bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
        bytes[MAGIC.len()..].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
        bytes
    }
}
