//! The arrays of a frame that may go to a device, and how they are laid out there.
//!
//! A library makes one device array for each *part*. A part is one array of the frame, or the small
//! rows of a list joined end to end, which the library then splits.

use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use treepack_format::Span;
use treepack_format::grow::{self, Grow};

use super::chunk::WIDEST_WORD;
use super::chunking::FEW_ARRAYS;
use super::region::{Host, Region};
use super::transfer::Transfer;
use crate::errors::Result;
use crate::raw::{self, Object, Order};

/// From this size, an array is aligned as the libraries' allocators align theirs, and is never
/// joined with others.
const ALIGNED_FROM: usize = 1000;
const ALIGNMENT: usize = 512;

/// Arrays of one style and dtype.
pub struct ArrayColumn {
    pub span: Span,
    /// As the library's `wrap` takes it.
    pub dtype: Py<PyAny>,
    pub library: u8,
    pub marks: u8,
    /// The device that the arrays were on when they were packed.
    pub source_device: Option<u32>,
    pub order: Order,
    pub rank: usize,
    /// The shapes of all the arrays, one after another.
    pub dims: Vec<usize>,
    /// The host addresses of each array, and which of the frame's buffers holds them.
    pub bytes: Vec<Range<usize>>,
    pub buffer: usize,
    /// Whether the small arrays are one part.
    pub joins_rows: bool,
    /// The device arrays. It stays empty if the column stays on the host.
    pub uploaded: Vec<Py<PyAny>>,
}

impl ArrayColumn {
    /// Whether there are many small arrays that can be the rows of one larger array.
    pub fn has_small_rows(&self) -> bool {
        let mut small = (0..self.bytes.len()).filter(|&item| self.bytes[item].len() < ALIGNED_FROM);
        let trailing = |item| &self.shape(item)[1..];
        self.rank > 0
            && self.order == Order::C
            && self.marks == 0
            && small.clone().nth(FEW_ARRAYS).is_some()
            && small.next().is_some_and(|first| small.all(|item| trailing(item) == trailing(first)))
    }

    fn shape(&self, item: usize) -> &[usize] {
        &self.dims[item * self.rank..][..self.rank]
    }

    /// The items that are joined, which are the first part, or else those that are a part each.
    fn items(&self, joined: bool) -> impl Iterator<Item = usize> + Clone {
        let is_joined = |item: usize| self.joins_rows && self.bytes[item].len() < ALIGNED_FROM;
        (0..self.bytes.len()).filter(move |&item| is_joined(item) == joined)
    }

    /// The strides in items of an array of this shape, or `None` for C order.
    fn strides(&self, shape: &[usize]) -> Option<Vec<usize>> {
        let axes: Vec<_> = match self.order {
            Order::C => return None,
            Order::Fortran => (0..self.rank).rev().collect(),
            Order::Permuted(axes) => axes.order(self.rank).collect(),
        };
        let (mut strides, mut step) = (vec![0; self.rank], 1_usize);
        for &axis in axes.iter().rev() {
            (strides[axis], step) = (step, step.saturating_mul(shape[axis].max(1)));
        }
        Some(strides)
    }
}

/// Python chooses among the columns by their index.
#[pyclass(module = "treepack._native")]
pub struct Uploads {
    host: Arc<Host>,
    pub columns: Vec<ArrayColumn>,
}

impl Uploads {
    pub fn new(host: Host, columns: Vec<ArrayColumn>) -> Self {
        Self { host: Arc::new(host), columns }
    }
}

#[pymethods]
impl Uploads {
    /// For each column: its library's code, its dtype, and the device that it was packed from or -1.
    fn styles<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let style = |column: &ArrayColumn| {
            (column.library, column.dtype.clone_ref(py), column.source_device.map_or(-1, i64::from))
        };
        PyList::new(py, self.columns.iter().map(style))
    }

    /// The parts of `columns`, each as the Python type `Part` describes it.
    fn parts<'py>(&self, py: Python<'py>, columns: Vec<usize>) -> Result<Bound<'py, PyList>> {
        let (parts, mut end) = (PyList::empty(py), 0_usize);
        for column in columns.into_iter().map(|index| &self.columns[index]) {
            let mut add = |shape: &[usize], size: usize, lengths: Option<Object>| {
                let start =
                    end.next_multiple_of(if size < ALIGNED_FROM { WIDEST_WORD } else { ALIGNMENT });
                end = start + size;
                let strides =
                    column.strides(shape).map(|steps| PyTuple::new(py, steps)).transpose()?;
                let shape = PyTuple::new(py, shape)?;
                parts.append((shape, strides, &column.dtype, column.marks, lengths, start, size))
            };
            let rows = column.items(true);
            if let Some(first) = rows.clone().next() {
                let (lengths, mut shape) =
                    (rows.clone().map(|item| column.shape(item)[0]), column.shape(first).to_vec());
                shape[0] = lengths.clone().fold(0, usize::saturating_add);
                let int = |length| -> Result<_> { Ok(raw::new_int(py, length as i64, false)?) };
                let ints = grow::try_collect(lengths.map(int))?;
                let size = rows.map(|item| column.bytes[item].len()).sum();
                add(&shape, size, Some(raw::list_of(py, &ints)?))?;
            }
            for item in column.items(false) {
                add(column.shape(item), column.bytes[item].len(), None)?;
            }
        }
        Ok(parts)
    }

    /// Takes the device array of each part of `columns`, or the list of its rows, and its address.
    /// If `in_one_allocation`, the parts lie at their offsets. Returns the copies that fill them.
    fn place(
        &mut self,
        columns: Vec<usize>,
        arrays: &Bound<PyList>,
        addresses: &Bound<PyList>,
        in_one_allocation: bool,
    ) -> Result<Transfer> {
        let lost = || PyValueError::new_err("the upload lost arrays");
        let (mut parts, mut regions) = (arrays.iter().zip(addresses), Vec::new());
        for index in columns {
            let column = &self.columns[index];
            let mut uploaded = grow::collect(column.bytes.iter().map(|_| arrays.py().None()))?;
            if column.joins_rows {
                let (rows, address) = parts.next().ok_or_else(lost)?;
                let rows = rows.cast_into::<PyList>().map_err(PyErr::from)?;
                let (mut rows, first, mut at) = (rows.iter(), address.extract()?, 0);
                for item in column.items(true) {
                    uploaded[item] = rows.next().ok_or_else(lost)?.unbind();
                    let shares = in_one_allocation || at > 0;
                    add_region(&mut regions, column, item, usize::wrapping_add(first, at), shares)?;
                    at += column.bytes[item].len();
                }
            }
            for item in column.items(false) {
                let (array, address) = parts.next().ok_or_else(lost)?;
                uploaded[item] = array.unbind();
                add_region(&mut regions, column, item, address.extract()?, in_one_allocation)?;
            }
            self.columns[index].uploaded = uploaded;
        }
        Ok(Transfer { host: self.host.clone(), regions, layouts: Vec::new() })
    }
}

/// Adds the region that copies `item` to the address `device`, or extends the last one. `shares`
/// says whether that address is in the last one's allocation.
#[inline]
fn add_region(
    regions: &mut Vec<Region>,
    column: &ArrayColumn,
    item: usize,
    device: usize,
    shares: bool,
) -> Result {
    let (host, size, buffer) = (column.bytes[item].start, column.bytes[item].len(), column.buffer);
    let shares_allocation = shares && !regions.is_empty();
    match regions.last_mut().filter(|last| last.buffer == buffer) {
        _ if size == 0 => {}
        Some(last)
            if shares && (last.host + last.size, last.device + last.size) == (host, device) =>
        {
            last.size += size;
        }
        last => {
            let (layout, may_bridge) = (None, last.is_some());
            regions.add(Region {
                host,
                buffer,
                device,
                size,
                layout,
                may_bridge,
                shares_allocation,
            })?;
        }
    }
    Ok(())
}
