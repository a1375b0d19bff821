//! The Python objects for an invitation to a new process, and for a declared producer.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use treepack_shm as shm;

use super::errors::to_python_error;

/// Represents a process that is being launched. Keep it until that process has inherited the
/// descriptor.
#[pyclass(frozen, module = "treepack._native")]
pub struct Invitation(pub shm::Invitation);

#[pymethods]
impl Invitation {
    fn fileno(&self) -> shm::Descriptor {
        self.0.descriptor()
    }

    fn settle(&self, pid: Option<u32>) {
        self.0.settle(pid);
    }

    #[getter]
    fn serial(&self) -> u32 {
        self.0.serial()
    }
}

/// One of a channel's declared producers.
#[pyclass(frozen, module = "treepack._native")]
pub struct Producer(Mutex<Option<shm::Producer>>);

impl Producer {
    pub fn new(producer: shm::Producer) -> Self {
        Self(Mutex::new(Some(producer)))
    }
}

#[pymethods]
impl Producer {
    fn end(&self, py: Python, failure: Option<&str>) -> PyResult<()> {
        let producer = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| producer.map_or(Ok(()), |producer| producer.end(failure)))
            .map_err(to_python_error)
    }
}
