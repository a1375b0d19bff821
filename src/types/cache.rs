//! Caches the kinds of classes and of stored names. Asking Python for one takes longer than packing
//! a small message does.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashMap;
use pyo3::prelude::*;
use treepack_format::Flavor;

use super::{Kind, Native};
use crate::errors::{Result, is_urgent, out_of_memory};
use crate::raw::{self, GilCell, Object};
use crate::revision;

/// The cache is cleared at this many classes, so that it does not keep alive all the classes that a
/// program makes in a loop.
const MAX_CLASSES: usize = 1024;

/// The entries that stay valid until the next `register`. A lookup that overlaps one is not kept.
static GLOBAL: GilCell<RefCell<Option<Tables>>> = GilCell::new(RefCell::new(None));

type ByName = HashMap<Box<[u8]>, Option<Arc<Kind>>>;

#[derive(Default)]
struct Tables {
    /// By the address of each class, which the entry keeps alive.
    by_class: HashMap<usize, (Py<PyAny>, Arc<Kind>)>,
    /// The errors of the classes that have no kind, by address. Only a call's own tables have any.
    refused: HashMap<usize, (Py<PyAny>, PyErr)>,
    /// One table for each flavor. An entry is `None` for a type that a view cannot build.
    by_name: [ByName; Flavor::ALL.len()],
    /// The [`revision`] for which these tables are valid.
    revision: usize,
}

/// Clears the cache. `register` calls this.
#[pyfunction]
pub fn forget_kinds(py: Python) {
    revision::advance();
    drop(GLOBAL.get(py).take());
}

/// The cache of one `pack` or `unpack`. It owns the entries that are valid only for that call, and
/// shares the rest through [`GLOBAL`].
#[derive(Default)]
pub struct KindCache(Option<Box<Tables>>);

impl KindCache {
    /// The kind that packs `object`.
    #[inline]
    pub fn of(&mut self, object: &Object) -> PyResult<Arc<Kind>> {
        let (py, address) = (object.py(), object.get_type_ptr().addr());
        if let Some(kind) = self.find(py, |tables| Some(tables.by_class.get(&address)?.1.clone())) {
            return Ok(kind);
        }
        if let Some((_, error)) = self.0.as_ref().and_then(|own| own.refused.get(&address)) {
            return Err(error.clone_ref(py));
        }
        let (class, revision) = (object.get_type().into_any(), revision::current());
        let (kind, is_cacheable) = Kind::of_class(&class)?;
        self.insert(py, is_cacheable.then_some(revision), |tables| {
            tables.by_class.try_reserve(1).map_err(out_of_memory)?;
            tables.by_class.entry(address).or_insert((class.clone().unbind(), kind.clone()));
            Ok(kind.clone())
        })
    }

    /// The kind that packs `object`, if the row encoder can write such objects itself, as it can
    /// dates and dataclasses.
    ///
    /// If the look-up fails, this gives `None`. [`Self::of`] raises the same error once the column
    /// encoder reaches the object, and so knows its path.
    #[inline(always)]
    pub fn with_row_form<'py>(
        &mut self,
        object: &Object<'py>,
    ) -> Result<Option<Bound<'py, Native>>> {
        let (py, class) = (object.py(), object.get_type_ptr().addr());
        match self.find(py, |tables| Some(in_row(py, &tables.by_class.get(&class)?.1))) {
            Some(kind) => Ok(kind),
            None => self.look_up_row_form(object),
        }
    }

    #[inline(never)]
    fn look_up_row_form<'py>(
        &mut self,
        object: &Object<'py>,
    ) -> Result<Option<Bound<'py, Native>>> {
        let (py, class) = (object.py(), object.get_type().into_any());
        if raw::is_numpy_scalar(object) {
            return Ok(None);
        }
        match self.of(object) {
            Ok(kind) => Ok(in_row(py, &kind)),
            Err(error) if is_urgent(py, &error) => Err(error.into()),
            Err(error) => {
                let refused = &mut self.0.get_or_insert_default().refused;
                refused.try_reserve(1).map_err(out_of_memory)?;
                refused.insert(class.as_ptr().addr(), (class.unbind(), error));
                Ok(None)
            }
        }
    }

    /// The kind that a frame names, if it is cached and native.
    #[inline(always)]
    pub fn native_named<'py>(
        &self,
        py: Python<'py>,
        (flavor, name): (Flavor, &[u8]),
    ) -> Option<Bound<'py, Native>> {
        self.find(py, |tables| {
            tables.by_name[flavor as usize].get(name)?.as_ref()?.bound_native(py)
        })
    }

    /// The kind that a frame names. On a miss, `look_up` gives the kind, and whether it may be
    /// cached beyond this call.
    #[inline]
    pub fn named<E: From<PyErr>>(
        &mut self,
        py: Python,
        (flavor, name): (Flavor, &[u8]),
        look_up: impl FnOnce(&[u8]) -> Result<(Option<Arc<Kind>>, bool), E>,
    ) -> Result<Option<Arc<Kind>>, E> {
        if let Some(kind) =
            self.find(py, |tables| tables.by_name[flavor as usize].get(name).cloned())
        {
            return Ok(kind);
        }
        // Copy the name, since another process can change the frame while it is read.
        let name = treepack_format::grow::collect(name.iter().copied()).map_err(out_of_memory)?;
        let (revision, (kind, is_cacheable)) = (revision::current(), look_up(&name)?);
        Ok(self.insert(py, is_cacheable.then_some(revision), |tables| {
            let table = &mut tables.by_name[flavor as usize];
            table.try_reserve(1).map_err(out_of_memory)?;
            table.entry(name.into()).or_insert(kind.clone());
            Ok(kind.clone())
        })?)
    }

    #[inline(always)]
    fn find<T>(&self, py: Python, get: impl Fn(&Tables) -> Option<T>) -> Option<T> {
        // Without the GIL each thread has its own `GLOBAL`, and `register` clears only its caller's.
        let is_current =
            |tables: &&Tables| cfg!(not(Py_GIL_DISABLED)) || tables.revision == revision::current();
        let global = GLOBAL.get(py).borrow();
        [self.0.as_deref(), global.as_ref().filter(is_current)].into_iter().flatten().find_map(get)
    }

    /// Has `add` insert an entry: in [`GLOBAL`] if `valid_for` is the current revision, or else in
    /// this call's own tables. `add` must not free a Python object, since a destructor could use
    /// the cache while it is borrowed.
    fn insert<T>(
        &mut self,
        py: Python,
        valid_for: Option<usize>,
        add: impl FnOnce(&mut Tables) -> PyResult<T>,
    ) -> PyResult<T> {
        let must_clear = |tables: &Tables| {
            tables.by_class.len() >= MAX_CLASSES || tables.revision != revision::current()
        };
        if GLOBAL.get(py).borrow().as_ref().is_some_and(must_clear) {
            drop(GLOBAL.get(py).take());
        }
        if let Some(revision) = valid_for.filter(|&valid| valid == revision::current()) {
            let mut tables = GLOBAL.get(py).borrow_mut();
            return add(tables.get_or_insert_with(|| Tables { revision, ..Tables::default() }));
        }
        add(self.0.get_or_insert_default())
    }
}

#[inline(always)]
fn in_row<'py>(py: Python<'py>, kind: &Kind) -> Option<Bound<'py, Native>> {
    kind.in_row.as_ref().map(|native| native.bind(py).clone())
}
