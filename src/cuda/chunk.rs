//! A *chunk*: as much of a transfer as passes through one staging block.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use treepack_format::grow::Grow;

use super::region::Host;
use crate::errors::Result;
use crate::raw::cuda::{Event, Kernel, Queue, Stream};
use crate::raw::{Object, Output, Source};

/// The widest word that the gather kernel copies.
pub const WIDEST_WORD: usize = 16;
/// The size of the struct `Piece` of `gather.cu`.
pub const PIECE_SIZE: usize = 5 * size_of::<i64>();

/// The bytes at `position` in a chunk, and their `address` on the host or on the device.
#[derive(Clone, Copy)]
pub struct Run {
    pub position: usize,
    pub address: usize,
    pub size: usize,
}

/// The work of one thread block of the gather kernel. The address of `run` is that of the array's
/// first item.
pub struct Piece {
    pub run: Run,
    /// Where the piece starts among the array's bytes.
    pub first: usize,
    /// Where the array's layout is among the chunk's layouts, if it is strided.
    pub layout: Option<usize>,
}

/// A chunk has either `device_runs`, which are copied one by one, or `pieces`, which the kernel
/// copies between the arrays and scratch memory on the device.
#[pyclass(frozen, module = "treepack._native")]
pub struct Chunk {
    pub(super) host: Arc<Host>,
    /// Whether the device copies to and from the frame itself. The block then holds only the table,
    /// and each of the `device_runs` belongs to one of the `host_runs`.
    pub(super) is_direct: bool,
    pub(super) size: usize,
    /// Each with the index of its buffer.
    pub(super) host_runs: Vec<(usize, Run)>,
    pub(super) device_runs: Vec<Run>,
    pub(super) pieces: Vec<Piece>,
    pub(super) layouts: Vec<i64>,
}

impl Chunk {
    pub(super) fn new(host: Arc<Host>, is_direct: bool) -> Self {
        let (host_runs, device_runs, pieces, layouts) = Default::default();
        Self { host, is_direct, size: 0, host_runs, device_runs, pieces, layouts }
    }

    pub(super) fn table_size(&self) -> usize {
        self.pieces.len() * PIECE_SIZE + size_of_val(self.layouts.as_slice())
    }

    /// Where the table is in the scratch memory: after the data.
    fn table_position(&self) -> usize {
        self.size.next_multiple_of(WIDEST_WORD)
    }

    /// Writes the kernel's table at the end of the part of `block` that this chunk uses.
    fn write_table(&self, block: &mut Source, scratch: usize) {
        let mut out = block.destination();
        out.take(self.block_size() - self.table_size());
        let mut write = |word: usize| out.take(8).copy_here(&word.to_ne_bytes());
        let layouts = self.pieces.len() * PIECE_SIZE / 8;
        for &Piece { run, first, layout } in &self.pieces {
            // The kernel adds the target to the address of the scratch memory.
            let (source, target) = if self.host.is_upload() {
                (scratch + run.position, run.address.wrapping_sub(scratch))
            } else {
                (run.address, run.position)
            };
            let layout = layout.map_or(0, |start| layouts + start);
            [source, target, run.size, first, layout].into_iter().for_each(&mut write);
        }
        self.layouts.iter().for_each(|&word| write(word as usize));
    }

    fn checked_block(&self, block: &Object) -> PyResult<Source> {
        Some(Source::writable(block)?)
            .filter(|block| block.addresses().len() >= self.block_size())
            .ok_or_else(|| PyValueError::new_err("the block is smaller than the chunk"))
    }
}

#[pymethods]
impl Chunk {
    /// How large a staging block the chunk needs. It may be 0.
    #[getter]
    fn block_size(&self) -> usize {
        self.table_size() + if self.is_direct { 0 } else { self.table_position() }
    }

    /// How much device memory the kernel needs. It is 0 if the chunk needs no kernel.
    #[getter]
    fn scratch_size(&self) -> usize {
        if self.pieces.is_empty() { 0 } else { self.table_position() + self.table_size() }
    }

    /// Copies a staged chunk of an upload from the frame to `block`.
    fn copy_in(&self, block: &Object) -> Result {
        let (py, mut block) = (block.py(), self.checked_block(block)?);
        let (mut out, mut at, mut requests) = (block.destination(), 0, Vec::new());
        for &(buffer, run) in &self.host_runs {
            let buffer = &self.host.buffers[buffer];
            let bytes = &buffer.bytes()[run.address - buffer.addresses().start..][..run.size];
            out.take(run.position - at);
            at = run.position + run.size;
            requests.add((bytes, out.take(run.size)))?;
        }
        self.host.origin.as_ref().map_or(Ok(()), |origin| origin.copy_all(py, requests))
    }

    /// Copies a staged chunk of a download from `block` to the frame.
    fn copy_out(&self, block: &Object) -> PyResult<()> {
        let (py, block) = (block.py(), self.checked_block(block)?);
        let mut frame = self.host.buffers[0].clone_ref(py);
        let mut at = frame.addresses().start;
        let mut out = frame.destination();
        for (_, run) in &self.host_runs {
            out.take(run.address - at);
            at = run.address + run.size;
            out.take(run.size).copy_from(py, &block.bytes()[run.position..][..run.size])?;
        }
        Ok(())
    }

    /// Queues the chunk's copies, and then an event that `sleep` is for. `gather` is the kernel and
    /// the address of its scratch memory. Those and `block` must be kept until the event.
    fn queue(
        &self,
        stream: &Stream,
        block: &Object,
        gather: Option<(Bound<Kernel>, usize)>,
        sleep: bool,
    ) -> PyResult<Event> {
        let (py, mut block) = (block.py(), self.checked_block(block)?);
        let (staging, is_upload) = (block.addresses().start, self.host.is_upload());
        let copy = |queue: Queue, host, device, size| {
            if is_upload { queue.copy(device, host, size) } else { queue.copy(host, device, size) }
        };
        if self.pieces.is_empty() {
            return stream.queue(py, |queue| {
                for (index, run) in self.device_runs.iter().enumerate() {
                    let direct = self.is_direct.then(|| self.host_runs[index].1.address);
                    copy(queue, direct.unwrap_or(staging + run.position), run.address, run.size)?;
                }
                queue.record(sleep)
            });
        }
        let (kernel, scratch) =
            gather.ok_or_else(|| PyValueError::new_err("the chunk needs the kernel"))?;
        let (kernel, table) = (kernel.get(), scratch + self.table_position());
        self.write_table(&mut block, scratch);
        stream.queue(py, |queue| {
            let copy_data = || {
                if !self.is_direct {
                    return copy(queue, staging, scratch, self.size);
                }
                let mut runs = self.host_runs.iter().map(|(_, run)| run);
                runs.try_for_each(|run| copy(queue, run.address, scratch + run.position, run.size))
            };
            if is_upload && !self.is_direct {
                // The table follows the data in the block too, so one copy takes both.
                queue.copy(scratch, staging, self.block_size())?;
            } else {
                let size = self.table_size();
                queue.copy(table, staging + self.block_size() - size, size)?;
                if is_upload {
                    copy_data()?;
                }
            }
            queue.launch(kernel, self.pieces.len() as u32, table, scratch)?;
            if !is_upload {
                copy_data()?;
            }
            queue.record(sleep)
        })
    }
}
