//! The bytes of a structure as they are written. Running out of memory is noted and reported once,
//! at the end, so that no step of the writer needs a result.

use crate::{Error, Result};

/// A short write stores a whole block, and counts what it needs of it.
const BLOCK: usize = 16;
/// The most room that is zeroed ahead of short writes.
const MOST_AHEAD: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Out {
    /// What has been written, and then some room.
    bytes: Vec<u8>,
    held: usize,
    /// How many bytes were passed over and are not in `bytes`.
    gaps: usize,
    is_whole: bool,
}

impl Out {
    /// The capacity of `bytes` is reused. The first `start` bytes are left for the caller.
    #[inline(always)]
    pub fn new(mut bytes: Vec<u8>, start: usize) -> Self {
        bytes.clear();
        bytes.extend_from_slice(&[0; 256]);
        Self { bytes, held: start, gaps: 0, is_whole: true }
    }

    #[inline(always)]
    pub fn held(&self) -> usize {
        self.held
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.held + self.gaps
    }

    pub fn skip(&mut self, size: usize) {
        self.gaps += size;
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        match self.bytes.get_mut(self.held..self.held + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.held += bytes.len();
            }
            None => self.put_beyond(bytes),
        }
    }

    /// The low `size` bytes of `block`.
    #[inline(always)]
    pub fn put_short(&mut self, block: u128, size: usize) {
        match self.bytes.get_mut(self.held..self.held + BLOCK) {
            Some(room) => {
                room.copy_from_slice(&block.to_le_bytes());
                self.held += size;
            }
            None => self.put_beyond(&block.to_le_bytes()[..size]),
        }
    }

    #[inline(always)]
    pub fn put_each<const N: usize>(&mut self, values: impl ExactSizeIterator<Item = [u8; N]>) {
        let size = N * values.len();
        if let Some(room) = self.bytes.get_mut(self.held..self.held + size) {
            room.as_chunks_mut().0.iter_mut().zip(values).for_each(|(room, value)| *room = value);
            self.held += size;
        } else if self.grow(size) {
            self.bytes.extend(values.flatten());
            self.make_room_ahead();
        }
    }

    #[inline(always)]
    pub fn varint(&mut self, value: usize) {
        let (block, size) = varint(value);
        self.put_short(block, size);
    }

    pub fn truncate(&mut self, held: usize) {
        self.held = self.held.min(held);
    }

    pub fn fail(&mut self) {
        self.is_whole = false;
    }

    #[inline(always)]
    pub fn finish(mut self) -> Result<Vec<u8>> {
        self.bytes.truncate(self.held);
        if self.is_whole { Ok(self.bytes) } else { Err(Error::OutOfMemory) }
    }

    #[inline(never)]
    fn put_beyond(&mut self, bytes: &[u8]) {
        if self.grow(bytes.len()) {
            self.bytes.extend_from_slice(bytes);
            self.make_room_ahead();
        }
    }

    /// Drops the room, and returns whether `size` bytes can be appended.
    #[inline(never)]
    fn grow(&mut self, size: usize) -> bool {
        self.bytes.truncate(self.held);
        self.is_whole = self.is_whole && self.bytes.try_reserve(size + MOST_AHEAD).is_ok();
        if !self.is_whole {
            self.skip(size);
        }
        self.is_whole
    }

    #[inline(never)]
    fn make_room_ahead(&mut self) {
        self.held = self.bytes.len();
        self.bytes.resize(self.held + MOST_AHEAD.min(2 * self.held), 0);
    }
}

/// Its bytes, lowest first, and how many they are.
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
