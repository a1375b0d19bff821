//! Compression: cutting the image into independent blocks, and their index.

use std::ops::Range;

use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::grow::{self, Grow, NoMemory};
use crate::{Codec, Error, FRAME_ALIGNMENT, HEADER_SIZE, Header, Result};

/// Small enough that a lazy read inflates little, large enough to compress well.
const BLOCK_SIZE: usize = 256 << 10;
const MAX_BLOCK_SIZE: usize = 4 << 20;
const COUNT_SIZE: usize = 8;
const ENTRY_SIZE: usize = 24;
const ZSTD_LEVEL: i32 = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CompressedBlock {
    pub image: Range<usize>,
    pub stored: Range<usize>,
}

impl CompressedBlock {
    pub fn is_raw(&self) -> bool {
        self.image.len() == self.stored.len()
    }

    /// Fills `image`, which is as long as the block's image, from `frame`.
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

/// A part of the image to be compressed by itself.
#[derive(Debug, Clone)]
pub struct Cut {
    pub image: Range<usize>,
    /// Whether it goes on with the buffer that the part before it is in.
    continues: bool,
}

/// Cuts the image into blocks that do not straddle the edge of any of `buffers`, which are sorted
/// ranges of the data section. So a buffer that does not shrink stays in one raw piece.
pub fn cut(header: &Header, buffers: &[Range<usize>]) -> Result<Vec<Cut>> {
    let data = header.data();
    let edges = buffers.iter().flat_map(|buffer| [buffer.start, buffer.end]);
    let mut cuts = Vec::new();
    let mut at = HEADER_SIZE;
    for edge in [0].into_iter().chain(edges).chain([data.len()]) {
        let end = data.start + edge;
        cuts.checked_reserve((end - at).div_ceil(BLOCK_SIZE))?;
        cuts.extend((at..end).step_by(BLOCK_SIZE).map(|start| Cut {
            image: start..end.min(start + BLOCK_SIZE),
            continues: start != at,
        }));
        at = end;
    }
    Ok(cuts)
}

/// The compressed form of `image`, unless that saves too little to be worth inflating.
pub fn deflate(codec: Codec, image: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut stored = Vec::new();
    // Given room for any result, both fail only for lack of memory.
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

/// Lays out a compressed frame, given the stored size of each cut and what a read of the plain
/// frame costs. Returns its header, the bytes up to the end of the index, and each cut's position.
pub fn lay_out(
    mut header: Header,
    codec: Codec,
    cuts: &[Cut],
    sizes: &[usize],
    cost: usize,
) -> Result<(Header, Vec<u8>, Vec<usize>)> {
    let is_raw = |index: usize| sizes[index] == cuts[index].image.len();
    let joins = |index: usize| cuts[index].continues && is_raw(index) && is_raw(index - 1);
    let count = (0..cuts.len()).filter(|&index| !joins(index)).count();
    let (mut blocks, mut positions) = (Vec::<CompressedBlock>::new(), Vec::new());
    let mut at = index_end(&header, count);
    for (index, cut) in cuts.iter().enumerate() {
        if is_raw(index) {
            at += cut.image.start.wrapping_sub(at) % FRAME_ALIGNMENT;
        }
        positions.add(at)?;
        let stored = at..at + sizes[index];
        at = stored.end;
        match blocks.last_mut() {
            Some(last) if joins(index) => (last.image.end, last.stored.end) = (cut.image.end, at),
            _ => blocks.add(CompressedBlock { image: cut.image.clone(), stored })?,
        }
    }
    header.codec = Some(codec);
    header.fit(at, cost.saturating_add(inflated_size(&blocks)));
    let entries =
        blocks.iter().flat_map(|block| [block.image.end, block.stored.start, block.stored.len()]);
    let mut head = [&header.to_bytes(), &header.extensions.legend()[..]].concat();
    head.checked_reserve(COUNT_SIZE + count * ENTRY_SIZE)?;
    head.extend([count].into_iter().chain(entries).flat_map(usize::to_le_bytes));
    Ok((header, head, positions))
}

/// The memory that inflating all of `blocks` takes.
pub fn inflated_size(blocks: &[CompressedBlock]) -> usize {
    blocks.iter().filter(|block| !block.is_raw()).map(|block| block.image.len()).sum()
}

fn index_end(header: &Header, count: usize) -> usize {
    HEADER_SIZE + header.legend_size + COUNT_SIZE + count * ENTRY_SIZE
}
