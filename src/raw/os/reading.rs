//! Reading a file into new memory, on several threads.

use std::fs::File;
use std::io;
use std::ops::Range;

use crc32fast::Hasher;
use pyo3::prelude::*;

use crate::raw::memory::copy::{CHUNK, combine};
use crate::raw::{Memory, read_exact_at};
use crate::runtime::in_parallel;

/// Each read is hashed while it is still in the core's cache.
const READ_SIZE: usize = 256 << 10;

/// The first `size` bytes of `file`, and the CRC of those in `checksummed`.
pub fn read_file(
    py: Python,
    file: &File,
    size: usize,
    checksummed: Range<usize>,
    failed: impl Fn(io::Error) -> PyErr + Sync,
) -> PyResult<(Memory, Hasher)> {
    let mut memory = Memory::allocate(size, true)?;
    // SAFETY: the memory is new, so it is writable and zeroed, and nothing else refers to it.
    let bytes = unsafe { memory.bytes_mut() };
    // Cut at huge pages, so that no two threads fault on the same one.
    let first_size = (CHUNK - bytes.as_ptr().addr() % CHUNK).min(size);
    let (first, rest) = bytes.split_at_mut(first_size);
    let rest = (first_size..).step_by(CHUNK).zip(rest.chunks_mut(CHUNK));
    let hashers = in_parallel(py, [(0, first)].into_iter().chain(rest), |(start, chunk)| {
        let mut hasher = Hasher::new();
        for (offset, part) in (start..).step_by(READ_SIZE).zip(chunk.chunks_mut(READ_SIZE)) {
            read_exact_at(file, part, offset).map_err(&failed)?;
            let within = |position: usize| position.saturating_sub(offset).min(part.len());
            hasher.update(&part[within(checksummed.start)..within(checksummed.end)]);
        }
        Ok(hasher)
    })?;
    Ok((memory, hashers.into_iter().fold(Hasher::new(), combine)))
}
