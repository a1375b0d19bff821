//! A gathered frame, whose arrays are still in the frames that they came from.

use std::hint::black_box;

use crate::grow::{self, Grow};
use crate::{Codec, HEADER_SIZE, Header, Result, blocks};

const ZEROS: &[u8] = &[0; 4096];

pub struct Gathered<'a> {
    pub header: Header,
    /// The header, the legend and the structure.
    pub(super) head: Vec<u8>,
    pub(super) data: Vec<(usize, &'a [u8])>,
    pub(super) cost: usize,
}

impl Gathered<'_> {
    /// Counts `cost` besides that of the columns. Only whoever packed a custom type knows its own.
    pub fn charge(&mut self, cost: usize) {
        self.cost = self.cost.saturating_add(cost);
        self.header.fit(self.header.stored_data().end, self.cost);
        self.head[..HEADER_SIZE].copy_from_slice(&self.header.to_bytes());
    }

    /// Passes the frame to `put` in order, with zeros in place of a checksum.
    pub fn write<E>(&self, mut put: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let (base, mut at) = (self.header.stored_data().start, self.head.len());
        put(&self.head)?;
        let end = [(self.header.length - base, &[][..])];
        for some in self.data.chunks(64).chain([&end[..]]) {
            prefetch(some.iter().map(|(_, bytes)| *bytes));
            for &(offset, bytes) in some {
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

    /// The finished frame.
    pub fn to_bytes(&self, compress: Option<Codec>) -> Result<Vec<u8>> {
        let (mut header, mut frame) = (self.header, Vec::new());
        frame.checked_reserve(header.length)?;
        self.write(|bytes| {
            frame.extend_from_slice(bytes);
            Ok::<_, crate::Error>(())
        })?;
        if let Some(codec) = compress {
            let cuts = blocks::cut(&header, &[])?;
            let images = cuts.iter().map(|cut| &frame[header.legend_size..][cut.image.clone()]);
            let deflated = grow::try_collect(images.clone().map(|it| blocks::deflate(codec, it)))?;
            let stored = deflated.iter().zip(images).map(|(it, raw)| it.as_deref().unwrap_or(raw));
            let sizes = grow::collect(stored.clone().map(<[u8]>::len))?;
            let (own, mut out, places) = blocks::lay_out(header, codec, &cuts, &sizes, self.cost)?;
            out.checked_reserve(own.length - out.len())?;
            out.resize(own.length, 0);
            for (block, at) in stored.zip(places) {
                out[at..at + block.len()].copy_from_slice(block);
            }
            (header, frame) = (own, out);
        }
        if header.checksum {
            let crc = crc32fast::hash(&frame[header.body()]);
            frame[header.body().end..].copy_from_slice(&crc.to_le_bytes());
        }
        Ok(frame)
    }
}

/// Asks for the start of each, so that the processor waits for them all at once.
pub fn prefetch<'a>(all: impl Iterator<Item = &'a [u8]>) {
    black_box(all.filter_map(<[u8]>::first).fold(0, |all, byte| all | byte));
}
