//! The members of an enum, by name.

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::native::{Hooks, Native, Numbers, Parts, Shape};
use crate::raw::{Object, Row};

struct Members {
    /// By the address of a member, which `by_name` keeps alive.
    names: HashMap<usize, Py<PyAny>>,
    by_name: Py<PyDict>,
}

/// `members` has each one under its own name alone, and nothing else holds the dict.
pub fn native(members: &Bound<PyDict>) -> Native {
    let names = members.iter().map(|(name, member)| (member.as_ptr().addr(), name.unbind()));
    Native::new(
        Shape::of(None),
        Members { names: names.collect(), by_name: members.clone().unbind() },
    )
}

impl Hooks for Members {
    fn split<'py>(
        &self,
        member: &Object<'py>,
        _: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        let name = self.names.get(&member.as_ptr().addr());
        Ok(name.map(|name| parts.push(name.bind(member.py()).clone())).is_some())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let name = parts.get(0).cast_exact::<PyString>();
        name.map_or(Ok(None), |name| self.by_name.bind(py).get_item(name))
    }
}
