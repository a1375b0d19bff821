//! The blocks of a compressed frame: their index, and the codecs.
//!
//! The *image* is the frame as it would be without compression. Each block holds one range of the
//! image, and can be decompressed without any other block.
//! [`FrameLayout::compress`](crate::FrameLayout::compress) chooses the ranges.

use std::ops::Range;

use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::grow::{self, Grow, NoMemory};
use crate::{Codec, Error, FRAME_ALIGNMENT, HEADER_SIZE, Header, Result};

/// The most that one block may decompress to. A raw block has no limit.
const MAX_BLOCK_SIZE: usize = 4 << 20;
const COUNT_SIZE: usize = 8;
const ENTRY_SIZE: usize = 24;
const ZSTD_LEVEL: i32 = 1;

/// An entry of the index.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CompressedBlock {
    /// The range of the image that the block holds.
    pub image: Range<usize>,
    /// Where the block's bytes are in the compressed frame.
    pub stored: Range<usize>,
}

impl CompressedBlock {
    /// Whether the block is stored uncompressed, and so can be read in place.
    pub fn is_raw(&self) -> bool {
        self.image.len() == self.stored.len()
    }

    /// Decompresses the block from `frame` into `image`, which must be as long as `self.image`.
    pub fn inflate(&self, codec: Codec, frame: &[u8], image: &mut [u8]) -> Result<()> {
        let stored = &frame[self.stored.clone()];
        let size = match codec {
            _ if self.is_raw() => {
                image.copy_from_slice(stored);
                Some(stored.len())
            }
            Codec::Lz4 => lz4_flex::block::decompress_into(stored, image).ok(),
            Codec::Zstd => DCtx::try_create().ok_or(NoMemory)?.decompress(image, stored).ok(),
        };
        if size == Some(image.len()) {
            return Ok(());
        }
        Err(Error::damaged("a compressed block does not inflate to its size", self.stored.start))
    }
}

/// Reads and checks the index of a compressed frame.
pub fn read_index(header: &Header, frame: &[u8]) -> Result<Vec<CompressedBlock>> {
    let invalid = || Error::damaged("the index of compressed blocks is invalid", HEADER_SIZE);
    let index = HEADER_SIZE + header.legend_size..header.body().end;
    let (words, _) = frame.get(index).ok_or_else(invalid)?.as_chunks();
    let (&count, entries) = words.split_first().ok_or_else(invalid)?;
    let entries =
        entries.as_chunks::<3>().0.get(..usize::from_le_bytes(count)).ok_or_else(invalid)?;
    let (mut image_at, mut stored_at) = (HEADER_SIZE, index_end(header, entries.len()));
    let mut blocks = Vec::new();
    for entry in entries {
        let [image_end, start, size] = entry.map(usize::from_le_bytes);
        let block = CompressedBlock {
            image: image_at..image_end,
            stored: start..start.saturating_add(size),
        };
        let fits = if block.is_raw() {
            start % FRAME_ALIGNMENT == image_at % FRAME_ALIGNMENT
        } else {
            block.image.len() <= MAX_BLOCK_SIZE
        };
        if !fits
            || block.image.is_empty()
            || start < stored_at
            || block.stored.end > header.body().end
        {
            return Err(invalid());
        }
        (image_at, stored_at) = (image_end, block.stored.end);
        blocks.add(block)?;
    }
    if image_at == header.data().end { Ok(blocks) } else { Err(invalid()) }
}

/// Appends the index of `blocks` to `out`, which holds the header and the legend.
pub(crate) fn write_index(blocks: &[CompressedBlock], out: &mut Vec<u8>) -> Result<()> {
    let entries =
        blocks.iter().flat_map(|block| [block.image.end, block.stored.start, block.stored.len()]);
    out.checked_reserve(COUNT_SIZE + blocks.len() * ENTRY_SIZE)?;
    out.extend([blocks.len()].into_iter().chain(entries).flat_map(usize::to_le_bytes));
    Ok(())
}

/// Compresses `image`. Returns `None` if that saves too little to be worth decompressing later.
pub fn deflate(codec: Codec, image: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut stored = Vec::new();
    // The output buffer is large enough for any result, so both codecs fail only if memory runs
    // out.
    match codec {
        Codec::Lz4 => {
            stored = grow::filled(0, lz4_flex::block::get_maximum_output_size(image.len()))?;
            let size = lz4_flex::block::compress_into(image, &mut stored);
            stored.truncate(size.map_err(grow::no_memory)?);
        }
        Codec::Zstd => {
            stored.checked_reserve(zstd_safe::compress_bound(image.len()))?;
            let mut context = CCtx::try_create().ok_or(NoMemory)?;
            context.compress(&mut stored, image, ZSTD_LEVEL).map_err(grow::no_memory)?;
        }
    }
    Ok((stored.len() < image.len() - image.len() / 64).then(|| {
        stored.shrink_to_fit();
        stored
    }))
}

/// The bytes that must be allocated to decompress all of `blocks`.
pub fn inflated_size(blocks: &[CompressedBlock]) -> usize {
    blocks.iter().filter(|block| !block.is_raw()).map(|block| block.image.len()).sum()
}

/// The offset in the frame at which an index of `count` blocks ends.
pub(crate) fn index_end(header: &Header, count: usize) -> usize {
    HEADER_SIZE + header.legend_size + COUNT_SIZE + count * ENTRY_SIZE
}
