//! A *transfer*: all that one call copies between a frame and one library's arrays on one device.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::chunk::Chunk;
use super::chunking::{self, MIN_LIMIT};
use super::region::{Host, Region, layout_at};
use crate::errors::Result;
use crate::raw::cuda::Stream;

/// It keeps the frame alive, but not the device arrays.
#[pyclass(frozen, module = "treepack._native")]
pub struct Transfer {
    pub(super) host: Arc<Host>,
    pub(super) regions: Vec<Region>,
    /// The layouts of the strided regions, in the form that `gather.cu` describes.
    pub(super) layouts: Vec<i64>,
}

#[pymethods]
impl Transfer {
    #[getter]
    fn is_upload(&self) -> bool {
        self.host.is_upload()
    }

    /// The object that owns the host memory, if the device might copy to and from it directly. It
    /// is None for `bytes`, which nobody pins, and if the memory is in several buffers.
    #[getter]
    fn pinnable(&self, py: Python) -> Option<&Py<PyAny>> {
        let [buffer] = self.host.buffers.as_slice() else { return None };
        Some(buffer.owner()).filter(|owner| !owner.bind(py).is_exact_instance_of::<PyBytes>())
    }

    /// Whether the host memory seems to be pinned. CUDA may still refuse to copy it.
    fn is_pinned(&self, stream: &Stream) -> bool {
        let start = self.regions.iter().map(|region| region.host).min();
        let end = self.regions.iter().map(|region| region.host + region.size).max();
        start.zip(end).is_some_and(|(start, end)| stream.is_pinned(start, end - start))
    }

    /// Chunks whose staging blocks take at most `limit` bytes. Those that need the kernel come
    /// first. Without `gather` none does, and the strided arrays are left out.
    fn chunks(&self, limit: usize, direct: bool, gather: bool) -> Result<Vec<Chunk>> {
        if limit < MIN_LIMIT {
            return Err(PyValueError::new_err("the limit on a chunk is too small").into());
        }
        Ok(chunking::split(&self.host, (&self.regions, &self.layouts), limit, direct, gather)?)
    }

    /// The host address, the device address and the size of each dense region.
    fn dense_regions<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let regions = PyList::empty(py);
        for region in self.regions.iter().filter(|region| region.layout.is_none()) {
            regions.append((region.host, region.device, region.size))?;
        }
        Ok(regions)
    }

    /// The host address, the device address, the shape and the strides of each strided array, taken
    /// as an array of bytes.
    fn strided_arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let arrays = PyList::empty(py);
        for region in &self.regions {
            let Some(start) = region.layout else { continue };
            let axes = self.layouts[layout_at(&self.layouts, start)][2..].chunks(2).rev();
            let (shape, strides): (Vec<_>, Vec<_>) = axes.map(|axis| (axis[0], axis[1])).unzip();
            arrays.append((region.host, region.device, shape, strides))?;
        }
        Ok(arrays)
    }
}
