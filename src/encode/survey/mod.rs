//! A pass over the whole tree before it is encoded, to find what a single column cannot show:
//! objects that appear twice, cycles, and values that only pickle can store.
//!
//! It runs under `allow_pickle`, or once the encoder meets an object that has user hooks or
//! compares by identity. It caches each hook's result, so that no hook runs twice.

mod graph;
mod placing;
mod reuse;
mod walk;

use std::sync::Arc;

use foldhash::HashMap;
use pyo3::prelude::*;

use super::builder::FrameBuilder;
use crate::errors::{Result, out_of_memory};
use crate::raw::{self, Builtin, Object};
use crate::types::Kind;

/// The survey's results. Each map is keyed by the address of an object, which its entry keeps
/// alive.
#[derive(Default)]
pub struct Findings<'py> {
    /// Objects that are stored once, each by the given kind instead of its class's.
    pub diverted: HashMap<usize, (Object<'py>, Arc<Kind>)>,
    /// Cached hook results, keyed by the addresses of the object and the hook.
    results: HashMap<(usize, usize), (Object<'py>, PyResult<Object<'py>>)>,
    /// Whether `diverted` has a built-in container, such as a list that appears twice. The row
    /// encoder does not look those up, and would write one again at each place.
    pub shares_containers: bool,
}

impl<'py> Findings<'py> {
    pub fn divert(&mut self, object: &Object<'py>, kind: Arc<Kind>) -> Result {
        self.shares_containers |= raw::builtin(object) != Builtin::Other;
        self.diverted.try_reserve(1).map_err(out_of_memory)?;
        self.diverted.insert(object.as_ptr().addr(), (object.clone(), kind));
        Ok(())
    }

    pub fn has_results(&self) -> bool {
        !self.results.is_empty()
    }

    pub fn result(&self, object: &Object<'py>, hook: &Py<PyAny>) -> Option<PyResult<Object<'py>>> {
        let (_, result) = self.results.get(&(object.as_ptr().addr(), hook.as_ptr().addr()))?;
        Some(result.as_ref().cloned().map_err(|error| error.clone_ref(object.py())))
    }

    fn keep(
        &mut self,
        object: &Object<'py>,
        hook: &Py<PyAny>,
        result: PyResult<Object<'py>>,
    ) -> Result {
        self.results.try_reserve(1).map_err(out_of_memory)?;
        let key = (object.as_ptr().addr(), hook.as_ptr().addr());
        self.results.insert(key, (object.clone(), result));
        Ok(())
    }
}

/// Surveys `roots`, which are all the objects left to encode, and adds the results to `findings`.
pub fn survey<'py>(
    py: Python<'py>,
    roots: Vec<Object<'py>>,
    frame: &mut FrameBuilder<'py>,
    findings: &mut Findings<'py>,
    allow_pickle: bool,
) -> Result {
    frame.is_surveyed = true;
    let mut walk = walk::Walk::new(py, frame, findings, allow_pickle);
    walk.run(roots)?;
    let walk::Walk { graph, pickler, is_plain_tree, .. } = walk;
    if is_plain_tree {
        return Ok(());
    }
    placing::place(py, &graph, &frame.interrupts, pickler, findings, allow_pickle)
}
