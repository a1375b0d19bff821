//! Reading large ranges of a file on several threads.

use std::fs::File;
use std::ops::Range;
use std::{io, iter, slice};

use crc32fast::Hasher;
use pyo3::prelude::*;

use crate::raw::memory::copy::{CHUNK, combine};
use crate::raw::{Destination, Memory, read_exact_at};
use crate::runtime::in_parallel;

/// A read of this size is still in the core's cache when its checksum is computed.
const CHECKSUMMED_READ: usize = 256 << 10;
/// A longer range is split, so that several reads keep the disk's queue full.
const MAX_READ: usize = 4 << 20;

/// Reads `range` of `file` into new memory. Also gives the CRC of `checksummed`, which is a range
/// of that memory.
pub fn read_and_checksum(
    py: Python,
    file: &File,
    range: Range<usize>,
    checksummed: Range<usize>,
    to_error: impl Fn(io::Error) -> PyErr + Sync,
) -> PyResult<(Memory, Hasher)> {
    let mut memory = Memory::allocate(range.len(), true)?;
    // SAFETY: the memory is new, so it is writable and zeroed, and nothing else refers to it.
    let bytes = unsafe { memory.bytes_mut() };
    let read_chunk = |(start, chunk): (usize, &mut [u8])| {
        let mut hasher = Hasher::new();
        let offsets = (start..).step_by(CHECKSUMMED_READ);
        for (offset, piece) in offsets.zip(chunk.chunks_mut(CHECKSUMMED_READ)) {
            read_exact_at(file, piece, range.start + offset).map_err(&to_error)?;
            let in_piece = |position: usize| position.saturating_sub(offset).min(piece.len());
            hasher.update(&piece[in_piece(checksummed.start)..in_piece(checksummed.end)]);
        }
        Ok(hasher)
    };
    // Chunks end on huge-page boundaries, so that no two threads fault on the same page.
    let first_size = (CHUNK - bytes.as_ptr().addr() % CHUNK).min(range.len());
    let (first, rest) = bytes.split_at_mut(first_size);
    let hasher = if rest.is_empty() {
        py.detach(|| read_chunk((0, first)))?
    } else {
        let rest = (first_size..).step_by(CHUNK).zip(rest.chunks_mut(CHUNK));
        let hashers = in_parallel(py, [(0, first)].into_iter().chain(rest), read_chunk)?;
        hashers.into_iter().fold(Hasher::new(), combine)
    };
    Ok((memory, hasher))
}

/// Fills each destination with the bytes of `file` at the offset that is paired with it.
pub fn read_ranges(
    py: Python,
    file: &File,
    ranges: Vec<(usize, Destination)>,
    to_error: impl Fn(io::Error) -> PyErr + Sync,
) -> PyResult<()> {
    let reads = ranges.into_iter().flat_map(|(start, mut rest)| {
        let end = start + rest.len();
        iter::from_fn(move || {
            (rest.len() > 0).then(|| (end - rest.len(), rest.take(rest.len().min(MAX_READ))))
        })
    });
    let read = |(offset, mut destination): (usize, Destination)| {
        // SAFETY: a destination is an exclusive borrow of writable bytes. They may be
        // uninitialised, but the slice only goes to the system call, which does not read them.
        let bytes =
            unsafe { slice::from_raw_parts_mut(destination.as_mut_ptr(), destination.len()) };
        read_exact_at(file, bytes, offset).map_err(&to_error)
    };
    in_parallel(py, reads, read).map(drop)
}
