//! Trees through shared memory: the native half of `Channel` and of the block pool.

mod endpoint;
mod errors;
mod transfer;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use treepack_shm::{self as shm, Ticket};

use crate::descriptors;
use crate::raw::Block;
use errors::raise;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<Block>()?;
    module.add_class::<Invitation>()?;
    module.add_class::<Producer>()?;
    module.add_function(wrap_pyfunction!(descriptors::memory_file, module)?)?;
    module.add_function(wrap_pyfunction!(descriptors::nameless_file, module)?)?;
    module.add_function(wrap_pyfunction!(descriptors::seal, module)?)?;
    module.add_function(wrap_pyfunction!(redeem, module)?)?;
    module.add_function(wrap_pyfunction!(prepare_to_exit, module)?)
}

/// Stands in for a process being launched. Keep it until that has inherited the descriptor.
#[pyclass(frozen, module = "treepack._native")]
struct Invitation(shm::Invitation);

static INVITATIONS: AtomicUsize = AtomicUsize::new(0);

impl Invitation {
    fn new(invitation: shm::Invitation) -> Self {
        INVITATIONS.fetch_add(1, Relaxed);
        Self(invitation)
    }

    fn any_exist() -> bool {
        INVITATIONS.load(Relaxed) != 0
    }
}

impl Drop for Invitation {
    fn drop(&mut self) {
        INVITATIONS.fetch_sub(1, Relaxed);
    }
}

#[pymethods]
impl Invitation {
    fn fileno(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    #[getter]
    fn serial(&self) -> u32 {
        self.0.serial()
    }
}

/// One of a channel's declared producers.
#[pyclass(frozen, module = "treepack._native")]
struct Producer(Mutex<Option<shm::Producer>>);

#[pymethods]
impl Producer {
    fn end(&self, py: Python, failure: Option<&str>) -> PyResult<()> {
        let producer = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| producer.map_or(Ok(()), |producer| producer.end(failure))).map_err(raise)
    }
}

/// The block that `Endpoint._park` left in a pool that this process has open.
#[pyfunction]
fn redeem(py: Python, pool: u64, index: u64, stamp: u64) -> PyResult<Block> {
    py.detach(|| shm::Endpoint::find(pool)?.redeem(Ticket { index, stamp }))
        .map(Block::from)
        .map_err(raise)
}

/// Tell every channel that this process is exiting in good order.
#[pyfunction]
fn prepare_to_exit(py: Python) {
    py.detach(shm::prepare_to_exit);
}
