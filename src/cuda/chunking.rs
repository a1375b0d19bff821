//! Splitting the regions of a transfer into chunks.

use std::mem::replace;
use std::sync::Arc;

use treepack_format::grow::{Grow, NoMemory};

use super::chunk::{Chunk, PIECE_SIZE, Piece, Run, WIDEST_WORD};
use super::region::{Host, Region, layout_at};

/// Above this size, a copy takes longer than queueing it does, so the kernel gains nothing.
const SMALL_ARRAY: usize = 64 << 10;
/// Up to this many small arrays are faster to copy one by one than with the kernel.
pub const FEW_ARRAYS: usize = 16;
/// Copying a gap of up to this size between two arrays is cheaper than starting another copy.
const MAX_GAP: usize = 4096;
/// One thread block copies this much of a strided array.
const STRIDED_PIECE: usize = 16 << 10;
/// The smallest limit on a chunk that any strided piece fits in, with its layout.
pub const MIN_LIMIT: usize = 2 * STRIDED_PIECE;

type Result<T = ()> = std::result::Result<T, NoMemory>;

/// Chunks whose blocks take at most `limit` bytes. Those for the kernel come first. Unless
/// `may_gather`, there are none of those, and strided regions are left out.
pub fn split(
    host: &Arc<Host>,
    (regions, layouts): (&[Region], &[i64]),
    limit: usize,
    is_direct: bool,
    may_gather: bool,
) -> Result<Vec<Chunk>> {
    let merged;
    let regions = if is_direct && host.is_upload() {
        merged = merge(regions)?;
        &merged
    } else {
        regions
    };
    // Regions that share an allocation are staged as they will lie there, and go up in one copy.
    let suits_kernel = |index: usize| {
        let (region, next) = (&regions[index], regions.get(index + 1));
        let is_alone =
            !(region.shares_allocation || next.is_some_and(|next| next.shares_allocation));
        region.layout.is_some() || (region.size <= SMALL_ARRAY && is_alone)
    };
    let gathers = may_gather
        && (!layouts.is_empty()
            || (0..regions.len()).filter(|&index| suits_kernel(index)).nth(FEW_ARRAYS).is_some());
    let mut builder =
        Builder { chunks: Vec::new(), chunk: Chunk::new(host.clone(), is_direct), limit };
    if gathers {
        builder.chunk.pieces.checked_reserve(regions.len().min(limit / PIECE_SIZE))?;
        let (mut follows, mut last_layout) = (false, None);
        for (index, region) in regions.iter().enumerate() {
            let may_bridge = replace(&mut follows, suits_kernel(index)) && region.may_bridge;
            if follows {
                builder.add_pieces(&Region { may_bridge, ..*region }, layouts, &mut last_layout)?;
            }
        }
        builder.end_chunk()?;
    }
    for (index, region) in regions.iter().enumerate() {
        if region.layout.is_none() && !(gathers && suits_kernel(index)) {
            builder.add_copy(*region)?;
        }
    }
    builder.end_chunk()?;
    Ok(builder.chunks)
}

/// Joins the regions of one allocation that are as far apart on the device as on the host.
fn merge(regions: &[Region]) -> Result<Vec<Region>> {
    let mut merged = Vec::<Region>::new();
    for region in regions {
        if let Some(last) = merged.last_mut()
            && region.shares_allocation
            && region.may_bridge
            && region.host.wrapping_sub(last.host) == region.device - last.device
        {
            last.size = region.device - last.device + region.size;
        } else {
            merged.add(Region { shares_allocation: false, ..*region })?;
        }
    }
    Ok(merged)
}

struct Builder {
    chunks: Vec<Chunk>,
    chunk: Chunk,
    limit: usize,
}

impl Builder {
    fn end_chunk(&mut self) -> Result {
        if self.chunk.host_runs.is_empty() {
            return Ok(());
        }
        let empty = Chunk::new(self.chunk.host.clone(), self.chunk.is_direct);
        self.chunks.add(replace(&mut self.chunk, empty))
    }

    /// The position at which `region` would extend the last copy on the host, if it is at most
    /// `max_gap` bytes past that.
    #[inline]
    fn position_in_last_run(&self, region: &Region, max_gap: usize) -> Option<usize> {
        let &(buffer, last) = self.chunk.host_runs.last()?;
        let gap = region.host.checked_sub(last.address + last.size)?;
        (buffer == region.buffer && gap <= max_gap).then_some(self.chunk.size + gap)
    }

    /// Puts the first `size` bytes of `region` at `position`, and advances it past them on the host.
    #[inline]
    fn place(&mut self, region: &mut Region, position: usize, size: usize, joins: bool) -> Result {
        match self.chunk.host_runs.last_mut() {
            Some((_, last)) if joins => last.size = position + size - last.position,
            _ => {
                let run = Run { position, address: region.host, size };
                self.chunk.host_runs.add((region.buffer, run))?;
            }
        }
        self.chunk.size = position + size;
        (region.host, region.size) = (region.host + size, region.size - size);
        Ok(())
    }

    /// Adds a dense region that gets a copy of its own, and splits it where a chunk fills up.
    fn add_copy(&mut self, mut region: Region) -> Result {
        if self.chunk.is_direct {
            let run = Run { position: 0, address: region.device, size: region.size };
            self.chunk.device_runs.add(run)?;
            return self.place(&mut region, 0, run.size, false);
        }
        while region.size > 0 {
            let adjacent = self.position_in_last_run(&region, 0);
            let last = self.chunk.device_runs.last().filter(|_| region.shares_allocation);
            let shared = last.map(|last| last.position + (region.device - last.address));
            let position =
                shared.or(adjacent).unwrap_or(self.chunk.size.next_multiple_of(WIDEST_WORD));
            if position >= self.limit {
                self.end_chunk()?;
                continue;
            }
            let size = region.size.min(self.limit - position);
            match self.chunk.device_runs.last_mut() {
                Some(last) if shared.is_some() => last.size = position + size - last.position,
                _ => self.chunk.device_runs.add(Run { position, address: region.device, size })?,
            }
            self.place(&mut region, position, size, adjacent == Some(position))?;
            region.device += size;
        }
        Ok(())
    }

    /// Adds a region for the kernel. `last_layout` is the start of the layout that was added last,
    /// both in `layouts` and in the chunk's.
    #[inline]
    fn add_pieces(
        &mut self,
        region: &Region,
        layouts: &[i64],
        last_layout: &mut Option<(usize, usize)>,
    ) -> Result {
        let (mut rest, layout) = (*region, region.layout.map(|start| layout_at(layouts, start)));
        let overhead =
            WIDEST_WORD + PIECE_SIZE + 8 * layout.as_ref().map_or(0, ExactSizeIterator::len);
        let most = if layout.is_some() { STRIDED_PIECE } else { self.limit / 2 };
        while rest.size > 0 {
            let (size, first) = (rest.size.min(most), region.size - rest.size);
            let bridged =
                self.position_in_last_run(&rest, if rest.may_bridge { MAX_GAP } else { 0 });
            // Keep the alignment that the frame gave the array, so that the kernel can use it.
            let aligned = self.chunk.size + rest.host.wrapping_sub(self.chunk.size) % WIDEST_WORD;
            let position = bridged.unwrap_or(aligned);
            if position + size + self.chunk.table_size() + overhead > self.limit {
                self.end_chunk()?;
                *last_layout = None;
                continue;
            }
            if let Some(words) = &layout
                && last_layout.is_none_or(|(start, _)| start != words.start)
            {
                *last_layout = Some((words.start, self.chunk.layouts.len()));
                self.chunk.layouts.checked_reserve(words.len())?;
                self.chunk.layouts.extend(&layouts[words.clone()]);
            }
            let layout = last_layout.filter(|_| layout.is_some()).map(|(_, start)| start);
            let (skipped, first) = if layout.is_some() { (0, first) } else { (first, 0) };
            let run = Run { position, address: region.device + skipped, size };
            self.chunk.pieces.add(Piece { run, first, layout })?;
            self.place(&mut rest, position, size, bridged.is_some())?;
        }
        Ok(())
    }
}
