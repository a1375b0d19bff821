//! The last steps of writing any frame: compressing it, and computing its checksum.
//!
//! Each step takes a callback that reads or writes the frame's bytes, because only the caller knows
//! where they are, and whether more threads may be used.

use std::ops::Range;

use crate::blocks::{self, CompressedBlock};
use crate::grow::{self, Grow};
use crate::{CHECKSUM_SIZE, Codec, Error, FRAME_ALIGNMENT, HEADER_SIZE, Header, Result};

/// Small enough that a lazy read decompresses little, and large enough to compress well.
const BLOCK_SIZE: usize = 256 << 10;

/// A frame whose sizes and offsets are all fixed, as [`Writer::finish`](crate::Writer::finish)
/// returns it.
#[derive(Debug)]
pub struct FrameLayout {
    pub header: Header,
    /// The most that reading the frame can be charged, not counting decompression.
    pub cost: usize,
    /// The ranges of the data section that hold a buffer of [`LARGE_BUFFER`](crate::LARGE_BUFFER)
    /// bytes or more, in order.
    pub(crate) large_buffers: Vec<Range<usize>>,
}

/// Compresses the block with a given number, and returns the bytes to store.
pub type CompressBlock<'a> = dyn Fn(usize) -> Result<Vec<u8>> + Sync + 'a;

/// A compressed frame that lacks only its checksum.
#[derive(Debug)]
pub struct Compressed {
    pub layout: FrameLayout,
    /// The offset and the bytes of each stretch of the frame, in order. All other bytes are zero.
    pub segments: Vec<(usize, Vec<u8>)>,
}

/// A range of the uncompressed frame that is compressed by itself.
struct Chunk {
    image: Range<usize>,
    /// Whether the previous chunk is part of the same buffer.
    continues_buffer: bool,
}

impl FrameLayout {
    /// Like `clone`, but returns an error if memory runs out.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { large_buffers: grow::collect(self.large_buffers.iter().cloned())?, ..*self })
    }

    /// The bytes that end a checksummed frame, or `None` if the frame has no checksum.
    ///
    /// `crc_of` returns the CRC-32 of a range of the frame, so it can compute the CRC while it
    /// writes those bytes. The checksum goes right after that range.
    #[inline]
    pub fn checksum<E>(
        &self,
        crc_of: impl FnOnce(Range<usize>) -> Result<u32, E>,
    ) -> Result<Option<[u8; CHECKSUM_SIZE]>, E> {
        if !self.header.checksum {
            return Ok(None);
        }
        Ok(Some(crc_of(self.header.body())?.to_le_bytes()))
    }

    /// Compresses the frame in independent blocks.
    ///
    /// `read` fills a slice with the bytes of the uncompressed frame from a given offset. `map` is
    /// given the number of blocks and a function that compresses one. It returns the results in
    /// order, and may compute them in parallel.
    pub fn compress<E: From<Error>>(
        &self,
        codec: Codec,
        read: impl Fn(usize, &mut [u8]) + Sync,
        map: impl FnOnce(usize, &CompressBlock) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Compressed, E> {
        let chunks = self.chunks()?;
        let stored = map(chunks.len(), &|number| {
            let image = &chunks[number].image;
            let mut raw = grow::filled(0, image.len())?;
            read(image.start + self.header.legend_size, &mut raw);
            Ok(blocks::deflate(codec, &raw)?.unwrap_or(raw))
        })?;
        Ok(self.lay_out_blocks(codec, &chunks, stored)?)
    }

    /// Splits the frame so that no chunk crosses the edge of a large buffer. A buffer that does not
    /// compress can then be stored raw and contiguous, and be read in place.
    fn chunks(&self) -> Result<Vec<Chunk>> {
        let data = self.header.data();
        let edges = self.large_buffers.iter().flat_map(|buffer| [buffer.start, buffer.end]);
        let (mut chunks, mut at) = (Vec::new(), HEADER_SIZE);
        for edge in [0].into_iter().chain(edges).chain([data.len()]) {
            let end = data.start + edge;
            chunks.checked_reserve((end - at).div_ceil(BLOCK_SIZE))?;
            chunks.extend((at..end).step_by(BLOCK_SIZE).map(|start| Chunk {
                image: start..end.min(start + BLOCK_SIZE),
                continues_buffer: start != at,
            }));
            at = end;
        }
        Ok(chunks)
    }

    /// Assigns an offset to the `stored` bytes of each chunk, and writes the header and the index.
    /// Adjacent raw chunks of one buffer become a single block.
    fn lay_out_blocks(
        &self,
        codec: Codec,
        chunks: &[Chunk],
        stored: Vec<Vec<u8>>,
    ) -> Result<Compressed> {
        let is_raw =
            chunks.iter().zip(&stored).map(|(chunk, bytes)| chunk.image.len() == bytes.len());
        let is_raw = grow::collect(is_raw)?;
        let is_merged =
            |index: usize| chunks[index].continues_buffer && is_raw[index] && is_raw[index - 1];
        let count = (0..chunks.len()).filter(|&index| !is_merged(index)).count();
        // The first segment is the header and the index, which are known last.
        let (mut index, mut segments) = (Vec::<CompressedBlock>::new(), vec![(0, Vec::new())]);
        let mut at = blocks::index_end(&self.header, count);
        for (number, (chunk, bytes)) in chunks.iter().zip(stored).enumerate() {
            if is_raw[number] {
                // Keep the alignment of the arrays in the chunk.
                at += chunk.image.start.wrapping_sub(at) % FRAME_ALIGNMENT;
            }
            let stored = at..at + bytes.len();
            segments.add((at, bytes))?;
            at = stored.end;
            match index.last_mut() {
                Some(last) if is_merged(number) => {
                    (last.image.end, last.stored.end) = (chunk.image.end, at);
                }
                _ => index.add(CompressedBlock { image: chunk.image.clone(), stored })?,
            }
        }
        let mut header = Header { codec: Some(codec), ..self.header };
        header.fit(at, self.cost.saturating_add(blocks::inflated_size(&index)));
        segments[0].1 = [&header.to_bytes(), &header.extensions.legend()[..]].concat();
        blocks::write_index(&index, &mut segments[0].1)?;
        let layout = Self { header, cost: self.cost, large_buffers: Vec::new() };
        Ok(Compressed { layout, segments })
    }
}
