//! The buffer that a frame's structure is written to. A failed allocation is recorded and reported
//! once, at the end, so that the writer's methods need not return a `Result`.

use crate::layout::varint::varint;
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

    /// The bytes written so far and `N` zeros, or `None` if memory has run out or there are gaps.
    #[inline(always)]
    pub fn padded<const N: usize>(&mut self) -> Option<&mut [u8]> {
        let len = self.len;
        self.put_array([0; N]);
        self.len = len;
        self.bytes.get_mut(..len + N).filter(|_| self.is_ok && self.gaps == 0)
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
        let (Some([first, rest @ ..]), size @ ..32) = (self.spare::<32>(), bytes.len()) else {
            return self.grow_and_put_tagged(tag, bytes);
        };
        *first = tag;
        if size < 8 {
            if size >= 4 {
                copy_ends::<4>(bytes, rest);
            } else if size > 0 {
                (rest[0], rest[size / 2], rest[size - 1]) =
                    (bytes[0], bytes[size / 2], bytes[size - 1]);
            }
        } else if size < 16 {
            copy_ends::<8>(bytes, rest);
        } else {
            copy_ends::<16>(bytes, rest);
        }
        self.len += 1 + size;
    }

    /// Appends `tag`, and then the low `size` bytes of `bits`.
    #[inline(always)]
    pub fn put_tagged_bits(&mut self, tag: u8, bits: u64, size: usize) {
        #[inline(never)]
        fn slowly(out: &mut Out, tag: u8, bits: u64, size: usize) {
            out.grow_and_put_tagged(tag, &bits.to_le_bytes()[..size]);
        }
        let Some([first, rest @ ..]) = self.spare::<9>() else {
            return slowly(self, tag, bits, size);
        };
        (*first, *rest) = (tag, bits.to_le_bytes());
        self.len += 1 + size;
    }

    /// Appends the low `size` bytes of each `(bits, size)`, where `size` is below 8, until the
    /// spare bytes run out. Returns how many were appended.
    #[inline(always)]
    pub fn put_each_short(&mut self, values: impl Iterator<Item = (u64, usize)>) -> usize {
        let Some(mut spare) = self.bytes.get_mut(self.len..) else { return 0 };
        let mut count = 0;
        for (bits, size) in values {
            let Some(block) = spare.first_chunk_mut() else { break };
            *block = bits.to_le_bytes();
            (spare, count) = (&mut spare[size % 8..], count + 1);
        }
        let left = spare.len();
        self.len = self.bytes.len() - left;
        count
    }

    /// Appends `tag`, and then a varint.
    #[inline(always)]
    pub fn put_tagged_varint(&mut self, tag: u8, value: usize) {
        if value < 0x80 {
            self.put_array([tag, value as u8]);
        } else if value < 0x4000 {
            self.put_array([tag, value as u8 | 0x80, (value >> 7) as u8]);
        } else {
            self.put_byte(tag);
            self.long_varint(value);
        }
    }

    #[inline(always)]
    pub fn put_array<const N: usize>(&mut self, bytes: [u8; N]) {
        #[inline(never)]
        fn slowly<const N: usize>(out: &mut Out, bytes: [u8; N]) {
            out.grow_and_put(&bytes);
        }
        let Some(spare) = self.spare() else { return slowly(self, bytes) };
        *spare = bytes;
        self.len += N;
    }

    /// The next `N` spare bytes, if there are that many.
    #[inline(always)]
    fn spare<const N: usize>(&mut self) -> Option<&mut [u8; N]> {
        self.bytes.get_mut(self.len..)?.first_chunk_mut()
    }

    #[inline(always)]
    pub fn put_byte(&mut self, byte: u8) {
        self.put_array([byte]);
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
        if value < 0x80 { self.put_byte(value as u8) } else { self.long_varint(value) }
    }

    #[inline(never)]
    fn long_varint(&mut self, value: usize) {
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

    #[cold]
    #[inline(never)]
    fn grow_and_put_tagged(&mut self, tag: u8, bytes: &[u8]) {
        self.grow_and_put(&[tag]);
        self.grow_and_put(bytes);
    }

    #[cold]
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
