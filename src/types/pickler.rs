//! Calls the methods of the Python class `Pickler`, which pickles the values of one tree.

use pyo3::intern;
use pyo3::prelude::*;

use crate::callbacks;
use crate::raw::{self, Object};

/// How pickle would store an object.
pub enum Reduced<'py> {
    /// By its name alone, as for a class or a function.
    Global,
    /// By value. This container holds every object that pickle would visit next.
    Parts(Object<'py>),
}

pub struct Pickler<'py>(Object<'py>);

impl<'py> Pickler<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        callbacks::new_pickler(py).map(Self)
    }

    /// Whether `object` is an array. The codec stores an array itself, even one inside a pickle.
    pub fn is_array(&self, object: &Object<'py>) -> PyResult<bool> {
        self.0.getattr(intern!(object.py(), "array_classes"))?.contains(object.get_type())
    }

    pub fn reduce(&self, object: &Object<'py>) -> PyResult<Reduced<'py>> {
        let parts = self.0.call_method1(intern!(object.py(), "reduce"), (object,))?;
        Ok(if parts.is_none() { Reduced::Global } else { Reduced::Parts(parts) })
    }

    /// The Python `Kind` that stores `object` as a pickle. Its name includes the object's class.
    pub(super) fn python_kind(&self, object: &Object<'py>) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(object.py(), "kind_of"), (object.get_type(),))
    }

    /// Pickles `root`, and returns its state. The objects of `outside` are stored by the codec, and
    /// the pickle only refers to them.
    pub fn dump(&self, root: &Object<'py>, outside: &[Object<'py>]) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(root.py(), "dump"), (root, raw::list_of(root.py(), outside)?))
    }

    /// The state of an object that was pickled together with others: it is item `index` of the
    /// tuple `items`, which is stored separately.
    pub fn dump_item(&self, items: &Object<'py>, index: usize) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(items.py(), "dump_item"), (items, index))
    }
}
