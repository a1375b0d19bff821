//! A pinned channel's pages, as `treepack.cuda._shared` sees them.

use pyo3::prelude::*;

use crate::callbacks;

#[pyclass(frozen, module = "treepack._native")]
pub struct Backing(pub treepack_shm::Backing);

impl Backing {
    /// To be called before the block is used, so that CUDA forgets any pages that it has lost.
    #[cold]
    pub fn meet(self, handle: &Bound<PyAny>) -> PyResult<()> {
        callbacks::drop_stale_pin(handle, self)
    }
}

#[pymethods]
impl Backing {
    #[getter]
    fn address(&self) -> usize {
        self.0.addresses().start
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.addresses().len()
    }

    #[getter]
    fn channel(&self) -> u64 {
        self.0.channel()
    }

    #[getter]
    fn is_current(&self) -> bool {
        self.0.is_current()
    }
}
