//! A message whose blanks the sender fills in place.

use std::time::Duration;

use pyo3::prelude::*;
use treepack_shm::{self as shm, Wait};

use super::endpoint::{Endpoint, truth};
use super::errors::raise;
use super::transfer;
use crate::options::PackOptions;
use crate::pack::Plan;
use crate::raw::{Memory, Object};
use crate::unpack::unpack_buffer;

#[pyclass(module = "treepack._native")]
pub struct Reservation {
    handle: Py<Endpoint>,
    block: shm::Reservation,
    timeout: Option<Duration>,
}

#[pymethods]
impl Reservation {
    /// With the tree as it lies in the block.
    #[staticmethod]
    fn of<'py>(
        handle: Bound<'py, Endpoint>,
        tree: &Object<'py>,
        #[pyo3(from_py_with = truth)] block: bool,
        timeout: Option<f64>,
    ) -> PyResult<(Self, Object<'py>)> {
        let (endpoint, timeout) = (handle.get().endpoint()?, transfer::patience(block, timeout)?);
        let plan =
            Plan::build(tree, PackOptions { allows_blanks: true, ..handle.get().pack_defaults() })?;
        let draft = transfer::write(&handle, &endpoint, &plan, timeout, &mut None)?;
        let reservation = endpoint.keep(draft).map_err(raise)?;
        let frame = Bound::new(handle.py(), Memory::from(reservation.lease()))?;
        let tree = unpack_buffer(&frame, &handle.get().usable(None)?)?;
        Ok((Self { handle: handle.unbind(), block: reservation, timeout }, tree))
    }

    fn send(&mut self, py: Python) -> PyResult<()> {
        let (endpoint, mut wait) = (self.handle.get().endpoint()?, Wait::new(self.timeout));
        let mut publish = || self.block.publish(&endpoint, &mut wait);
        match publish().map_err(raise)? {
            Some(()) => Ok(()),
            None => transfer::wait_for(self.handle.bind(py), publish)?.map_err(raise),
        }
    }
}
