//! The buffer that a frame's structure is written to. A failed allocation is recorded and reported
//! once, at the end, so that the writer's methods need not return a `Result`.

use crate::{Error, Result};

/// A short write copies this many bytes, which is one instruction, and then advances by fewer.
const BLOCK: usize = 16;
/// The most spare bytes that are zeroed ahead of the end, for short writes to go into.
const MAX_SPARE: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Out {
    /// The `len` bytes that have been written, followed by spare bytes.
    bytes: Vec<u8>,
    len: usize,
    /// The total size of the gaps: bytes of the structure that the caller writes to the frame
    /// itself.
    gaps: usize,
    /// Whether every allocation has succeeded.
    is_ok: bool,
}

impl Out {
    /// Reuses the capacity of `bytes`. The first `start` bytes are reserved for the header.
    #[inline(always)]
    pub fn new(mut bytes: Vec<u8>, start: usize) -> Self {
        bytes.clear();
        bytes.extend_from_slice(&[0; 256]);
        Self { bytes, len: start, gaps: 0, is_ok: true }
    }

    /// Starts again in the same buffer, whose spare bytes need no clearing.
    #[inline(always)]
    pub fn reset(&mut self, start: usize) {
        (self.len, self.gaps, self.is_ok) = (start, 0, true);
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// The bytes written so far, or `None` if memory has run out or there are gaps.
    #[inline(always)]
    pub fn written_mut(&mut self) -> Option<&mut [u8]> {
        self.bytes.get_mut(..self.len).filter(|_| self.is_ok && self.gaps == 0)
    }

    /// Appends `tag` and then `bytes`, of which there are fewer than 32. That is faster with a few
    /// overlapping moves than with a call of `memcpy`.
    #[inline(always)]
    pub fn put_tagged(&mut self, tag: u8, bytes: &[u8]) {
        #[inline(always)]
        fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
            to[..N].copy_from_slice(&from[..N]);
            to[from.len() - N..][..N].copy_from_slice(&from[from.len() - N..]);
        }
        let spare = self.bytes.get_mut(self.len..).and_then(<[u8]>::first_chunk_mut::<32>);
        let (Some([first, rest @ ..]), size @ ..32) = (spare, bytes.len()) else {
            self.grow_and_put(&[tag]);
            return self.grow_and_put(bytes);
        };
        *first = tag;
        match size {
            16.. => copy_ends::<16>(bytes, rest),
            8.. => copy_ends::<8>(bytes, rest),
            4.. => copy_ends::<4>(bytes, rest),
            2.. => copy_ends::<2>(bytes, rest),
            1 => rest[0] = bytes[0],
            0 => {}
        }
        self.len += 1 + size;
    }

    #[inline(always)]
    pub fn put_byte(&mut self, byte: u8) {
        match self.bytes.get_mut(self.len) {
            Some(spare) => (*spare, self.len) = (byte, self.len + 1),
            None => self.grow_and_put(&[byte]),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.len + self.gaps
    }

    pub fn skip(&mut self, size: usize) {
        self.gaps += size;
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        match self.bytes.get_mut(self.len..self.len + bytes.len()) {
            Some(spare) => {
                spare.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => self.grow_and_put(bytes),
        }
    }

    /// Appends the low `size` bytes of `block`.
    #[inline(always)]
    pub fn put_short(&mut self, block: u128, size: usize) {
        match self.bytes.get_mut(self.len..self.len + BLOCK) {
            Some(spare) => {
                spare.copy_from_slice(&block.to_le_bytes());
                self.len += size;
            }
            None => self.grow_and_put(&block.to_le_bytes()[..size]),
        }
    }

    #[inline(always)]
    pub fn put_each<const N: usize>(&mut self, values: impl ExactSizeIterator<Item = [u8; N]>) {
        let size = N * values.len();
        if let Some(spare) = self.bytes.get_mut(self.len..self.len + size) {
            spare
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(spare, value)| *spare = value);
            self.len += size;
        } else if self.grow(size) {
            self.bytes.extend(values.flatten());
            self.zero_ahead();
        }
    }

    #[inline(always)]
    pub fn varint(&mut self, value: usize) {
        let (block, size) = varint(value);
        self.put_short(block, size);
    }

    /// The bytes from `start` on, or `None` if memory has run out.
    #[inline(always)]
    pub fn since(&self, start: usize) -> Option<&[u8]> {
        self.bytes.get(start..self.len).filter(|_| self.is_ok)
    }

    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Records a failed allocation, which [`Out::finish`] reports.
    pub fn fail(&mut self) {
        self.is_ok = false;
    }

    #[inline(always)]
    pub fn finish(mut self) -> Result<Vec<u8>> {
        self.bytes.truncate(self.len);
        if self.is_ok { Ok(self.bytes) } else { Err(Error::OutOfMemory) }
    }

    #[inline(never)]
    fn grow_and_put(&mut self, bytes: &[u8]) {
        if self.grow(bytes.len()) {
            self.bytes.extend_from_slice(bytes);
            self.zero_ahead();
        }
    }

    /// Drops the spare bytes and reserves capacity for `size` more. If that fails, it advances the
    /// position anyway, so that links stay consistent, and returns false.
    #[inline(never)]
    fn grow(&mut self, size: usize) -> bool {
        self.bytes.truncate(self.len);
        self.is_ok = self.is_ok && self.bytes.try_reserve(size + MAX_SPARE).is_ok();
        if !self.is_ok {
            self.skip(size);
        }
        self.is_ok
    }

    #[inline(never)]
    fn zero_ahead(&mut self) {
        self.len = self.bytes.len();
        self.bytes.resize(self.len + MAX_SPARE.min(2 * self.len), 0);
    }
}

/// Encodes a varint. Returns its bytes as a little-endian number, and how many bytes there are.
#[inline(always)]
pub(crate) fn varint(value: usize) -> (u128, usize) {
    match value {
        0..0x80 => (value as u128, 1),
        0x80..0x4000 => ((value + (value & 0x3f80) + 0x80) as u128, 2),
        0x4000..0x20_0000 => {
            ((value + (value & 0x1f_ff80) + 2 * (value & 0x1f_c000) + 0x8080) as u128, 3)
        }
        _ => long_varint(value),
    }
}

#[inline(never)]
fn long_varint(mut value: usize) -> (u128, usize) {
    let (mut block, mut size) = (0, 0);
    while value >= 0x80 {
        block |= u128::from(value as u8 | 0x80) << (8 * size);
        (value, size) = (value >> 7, size + 1);
    }
    (block | (value as u128) << (8 * size), size + 1)
}
