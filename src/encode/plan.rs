//! A frame with every size and offset fixed, and the ways to write it out.

use std::ops::Range;

use crc32fast::Hasher;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyMemoryView};
use treepack_format::{Codec, HEADER_SIZE, Header, blocks, grow};

use super::builder::{Data, FrameBuilder};
use super::encoder::encode;
use crate::callbacks;
use crate::errors::{out_of_memory, unreadable};
use crate::options::PackOptions;
use crate::raw::{self, Destination, Image, Memory, Object, Output, Piece, Source};

/// A smaller array is cheaper to copy than to pass on as a part of its own.
const BORROWED_FROM: usize = 32 << 10;
/// A broadcast array can claim any size. This is far below where offsets overflow.
const MAX_FRAME: usize = 1 << 56;
/// Past this, the list of blocks alone would strain the memory.
const MAX_COMPRESSED: usize = 1 << 41;

/// For the Python layers that fill their own destinations.
#[pyclass(frozen, module = "treepack._native")]
pub struct Plan {
    header: Header,
    image: Image,
    has_holes: bool,
    /// What it is yet to be compressed with.
    compress: Option<Codec>,
    stream: Option<Py<PyAny>>,
    /// Memory of the tree that is in no piece, because it was copied already.
    copied: Vec<Range<usize>>,
    // What compression needs: the large buffers of the data, and the cost of reading the frame.
    buffers: Vec<Range<usize>>,
    cost: usize,
}

impl Plan {
    /// The frame itself. One that is all in its writer needs no plan.
    #[inline(always)]
    pub fn pack<'py>(tree: &Object<'py>, options: PackOptions) -> PyResult<Object<'py>> {
        let (py, mut frame) = (tree.py(), FrameBuilder::new(tree.py(), false));
        let root = encode(tree, &mut frame, options.allow_pickle)?;
        if !frame.data.pieces.is_empty() || options.checksum || options.compress.is_some() {
            return Self::of(py, frame, root, options)?.into_final(py)?.to_bytes(py);
        }
        let (header, head) = frame.writer.finish(root, false).map_err(unreadable)?;
        let frame = raw::padded_bytes(py, &head, header.length);
        Image::release_head(py, head);
        frame
    }

    /// Plans the final frame.
    #[inline]
    pub fn build(tree: &Object, options: PackOptions) -> PyResult<Self> {
        Self::plain(tree, options)?.into_final(tree.py())
    }

    /// Plans the frame as it is before compression.
    pub fn plain(tree: &Object, options: PackOptions) -> PyResult<Self> {
        let mut frame = FrameBuilder::new(tree.py(), options.allows_blanks);
        let root = encode(tree, &mut frame, options.allow_pickle)?;
        Self::of(tree.py(), frame, root, options)
    }

    #[inline(always)]
    fn into_final(self, py: Python) -> PyResult<Self> {
        match self.compress {
            Some(codec) => self.compressed_with(py, codec),
            None => Ok(self),
        }
    }

    #[inline(always)]
    fn of(
        py: Python,
        mut frame: FrameBuilder,
        root: usize,
        options: PackOptions,
    ) -> PyResult<Self> {
        frame.data.begin(py);
        let FrameBuilder {
            writer, data: Data { pieces, buffers, has_holes, gaps, copied }, ..
        } = frame;
        let cost = writer.cost();
        let (header, head) = writer.finish(root, options.checksum).map_err(unreadable)?;
        if header.length > MAX_FRAME {
            return Err(PyMemoryError::new_err("the frame would be larger than any memory"));
        }
        Ok(Self {
            image: Image::new(&header, head, gaps, pieces).map_err(out_of_memory)?,
            header,
            has_holes,
            compress: options.compress,
            stream: options.stream.map(Bound::unbind),
            copied,
            buffers,
            cost,
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.header.length
    }

    /// What a read of the frame is charged.
    pub fn cost(&self) -> usize {
        self.cost
    }

    /// Whether writing to these addresses would change the tree.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        self.image.pieces().iter().any(|piece| piece.overlaps(addresses))
            || self.copied.iter().any(|own| own.start < addresses.end && addresses.start < own.end)
    }

    /// Writes the frame at the start of `room`.
    ///
    /// # Panics
    /// If it does not fit.
    #[inline]
    pub fn write(&self, py: Python, room: &mut impl Output) -> PyResult<()> {
        self.stage(py, 0..self.size(), room)?;
        let (image, mut out) = (self.image.unmoved(py, 0..self.size())?, room.destination());
        if !self.header.checksum && self.size() >= raw::PARALLEL_FROM && self.is_mostly_blank() {
            image.fill_here(0, out.take(self.size()));
            return Ok(());
        }
        if !self.header.checksum {
            return image.fill(py, 0, out.take(self.size()), false).map(drop);
        }
        let mut out = out.take(self.size());
        image.fill_here(0, out.take(HEADER_SIZE));
        let crc = image.fill(py, HEADER_SIZE, out.take(self.header.body().len()), true)?;
        out.copy_from(py, &crc.unwrap_or_default().finalize().to_le_bytes())
    }

    /// Whether there is too little to write for other threads to help.
    fn is_mostly_blank(&self) -> bool {
        let few = self.image.pieces().iter().take(64);
        let blank: usize = few.filter(|piece| piece.is_blank()).map(Piece::size).sum();
        self.size() - blank < raw::PARALLEL_FROM
    }

    #[inline]
    pub fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        Source::new_bytes(py, self.size(), |room| self.write(py, room))
    }

    /// Passes the frame to `emit` in parts, which are copied about `window` bytes at a time. With
    /// `most`, large arrays are lent instead: only the largest, if there would be more parts.
    pub fn for_each_part<'py>(
        &self,
        py: Python<'py>,
        window: usize,
        most: Option<usize>,
        mut emit: impl FnMut(Bound<'py, PyMemoryView>) -> PyResult<()>,
    ) -> PyResult<()> {
        let least = most.map_or(Ok((usize::MAX, 0)), |most| self.least_lent(most))?;
        let is_lent = |piece: &Piece| (piece.size(), piece.offset) >= least && piece.is_lendable();
        let (mut at, end, mut crc) = (0, self.header.body().end, Hasher::new());
        while at < end {
            let pieces = self.image.pieces_from(at);
            let part = if let Some(piece) =
                pieces.first().filter(|piece| piece.offset == at && is_lent(piece))
            {
                piece.lend(py)?
            } else {
                let mut stop = end.min(at.saturating_add(window));
                for piece in pieces {
                    if piece.offset >= stop || is_lent(piece) {
                        stop = stop.min(piece.offset);
                        break;
                    }
                    // A device array is staged whole.
                    stop = if piece.hole().is_some() { stop.max(piece.range().end) } else { stop };
                }
                PyMemoryView::from(&Source::new_bytes(py, stop - at, |room| {
                    self.stage(py, at..stop, room)?;
                    self.fill(py, at, room.destination())
                })?)?
            };
            if self.header.checksum {
                let skip = HEADER_SIZE.saturating_sub(at);
                crc.combine(&raw::checksum(py, &Source::new(&part)?.bytes()[skip..])?);
            }
            at += part.len()?;
            emit(part)?;
            py.check_signals()?;
        }
        if self.header.checksum {
            emit(PyMemoryView::from(&PyBytes::new(py, &crc.finalize().to_le_bytes()))?)?;
        }
        Ok(())
    }

    /// The size and offset from which pieces can be lent without making more parts than `most`.
    fn least_lent(&self, most: usize) -> PyResult<(usize, usize)> {
        let pieces = self.image.pieces().iter();
        let large = pieces.filter(|piece| piece.size() >= BORROWED_FROM && piece.is_lendable());
        // The bytes after the last piece and the checksum, then each piece and the bytes before it.
        let (parts, _) = large.clone().fold((2, 0), |(parts, end), piece| {
            (parts + 1 + usize::from(piece.offset > end), piece.range().end)
        });
        if parts <= most {
            return Ok((BORROWED_FROM, 0));
        }
        let ranks = grow::collect(large.map(|piece| (piece.size(), piece.offset)));
        let mut ranks = ranks.map_err(out_of_memory)?;
        Ok(*ranks.select_nth_unstable_by(most / 2 - 2, |left, right| right.cmp(left)).1)
    }

    /// Fills `out` with the frame from `start` on, but for device bytes and the checksum.
    #[inline]
    pub fn fill(&self, py: Python, start: usize, out: Destination) -> PyResult<()> {
        self.image.unmoved(py, start..start + out.len())?.fill(py, start, out, false).map(drop)
    }

    /// Writes the checksum, if there is one, of a frame that is otherwise complete.
    pub fn seal(&self, py: Python, frame: &mut Source) -> PyResult<()> {
        if self.header.checksum {
            let crc =
                raw::checksum(py, &frame.bytes()[self.header.body()])?.finalize().to_le_bytes();
            let mut out = frame.destination();
            out.take(self.header.body().end);
            out.take(crc.len()).copy_from(py, &crc)?;
        }
        Ok(())
    }

    pub fn has_checksum(&self) -> bool {
        self.header.checksum
    }

    pub fn has_holes(&self) -> bool {
        self.has_holes
    }

    /// The staging layer's table of the device arrays in `range`, and those arrays.
    pub fn holes<'py>(
        &self,
        py: Python<'py>,
        range: Range<usize>,
    ) -> PyResult<(Object<'py>, Bound<'py, PyList>)> {
        let (mut table, owners) = (Vec::new(), PyList::empty(py));
        for (mut row, owner) in self.image.pieces_in(range.clone()).iter().filter_map(Piece::hole) {
            row[0] -= range.start;
            table.try_reserve(size_of_val(&row)).map_err(out_of_memory)?;
            table.extend(row.iter().flat_map(|value| value.to_le_bytes()));
            owners.append(owner)?;
        }
        Ok((raw::new_bytes(py, &table)?, owners))
    }

    /// The same frame, read from a copy of it that is complete but for the checksum.
    pub fn staged_in(&self, py: Python, frame: &Source) -> PyResult<Self> {
        let image = Image::of_pieces(vec![Piece::of_source(py, frame)]);
        let buffers = grow::collect(self.buffers.iter().cloned()).map_err(out_of_memory)?;
        Ok(Self { buffers, compress: self.compress, ..self.with_image(self.header, image) })
    }

    /// The plan of the final frame, if this is not it. Compressing reads every array.
    #[inline]
    pub fn compressed(&self, py: Python) -> PyResult<Option<Self>> {
        self.compress.map(|codec| self.compressed_with(py, codec)).transpose()
    }

    fn compressed_with(&self, py: Python, codec: Codec) -> PyResult<Self> {
        if self.size() > MAX_COMPRESSED {
            return Err(PyMemoryError::new_err("a frame of more than 2 TiB cannot be compressed"));
        }
        if self.has_holes {
            let mut frame = Source::of_memory(py, Memory::allocate(self.size(), true)?)?;
            self.stage(py, 0..self.size(), &mut frame)?;
            self.fill(py, 0, frame.destination())?;
            return self.staged_in(py, &frame)?.compressed_with(py, codec);
        }
        let image = self.image.unmoved(py, 0..self.size())?;
        let cuts = blocks::cut(&self.header, &self.buffers).map_err(unreadable)?;
        let store = |cut: &blocks::Cut| {
            let mut block = grow::filled(0, cut.image.len()).map_err(out_of_memory)?;
            let start = cut.image.start + self.header.legend_size;
            image.fill_here(start, block.as_mut_slice().into());
            Ok(blocks::deflate(codec, &block).map_err(unreadable)?.unwrap_or(block))
        };
        // A small frame takes less time than starting a thread.
        let stored = if self.size() < 1 << 20 {
            cuts.iter().map(store).collect()
        } else {
            crate::runtime::in_parallel(py, &cuts, store)
        }?;
        let sizes = grow::collect(stored.iter().map(Vec::len)).map_err(out_of_memory)?;
        let (header, head, positions) =
            blocks::lay_out(self.header, codec, &cuts, &sizes, self.cost).map_err(unreadable)?;
        let pieces = [(0, head)].into_iter().chain(positions.into_iter().zip(stored));
        let pieces =
            pieces.map(|(offset, bytes)| raw::check_memory().map(|()| Piece::owned(offset, bytes)));
        let pieces = grow::try_collect(pieces).map_err(out_of_memory)?;
        Ok(self.with_image(header, Image::of_pieces(pieces)))
    }

    fn with_image(&self, header: Header, image: Image) -> Self {
        let (copied, buffers) = (Vec::new(), Vec::new());
        Self {
            header,
            image,
            has_holes: false,
            compress: None,
            stream: None,
            copied,
            buffers,
            cost: self.cost,
        }
    }

    /// Downloads the device arrays in `range` of the frame, which `room` starts with.
    #[inline]
    fn stage(&self, py: Python, range: Range<usize>, room: &mut impl Output) -> PyResult<()> {
        if self.has_holes {
            let (table, owners) = self.holes(py, range.clone())?;
            if !owners.is_empty() {
                self.image.unmoved(py, range)?;
                callbacks::download(py, table, owners, room.lend(py)?, &self.stream)?;
            }
        }
        Ok(())
    }
}
