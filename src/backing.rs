//! The pages of a pinned channel's block, exposed to `treepack.cuda._channel_pins`.

use pyo3::prelude::*;

use crate::callbacks;

#[pyclass(frozen, module = "treepack._native")]
pub struct Backing(pub treepack_shm::Backing);

impl Backing {
    /// Call this before the block is used. If the block's pages have changed since they were
    /// registered with CUDA, the old registration is dropped.
    #[cold]
    pub fn drop_stale_pin(self, handle: &Bound<PyAny>) -> PyResult<()> {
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
