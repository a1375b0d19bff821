//! A frame with every size and offset fixed, and the ways to write it out.

use std::ops::Range;

use crc32fast::Hasher;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyMemoryView};
use treepack_format::{Codec, HEADER_SIZE, Header, blocks, grow};

use super::encoder::Encoder;
use crate::errors::{out_of_memory, refusal, unreadable};
use crate::raw::{self, Destination, Image, Memory, Object, Piece, Source};

/// A smaller array is cheaper to copy than to pass on as a part of its own.
const BORROWED_FROM: usize = 32 << 10;
/// A broadcast array can claim any size. This is far below where offsets overflow.
const MAX_FRAME: usize = 1 << 56;
/// Past this, the list of blocks alone would strain the memory.
const MAX_COMPRESSED: usize = 1 << 41;

pub struct Options<'py> {
    pub checksum: bool,
    pub codec: Option<Codec>,
    pub stream: Option<Object<'py>>,
}

impl<'py> Options<'py> {
    #[inline]
    pub fn new(
        checksum: bool,
        compress: Option<&str>,
        stream: Option<Object<'py>>,
    ) -> PyResult<Self> {
        let codec = match compress {
            None => None,
            Some("lz4") => Some(Codec::Lz4),
            Some("zstd") => Some(Codec::Zstd),
            Some(other) => {
                return Err(PyValueError::new_err(format!(
                    "compress must be None, \"lz4\" or \"zstd\", not {other:?}"
                )));
            }
        };
        Ok(Self { checksum, codec, stream })
    }
}

pub struct Plan {
    header: Header,
    image: Image,
    has_holes: bool,
    /// Whether Python code may have run since the arrays were measured.
    pub may_be_stale: bool,
    stream: Option<Py<PyAny>>,
    /// Memory of the tree that is in no piece, because it was copied already.
    copied: Vec<Range<usize>>,
    // What compression needs: the large buffers of the data, and the cost of reading the frame.
    buffers: Vec<Range<usize>>,
    cost: usize,
}

impl Plan {
    /// Plans the final frame. To compress it, this reads every array.
    #[inline]
    pub fn build(tree: &Object, options: &Options) -> PyResult<Self> {
        let plan = Self::plain(tree, options)?;
        match options.codec {
            Some(codec) => plan.compressed(tree.py(), codec),
            None => Ok(plan),
        }
    }

    /// Plans the frame as it is before compression.
    pub fn plain(tree: &Object, options: &Options) -> PyResult<Self> {
        let mut encoder = Encoder::new(tree.py());
        let root = encoder.run(tree).map_err(|error| encoder.locate(error.into()))?;
        let cost = encoder.writer.cost();
        let (header, head) = encoder.writer.finish(root, options.checksum).map_err(unreadable)?;
        if header.length > MAX_FRAME {
            return Err(PyMemoryError::new_err("the frame would be larger than any memory"));
        }
        Ok(Self {
            image: Image::new(&header, head, encoder.gaps, encoder.arrays.pieces)
                .map_err(out_of_memory)?,
            header,
            has_holes: encoder.arrays.has_holes,
            may_be_stale: encoder.customs.ran_hooks()
                || encoder.ran_python
                || encoder.pulse.has_run_handlers(),
            stream: options.stream.clone().map(Bound::unbind),
            copied: encoder.customs.copied,
            buffers: encoder.arrays.buffers,
            cost,
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.header.length
    }

    /// Whether writing to these addresses would change the tree.
    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        self.image.pieces().iter().any(|piece| piece.overlaps(addresses))
            || self.copied.iter().any(|own| own.start < addresses.end && addresses.start < own.end)
    }

    /// Writes the frame at the start of `out`.
    ///
    /// # Panics
    /// If it does not fit.
    #[inline]
    pub fn write(&self, py: Python, mut out: Destination) -> PyResult<()> {
        let mut out = out.take(self.size());
        self.stage(py, 0, &mut out)?;
        if !self.header.checksum {
            return self.fill(py, 0, out);
        }
        self.check(py, 0..self.size())?;
        self.image.fill_here(0, out.take(HEADER_SIZE));
        let crc = self.image.fill(py, HEADER_SIZE, out.take(self.header.body().len()), true)?;
        out.copy_from(py, &crc.unwrap_or_default().finalize().to_le_bytes())
    }

    #[inline]
    pub fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        Destination::new_bytes(py, self.size(), |out| self.write(py, out))
    }

    /// Passes the frame to `emit` in parts. Large arrays are lent, and what lies between them is
    /// copied about `window` bytes at a time. If that makes more parts than `most`, only the
    /// largest arrays are lent.
    pub fn for_each_part<'py>(
        &self,
        py: Python<'py>,
        window: usize,
        most: usize,
        mut emit: impl FnMut(Bound<'py, PyMemoryView>) -> PyResult<()>,
    ) -> PyResult<()> {
        let least = self.least_lent(most)?;
        let is_lent = |piece: &Piece| (piece.size(), piece.offset) >= least && piece.is_lendable();
        let (mut at, end, mut crc) = (0, self.header.body().end, Hasher::new());
        while at < end {
            let pieces = self.image.pieces_from(at);
            let part = if let Some(piece) =
                pieces.first().filter(|piece| piece.offset == at && is_lent(piece))
            {
                self.check_unmoved(py, piece.range())?;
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
                PyMemoryView::from(&Destination::new_bytes(py, stop - at, |mut out| {
                    self.check_unmoved(py, at..stop)?;
                    self.stage(py, at, &mut out)?;
                    self.fill(py, at, out)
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
        self.check(py, start..start + out.len())?;
        self.image.fill(py, start, out, false).map(drop)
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
        for (mut row, owner) in self.pieces_in(range.clone()).filter_map(Piece::hole) {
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
        Ok(Self { buffers, ..self.with_image(self.header, image) })
    }

    pub fn compressed(&self, py: Python, codec: Codec) -> PyResult<Self> {
        if self.size() > MAX_COMPRESSED {
            return Err(PyMemoryError::new_err("a frame of more than 2 TiB cannot be compressed"));
        }
        if self.has_holes {
            let mut frame = Source::of_memory(py, Memory::allocate(self.size(), true)?)?;
            self.stage(py, 0, &mut frame.destination())?;
            self.fill(py, 0, frame.destination())?;
            return self.staged_in(py, &frame)?.compressed(py, codec);
        }
        self.check(py, 0..self.size())?;
        let cuts = blocks::cut(&self.header, &self.buffers).map_err(unreadable)?;
        let store = |cut: &blocks::Cut| {
            let mut block = grow::filled(0, cut.image.len()).map_err(out_of_memory)?;
            let start = cut.image.start + self.header.legend_size;
            self.image.fill_here(start, block.as_mut_slice().into());
            Ok(blocks::deflate(codec, &block).map_err(unreadable)?.unwrap_or(block))
        };
        // A small frame takes less time than starting a thread.
        let stored = if self.size() < 1 << 20 {
            cuts.iter().map(store).collect()
        } else {
            raw::in_parallel(py, &cuts, store)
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
            may_be_stale: false,
            stream: None,
            copied,
            buffers,
            cost: self.cost,
        }
    }

    /// Downloads the device arrays that belong in `out`, which is the frame from `start` on.
    #[inline]
    fn stage(&self, py: Python, start: usize, out: &mut Destination) -> PyResult<()> {
        static DOWNLOAD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.has_holes {
            let (table, owners) = self.holes(py, start..start + out.len())?;
            if !owners.is_empty() {
                self.check(py, start..start + out.len())?;
                let download = DOWNLOAD.import(py, "treepack.cuda._download", "download")?;
                download.call1((table, owners, out.lend(py)?, &self.stream))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn check(&self, py: Python, range: Range<usize>) -> PyResult<()> {
        if self.may_be_stale { self.check_unmoved(py, range) } else { Ok(()) }
    }

    fn check_unmoved(&self, py: Python, range: Range<usize>) -> PyResult<()> {
        for piece in self.pieces_in(range) {
            if piece.has_moved(py)? {
                return Err(refusal(
                    "an array was resized or moved while the tree was being packed",
                ));
            }
        }
        Ok(())
    }

    fn pieces_in(&self, range: Range<usize>) -> impl Iterator<Item = &Piece> {
        self.image.pieces_from(range.start).iter().take_while(move |piece| piece.offset < range.end)
    }
}
