//! The calls of `treepack._types.pickled.Pickler`, which pickles the values of one tree.

use pyo3::intern;
use pyo3::prelude::*;

use crate::callbacks;
use crate::raw::{self, Object};

pub enum Reduced<'py> {
    /// Pickle stores its name.
    Global,
    /// A container of all that pickle would go through.
    Parts(Object<'py>),
}

pub struct Pickler<'py>(Object<'py>);

impl<'py> Pickler<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        callbacks::new_pickler(py).map(Self)
    }

    /// Whether the codec stores it even inside a pickle.
    pub fn is_array(&self, object: &Object<'py>) -> PyResult<bool> {
        self.0.getattr(intern!(object.py(), "array_classes"))?.contains(object.get_type())
    }

    pub fn reduce(&self, object: &Object<'py>) -> PyResult<Reduced<'py>> {
        let parts = self.0.call_method1(intern!(object.py(), "reduce"), (object,))?;
        Ok(if parts.is_none() { Reduced::Global } else { Reduced::Parts(parts) })
    }

    /// The Python `Kind` of a pickled `object`, which has the name of its class.
    pub(super) fn python_kind(&self, object: &Object<'py>) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(object.py(), "kind_of"), (object.get_type(),))
    }

    /// The state of `root`, whose pickle refers to `outside` and does not hold them.
    pub fn dump(&self, root: &Object<'py>, outside: &[Object<'py>]) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(root.py(), "dump"), (root, raw::list_of(root.py(), outside)?))
    }

    /// The state of one item of `items`, a tuple that is stored by itself.
    pub fn dump_item(&self, items: &Object<'py>, index: usize) -> PyResult<Object<'py>> {
        self.0.call_method1(intern!(items.py(), "dump_item"), (items, index))
    }
}
