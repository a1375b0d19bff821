//! `Channel.reserve`: a message whose `Blank` arrays the sender fills in shared memory.

use std::time::Duration;

use foldhash::HashSet;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use treepack_shm::{self as shm, Wait};

use super::endpoint::Endpoint;
use super::errors::to_python_error;
use super::transfer;
use crate::callbacks;
use crate::decode::unpack_buffer;
use crate::encode::Plan;
use crate::options::PackOptions;
use crate::raw::{self, Builtin, Memory, Object};

/// The context manager that `reserve` returns.
#[pyclass(module = "treepack._native")]
pub struct Reservation {
    handle: Py<Endpoint>,
    tree: Py<PyAny>,
    timeout: Option<Duration>,
    /// Inside the `with` block: the reserved block, and a snapshot of the tree's objects from
    /// `values_in`. Comparing with the snapshot shows whether the caller replaced an item.
    open: Option<(shm::Reservation, Vec<Py<PyAny>>)>,
}

#[pymethods]
impl Reservation {
    #[new]
    fn new(
        handle: Py<Endpoint>,
        tree: Py<PyAny>,
        block: &Object,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        Ok(Self {
            handle,
            tree,
            timeout: transfer::parse_timeout(block.is_truthy()?, timeout)?,
            open: None,
        })
    }

    fn __enter__<'py>(&mut self, py: Python<'py>) -> PyResult<Object<'py>> {
        if self.open.is_some() {
            return Err(PyValueError::new_err(
                "this reservation is open already: call reserve again",
            ));
        }
        let (handle, endpoint) = (self.handle.bind(py), self.handle.get().endpoint()?);
        let options = PackOptions { allows_blanks: true, ..handle.get().pack_defaults() };
        let plan = Plan::build(self.tree.bind(py), options)?;
        let draft = transfer::write(handle, &endpoint, &plan, self.timeout, &mut None)?;
        let block = endpoint.keep(draft).map_err(to_python_error)?;
        let frame = Bound::new(py, Memory::from(block.lease()))?;
        let tree = unpack_buffer(&frame, &handle.get().unpack_options(None)?)?;
        self.open = Some((block, values_in(&tree)?));
        Ok(tree)
    }

    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(&mut self, kind: &Object, _error: &Object, _traceback: &Object) -> PyResult<()> {
        let (py, Some((mut block, values))) = (kind.py(), self.open.take()) else { return Ok(()) };
        // Make the arrays read-only, because a later write would change the message while its
        // receiver is using it.
        for value in values.iter().map(|value| value.bind(py)) {
            if let Builtin::Array = raw::builtin(value) {
                value.call_method1(intern!(py, "setflags"), (false,))?;
            }
        }
        if !kind.is_none() {
            return Ok(());
        }
        let now = values_in(values[0].bind(py))?;
        if !now.iter().map(Py::as_ptr).eq(values.iter().map(Py::as_ptr)) {
            return Err(PyValueError::new_err(
                "an item of the reserved tree was replaced, added or removed, so nothing was sent. \
                 Write into its arrays instead, as in tree[\"image\"][...] = frame",
            ));
        }
        let (endpoint, mut wait) = (self.handle.get().endpoint()?, Wait::new(self.timeout));
        let mut publish = || block.publish(&endpoint, &mut wait);
        match publish().map_err(to_python_error)? {
            Some(()) => Ok(()),
            None => transfer::wait_for(self.handle.bind(py), publish)?.map_err(to_python_error),
        }
    }
}

/// Lists `tree` itself, and then every key and value in its containers and records.
fn values_in(tree: &Object) -> PyResult<Vec<Py<PyAny>>> {
    let (mut values, mut pending, mut opened) =
        (Vec::new(), vec![tree.clone()], HashSet::default());
    while let Some(value) = pending.pop() {
        match raw::builtin(&value) {
            Builtin::None
            | Builtin::Bool
            | Builtin::Int
            | Builtin::Float
            | Builtin::Str
            | Builtin::Array => {}
            // Open each container once, because a pickled value may contain a cycle.
            _ if !opened.insert(value.as_ptr().addr()) => {}
            _ => {
                if let Ok(dict) = value.cast::<PyDict>() {
                    pending.extend(dict.iter().flat_map(<[Object; 2]>::from));
                } else if let Ok(list) = value.cast::<PyList>() {
                    pending.extend(list);
                } else if let Ok(tuple) = value.cast::<PyTuple>() {
                    pending.extend(tuple);
                } else {
                    pending.extend(callbacks::record_contents(&value)?);
                }
            }
        }
        values.push(value.unbind());
    }
    Ok(values)
}
