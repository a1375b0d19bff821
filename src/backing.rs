//! A pinned channel's pages, as `treepack.cuda._shared` sees them.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

#[pyclass(frozen, module = "treepack._native")]
pub struct Backing(pub treepack_shm::Backing);

impl Backing {
    /// To be called before the block is used, so that CUDA forgets any pages that it has lost.
    #[cold]
    pub fn meet(self, handle: &Bound<PyAny>) -> PyResult<()> {
        static MEET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        MEET.import(handle.py(), "treepack.cuda._shared", "meet")?.call1((handle, self)).map(drop)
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
