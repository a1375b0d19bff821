//! The kinds that have been looked up. Asking the registry takes longer than a small message does.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use foldhash::HashMap;
use pyo3::prelude::*;
use treepack_format::Flavor;

use super::Kind;
use crate::errors::out_of_memory;
use crate::raw::{GilCell, Object};

/// A table with more starts afresh, so that classes made in a loop are not kept for ever.
const MOST_KEPT: usize = 1024;

/// What holds until the next `register`.
static LASTING: GilCell<RefCell<Option<Tables>>> = GilCell::new(RefCell::new(None));

/// Counts the calls of `register`. An answer that was worked out during one is not kept.
static REVISION: AtomicUsize = AtomicUsize::new(0);

type ByName = HashMap<Box<[u8]>, Option<Arc<Kind>>>;

#[derive(Default)]
struct Tables {
    /// By the address of each class, which the entry keeps alive.
    by_class: HashMap<usize, (Py<PyAny>, Arc<Kind>)>,
    /// For each flavor. A type that a view does not know has `None`.
    by_name: [ByName; Flavor::ALL.len()],
    /// The value of `REVISION` that they hold for.
    revision: usize,
}

/// Called by `register`.
#[pyfunction]
pub fn forget_kinds(py: Python) {
    REVISION.fetch_add(1, AcqRel);
    drop(LASTING.get(py).take());
}

#[inline(always)]
fn revision() -> usize {
    REVISION.load(Acquire)
}

/// Those that last, and those that hold for one call.
#[derive(Default)]
pub struct Kinds(Option<Box<Tables>>);

impl Kinds {
    #[inline]
    pub fn of(&mut self, object: &Object) -> PyResult<Arc<Kind>> {
        let (py, address) = (object.py(), object.get_type_ptr().addr());
        if let Some(kind) = self.find(py, |it| it.by_class.get(&address).map(|it| it.1.clone())) {
            return Ok(kind);
        }
        let (class, revision) = (object.get_type().into_any(), revision());
        let (kind, lasts) = Kind::of_class(&class)?;
        self.keep(py, lasts.then_some(revision), |tables| {
            tables.by_class.try_reserve(1).map_err(out_of_memory)?;
            tables.by_class.entry(address).or_insert((class.clone().unbind(), kind.clone()));
            Ok(kind.clone())
        })
    }

    /// `ask` gives the kind if it is not known yet, and whether that lasts.
    #[inline]
    pub fn named<E: From<PyErr>>(
        &mut self,
        py: Python,
        (flavor, name): (Flavor, &[u8]),
        ask: impl FnOnce(&[u8]) -> Result<(Option<Arc<Kind>>, bool), E>,
    ) -> Result<Option<Arc<Kind>>, E> {
        if let Some(kind) = self.find(py, |it| it.by_name[flavor as usize].get(name).cloned()) {
            return Ok(kind);
        }
        // A copy, since the frame may change.
        let name = treepack_format::grow::collect(name.iter().copied()).map_err(out_of_memory)?;
        let (revision, (kind, lasts)) = (revision(), ask(&name)?);
        Ok(self.keep(py, lasts.then_some(revision), |tables| {
            let table = &mut tables.by_name[flavor as usize];
            table.try_reserve(1).map_err(out_of_memory)?;
            table.entry(name.into()).or_insert(kind.clone());
            Ok(kind.clone())
        })?)
    }

    #[inline(always)]
    fn find<T>(&self, py: Python, get: impl Fn(&Tables) -> Option<T>) -> Option<T> {
        // Without the GIL, another thread's `register` does not reach this one's tables.
        let is_current = |it: &&Tables| cfg!(not(Py_GIL_DISABLED)) || it.revision == revision();
        let own = self.0.as_deref().and_then(&get);
        own.or_else(|| LASTING.get(py).borrow().as_ref().filter(is_current).and_then(get))
    }

    /// `add` drops the last reference to nothing, and so runs no Python code.
    fn keep<T>(
        &mut self,
        py: Python,
        lasting_since: Option<usize>,
        add: impl FnOnce(&mut Tables) -> PyResult<T>,
    ) -> PyResult<T> {
        let is_spent = |it: &Tables| it.by_class.len() >= MOST_KEPT || it.revision != revision();
        if LASTING.get(py).borrow().as_ref().is_some_and(is_spent) {
            drop(LASTING.get(py).take());
        }
        if let Some(revision) = lasting_since.filter(|&since| since == revision()) {
            let mut tables = LASTING.get(py).borrow_mut();
            return add(tables.get_or_insert_with(|| Tables { revision, ..Tables::default() }));
        }
        add(self.0.get_or_insert_default())
    }
}
