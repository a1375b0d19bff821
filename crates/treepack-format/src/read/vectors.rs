//! Integer vectors and offsets, stored at the narrowest width that holds them.

use std::ops::Range;

use crate::read::reader::Cursor;
use crate::write::out::Out;
use crate::{Error, Reader, Result};

const CONSTANT: u8 = 0;
const SIGNED: u8 = 0x80;
const WIDEST_UNSIGNED: u8 = 8;

/// A stored vector of integers that has been located but not read.
#[derive(Debug, Clone, Copy)]
pub struct Ints {
    code: u8,
    /// The position of the first value or, in a constant vector, the constant.
    word: usize,
    count: usize,
    origin: usize,
}

impl Ints {
    /// A vector of one value.
    pub(crate) fn single(value: i64, origin: usize) -> Self {
        Self { code: CONSTANT, word: value as usize, count: 1, origin }
    }

    /// A vector of the one unsigned 64-bit value that is stored at `position`.
    pub(crate) fn single_unsigned_at(position: usize, origin: usize) -> Self {
        Self { code: WIDEST_UNSIGNED, word: position, count: 1, origin }
    }

    #[inline(always)]
    pub(crate) fn parse(cursor: &mut Cursor, reader: &Reader, count: usize) -> Result<Self> {
        let code = cursor.byte(reader)?;
        let word = match code {
            CONSTANT => {
                let zigzag = cursor.varint(reader)?;
                (zigzag >> 1) ^ (zigzag & 1).wrapping_neg()
            }
            _ if matches!(code & !SIGNED, 1 | 2 | 4 | 8) => {
                cursor.skip(reader, count, width(code))?
            }
            _ => return Err(cursor.damaged("an integer width is unknown")),
        };
        Ok(Self { code, word, count, origin: cursor.origin })
    }

    #[inline(always)]
    pub fn load<'a>(&self, reader: &Reader<'a>, range: Range<usize>) -> Result<IntSlice<'a>> {
        if range.start > range.end || range.end > self.count {
            return Err(Error::damaged("an index is out of range", self.origin));
        }
        let width = width(self.code);
        let bytes = match self.code {
            CONSTANT => &[],
            _ => reader.read(self.word + range.start * width, range.len() * width)?,
        };
        Ok(IntSlice { code: self.code, constant: self.word as i64, bytes, count: range.len() })
    }

    /// Reads one value as a size or an index.
    #[inline(always)]
    pub fn size(&self, reader: &Reader, index: usize) -> Result<usize> {
        Ok(self.load(reader, index..index.saturating_add(1))?.size(0))
    }
}

/// A bounds-checked range of the values of an [`Ints`].
#[derive(Debug, Clone, Copy)]
pub struct IntSlice<'a> {
    code: u8,
    constant: i64,
    bytes: &'a [u8],
    pub count: usize,
}

impl IntSlice<'_> {
    /// Whether the values are unsigned 64-bit, so that those which read as negative are really 2^63
    /// or more.
    pub fn is_u64(&self) -> bool {
        self.code == WIDEST_UNSIGNED
    }

    /// The least and greatest values that this width can hold, without reading any. Returns `None`
    /// for widths above 16 bits.
    pub fn narrow_bounds(&self) -> Option<(i64, i64)> {
        match self.code {
            CONSTANT => Some((self.constant, self.constant)),
            1 => Some((0, 0xff)),
            2 => Some((0, 0xffff)),
            0x81 => Some((-0x80, 0x7f)),
            0x82 => Some((-0x8000, 0x7fff)),
            _ => None,
        }
    }

    /// The least and greatest values.
    pub fn bounds(&self) -> (i64, i64) {
        let (mut least, mut most) = (i64::MAX, i64::MIN);
        let Ok(()) = self.try_for_each(|value| {
            (least, most) = (least.min(value), most.max(value));
            Ok::<_, std::convert::Infallible>(())
        });
        (least, most)
    }

    /// # Panics
    /// If `index` is not below `count`.
    #[inline(always)]
    pub fn get(&self, index: usize) -> i64 {
        let bytes = self.bytes;
        match self.code {
            CONSTANT => self.constant,
            1 => bytes[index].into(),
            2 => u16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            4 => u32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            0x81 => (bytes[index] as i8).into(),
            0x82 => i16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            0x84 => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            _ => i64::from_le_bytes(bytes.as_chunks().0[index]),
        }
    }

    /// Reads a value as a size or an index. A negative value wraps, and is then too large to pass
    /// any bounds check.
    #[inline(always)]
    pub fn size(&self, index: usize) -> usize {
        self.get(index) as usize
    }

    /// Calls `each` on every value. Values are widened a block at a time, because that vectorizes
    /// and leaves a single call of `each` to inline.
    #[inline]
    pub fn try_for_each<E>(&self, mut each: impl FnMut(i64) -> Result<(), E>) -> Result<(), E> {
        let mut block = [0; 32];
        for start in (0..self.count).step_by(block.len()) {
            let block = &mut block[..(self.count - start).min(32)];
            self.widen(start, block);
            for &value in &*block {
                each(value)?;
            }
        }
        Ok(())
    }

    /// Fills `out` with the values from `start` on.
    pub fn widen(&self, start: usize, out: &mut [i64]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [i64], read: impl Fn([u8; N]) -> i64) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &value)| *out = read(value));
        }
        let bytes = &self.bytes[start * width(self.code)..];
        match self.code {
            CONSTANT => out.fill(self.constant),
            1 => convert(bytes, out, |value| u8::from_le_bytes(value).into()),
            2 => convert(bytes, out, |value| u16::from_le_bytes(value).into()),
            4 => convert(bytes, out, |value| u32::from_le_bytes(value).into()),
            0x81 => convert(bytes, out, |value| i8::from_le_bytes(value).into()),
            0x82 => convert(bytes, out, |value| i16::from_le_bytes(value).into()),
            0x84 => convert(bytes, out, |value| i32::from_le_bytes(value).into()),
            _ => convert(bytes, out, i64::from_le_bytes),
        }
    }
}

/// Stored offsets, which describe adjacent ranges, that have been located but not read.
#[derive(Debug, Clone, Copy)]
pub struct Offsets(Ints);

impl Offsets {
    /// The one range from 0 to `end`.
    pub(crate) fn single(end: usize, origin: usize) -> Self {
        Self(Ints::single(end as i64, origin))
    }

    #[inline(always)]
    pub(crate) fn parse(cursor: &mut Cursor, reader: &Reader, count: usize) -> Result<Self> {
        let code = cursor.byte(reader)?;
        let word = match code {
            CONSTANT => cursor.varint(reader)?,
            1 | 2 | 4 | 8 => cursor.skip(reader, count, width(code))?,
            _ => return Err(cursor.damaged("an offset width is unknown")),
        };
        Ok(Self(Ints { code, word, count, origin: cursor.origin }))
    }

    #[inline(always)]
    pub fn load<'a>(&self, reader: &Reader<'a>, items: Range<usize>) -> Result<Ranges<'a>> {
        let Ints { code, word, count, origin } = self.0;
        if items.start > items.end || items.end > count {
            return Err(Error::damaged("an index is out of range", origin));
        }
        let (bytes, extent) = match code {
            CONSTANT => (&[][..], items.start.saturating_mul(word)..items.end.saturating_mul(word)),
            1 => self.read::<1>(reader, &items)?,
            2 => self.read::<2>(reader, &items)?,
            4 => self.read::<4>(reader, &items)?,
            _ => self.read::<8>(reader, &items)?,
        };
        let ends = IntSlice { code, constant: word as i64, bytes, count: items.end - items.start };
        if extent.start > extent.end || extent.end > isize::MAX as usize {
            return Err(disordered(origin));
        }
        Ok(Ranges { ends, at: extent.start, extent, index: 0, origin })
    }

    /// The stored ends of `items`, each of `N` bytes, and the range that the items cover together.
    #[inline(always)]
    fn read<'a, const N: usize>(
        &self,
        reader: &Reader<'a>,
        items: &Range<usize>,
    ) -> Result<(&'a [u8], Range<usize>)> {
        #[inline(always)]
        fn offset<const N: usize>(bytes: Option<&[u8; N]>) -> usize {
            let mut wide = [0; 8];
            if let Some(bytes) = bytes {
                wide[..N].copy_from_slice(bytes);
            }
            usize::from_le_bytes(wide)
        }
        if items.start == 0 {
            let ends = reader.read(self.0.word, items.end * N)?;
            return Ok((ends, 0..offset::<N>(ends.last_chunk())));
        }
        // The first item starts where the item before it ends.
        let before = items.start - 1;
        let bytes = reader.read(self.0.word + before * N, (items.end - before) * N)?;
        Ok((&bytes[N..], offset::<N>(bytes.first_chunk())..offset::<N>(bytes.last_chunk())))
    }
}

/// Yields the range of each of some items, relative to the start of the first item.
#[derive(Debug, Clone)]
pub struct Ranges<'a> {
    ends: IntSlice<'a>,
    /// The absolute range that the items cover together.
    pub extent: Range<usize>,
    at: usize,
    index: usize,
    origin: usize,
}

impl Iterator for Ranges<'_> {
    type Item = Result<Range<usize>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.index == self.ends.count {
            return None;
        }
        let start = self.at;
        self.at = match self.ends.code {
            CONSTANT => start + self.ends.constant as usize,
            _ => self.ends.size(self.index),
        };
        self.index += 1;
        if self.at < start || self.at > self.extent.end {
            self.index = self.ends.count;
            return Some(Err(disordered(self.origin)));
        }
        Some(Ok(start - self.extent.start..self.at - self.extent.start))
    }
}

fn disordered(origin: usize) -> Error {
    Error::damaged("offsets are out of order", origin)
}

fn width(code: u8) -> usize {
    usize::from(code & !SIGNED)
}

fn unsigned_width(bits: u64) -> u8 {
    match bits {
        0..=0xff => 1,
        0x100..=0xffff => 2,
        0x1_0000..=0xffff_ffff => 4,
        _ => 8,
    }
}

/// Writes `values` at the narrowest width that holds them. With `as_u64`, negative values stand for
/// 2^63 and more.
#[inline(always)]
pub(crate) fn write_ints<T: Copy>(
    out: &mut Out,
    values: &[T],
    as_u64: bool,
    widen: impl Fn(T) -> i64,
) {
    let first = values.first().map_or(0, |&value| widen(value));
    // Find the width with bitwise operations, which vectorize. A 64-bit minimum and maximum do not.
    let (mut differing, mut bits, mut magnitude) = (0, 0, 0);
    for &value in values {
        let value = widen(value);
        differing |= value ^ first;
        bits |= value;
        magnitude |= value ^ (value << 1);
    }
    if differing == 0 && !(as_u64 && first < 0) {
        out.put(&[CONSTANT]);
        return out.varint(((first << 1) ^ (first >> 63)) as usize);
    }
    let code = if bits >= 0 || as_u64 {
        unsigned_width(bits as u64)
    } else {
        SIGNED | unsigned_width(magnitude as u64)
    };
    write_values(out, code, values, widen);
}

#[inline(always)]
pub(crate) fn write_sizes(out: &mut Out, sizes: &[usize]) {
    match *sizes {
        [] => out.put_array([CONSTANT, 0]),
        [only] => out.put_tagged_varint(CONSTANT, only << 1),
        _ => write_many_sizes(out, sizes),
    }
}

#[inline(never)]
fn write_many_sizes(out: &mut Out, sizes: &[usize]) {
    write_ints(out, sizes, false, |size| size as i64);
}

/// Writes adjacent ranges, given where each ends.
#[inline(always)]
pub(crate) fn write_offsets(out: &mut Out, ends: &[usize]) {
    let step = ends.first().copied().unwrap_or(0);
    if ends.windows(2).all(|pair| pair[1] - pair[0] == step) {
        return out.put_tagged_varint(CONSTANT, step);
    }
    write_values(out, unsigned_width(ends[ends.len() - 1] as u64), ends, |end| end as i64);
}

#[inline(never)]
fn write_values<T: Copy>(out: &mut Out, code: u8, values: &[T], widen: impl Fn(T) -> i64) {
    out.put(&[code]);
    let wide = values.iter().map(|&value| widen(value));
    match width(code) {
        1 => out.put_each(wide.map(|value| [value as u8])),
        2 => out.put_each(wide.map(|value| (value as u16).to_le_bytes())),
        4 => out.put_each(wide.map(|value| (value as u32).to_le_bytes())),
        _ => out.put_each(wide.map(i64::to_le_bytes)),
    }
}
