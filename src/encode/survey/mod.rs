//! A look at a whole tree before it is encoded, for what no column can tell by itself: which objects
//! are met twice, which are in a cycle, and which only pickle takes.
//!
//! It runs under `allow_pickle`, and from the first object that has hooks or compares by identity.
//! It keeps what each hook returns, so that the encoder runs none again.

mod graph;
mod placing;
mod reuse;
mod walk;

use std::sync::Arc;

use foldhash::HashMap;
use pyo3::prelude::*;

use super::builder::FrameBuilder;
use crate::errors::{Result, out_of_memory};
use crate::raw::Object;
use crate::types::Kind;

/// Each map is by the address of an object, which its entry keeps alive.
#[derive(Default)]
pub struct Findings<'py> {
    /// The objects that are each stored once, by this kind in place of their own.
    pub diverted: HashMap<usize, (Object<'py>, Arc<Kind>)>,
    /// What a hook gave for an object, by the addresses of both.
    results: HashMap<(usize, usize), (Object<'py>, PyResult<Object<'py>>)>,
    /// Whether some of `diverted` are values that their own kind would take.
    pub diverts_ordinary_values: bool,
}

impl<'py> Findings<'py> {
    pub fn divert(&mut self, object: &Object<'py>, kind: Arc<Kind>) -> Result {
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

/// Adds to `findings` what holds for `roots`, which are all that is left to encode.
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
