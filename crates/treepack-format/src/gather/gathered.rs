//! A gathered frame, whose arrays have yet to be copied out of the source frames.

use std::hint::black_box;

use crate::grow::{self, Grow};
use crate::{ArrayBytes, Codec, Compressed, Error, FrameLayout, Result};

const ZEROS: &[u8] = &[0; 4096];

/// The result of [`gather`](crate::gather()). It borrows the bytes of its arrays from the sources.
pub struct Gathered<'a> {
    pub layout: FrameLayout,
    /// The header, the legend and the structure.
    pub(super) head: Vec<u8>,
    pub(super) arrays: Vec<BorrowedArray<'a>>,
}

/// The bytes of an array in a source frame, and their offset in the new frame's data section.
pub struct BorrowedArray<'a> {
    offset: usize,
    bytes: &'a [u8],
}

impl<'a> BorrowedArray<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { offset: 0, bytes }
    }
}

impl ArrayBytes for BorrowedArray<'_> {
    #[inline]
    fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    fn set_offset(&mut self, offset: usize) {
        self.offset = offset;
    }
}

impl Gathered<'_> {
    /// Passes the uncompressed frame to `put` in order, with zeros in place of a checksum.
    pub fn write<E>(&self, mut put: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let header = &self.layout.header;
        let (base, mut at) = (header.stored_data().start, self.head.len());
        put(&self.head)?;
        // An empty array at the very end makes the loop write the final padding.
        let end = [BorrowedArray { offset: header.length - base, bytes: &[] }];
        for batch in self.arrays.chunks(64).chain([&end[..]]) {
            prefetch(batch.iter().map(|array| array.bytes));
            for &BorrowedArray { offset, bytes } in batch {
                while at < base + offset {
                    let zeros = &ZEROS[..ZEROS.len().min(base + offset - at)];
                    put(zeros)?;
                    at += zeros.len();
                }
                put(bytes)?;
                at += bytes.len();
            }
        }
        Ok(())
    }

    /// The complete frame, with its checksum if it has one.
    pub fn to_bytes(&self, compress: Option<Codec>) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        frame.checked_reserve(self.layout.header.length)?;
        self.write(|bytes| {
            frame.extend_from_slice(bytes);
            Ok::<_, Error>(())
        })?;
        let Some(codec) = compress else { return with_checksum(&self.layout, frame) };
        let Compressed { layout, segments } = self.layout.compress(
            codec,
            |start, out| out.copy_from_slice(&frame[start..start + out.len()]),
            |count, compress_block| grow::try_collect((0..count).map(compress_block)),
        )?;
        let mut frame = grow::filled(0, layout.header.length)?;
        for (offset, bytes) in segments {
            frame[offset..offset + bytes.len()].copy_from_slice(&bytes);
        }
        with_checksum(&layout, frame)
    }
}

fn with_checksum(layout: &FrameLayout, mut frame: Vec<u8>) -> Result<Vec<u8>> {
    if let Some(checksum) =
        layout.checksum(|range| Ok::<_, Error>(crc32fast::hash(&frame[range])))?
    {
        frame[layout.header.body().end..].copy_from_slice(&checksum);
    }
    Ok(frame)
}

/// Reads the first byte of each slice, so that their cache misses overlap instead of coming one
/// after another. Safe Rust has no prefetch instruction.
pub fn prefetch<'a>(slices: impl Iterator<Item = &'a [u8]>) {
    black_box(slices.filter_map(<[u8]>::first).fold(0, |bits, byte| bits | byte));
}
