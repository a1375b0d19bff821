//! Enums, which are stored by the name of the member, and flags, which are stored by value.

use foldhash::HashMap;
use pyo3::exceptions::PyKeyError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString, PyType};

use super::messages::{USE_HOOKS, damaged, quote};
use super::native::{Converter, Native, Numbers, Runs, StateParts, StateShape};
use crate::errors::{Result, UnpackError, refusal, text_of};
use crate::raw::{self, Object, Row};

/// Python formats the value of an unknown flag in decimal, which takes quadratic time.
const MAX_FLAG_BITS: usize = 4096;
const MAX_CACHED_FLAGS: usize = 1024;

struct Members {
    label: String,
    /// The class's `__members__`. It is a live view, so it has any member that is added later.
    live: Py<PyAny>,
    /// A copy of `live`, which is faster to search and keeps the members alive.
    by_name: Py<PyDict>,
    /// The name of each member of `by_name`, by the member's address.
    names: HashMap<usize, Py<PyAny>>,
}

pub fn members(class: &Bound<PyType>, label: &str) -> PyResult<Native> {
    let (py, live) = (class.py(), class.getattr("__members__")?);
    let by_name = py.get_type::<PyDict>().call1((&live,))?.cast_into::<PyDict>()?;
    let mut names = HashMap::default();
    for (name, member) in &by_name {
        // An alias is read, but never written.
        if member.getattr(intern!(py, "_name_"))?.eq(&name)? {
            names.insert(member.as_ptr().addr(), name.unbind());
        }
    }
    let (live, by_name) = (live.unbind(), by_name.unbind());
    let members = Members { label: label.into(), live, by_name, names };
    Ok(Native::new(label, StateShape::default(), members))
}

impl Members {
    fn live_member<'py>(&self, name: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        match self.live.bind(name.py()).get_item(name) {
            Err(error) if error.is_instance_of::<PyKeyError>(name.py()) => Ok(None),
            found => found.map(Some),
        }
    }

    /// An enum's `_missing_` can make up an instance that no name leads back to.
    #[cold]
    fn uncached_name<'py>(&self, member: &Object<'py>) -> PyResult<Object<'py>> {
        if let Some(name) = member.getattr_opt(intern!(member.py(), "_name_"))?
            && self.live_member(&name)?.is_some_and(|found| found.is(member))
        {
            return Ok(name);
        }
        Err(refusal(format!("this {} is not one of the enum's members: {USE_HOOKS}", self.label)))
    }

    #[cold]
    fn uncached_member<'py>(&self, name: &Object<'py>) -> PyResult<Object<'py>> {
        if name.is_exact_instance_of::<PyString>()
            && let Some(member) = self.live_member(name)?
        {
            return Ok(member);
        }
        Err(UnpackError::new_err(format!("enum {} has no member {}", self.label, quote(name)?)))
    }
}

impl Converter for Members {
    fn split<'py>(&self, member: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        parts.push(match self.names.get(&member.as_ptr().addr()) {
            Some(name) => name.bind(member.py()).clone(),
            None => self.uncached_name(member)?,
        });
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let name = parts.get(0);
        if name.is_exact_instance_of::<PyString>()
            && let Some(member) = self.by_name.bind(py).get_item(name)?
        {
            return Ok(member);
        }
        Ok(self.uncached_member(name)?)
    }
}

struct Flags {
    label: String,
    class: Py<PyType>,
    /// Each named flag and its value, by the flag's address.
    named: HashMap<usize, (Py<PyAny>, Py<PyAny>)>,
    /// The flags that have been built so far, by value. Calling the class is slow.
    built: Py<PyDict>,
}

pub fn flags(class: &Bound<PyType>, label: &str) -> PyResult<Native> {
    let mut named = HashMap::default();
    for flag in class.getattr("__members__")?.call_method0("values")?.try_iter()? {
        let flag = flag?;
        let value = flag.getattr(intern!(class.py(), "_value_"))?;
        if raw::small_int(&value).is_some() {
            named.insert(flag.as_ptr().addr(), (flag.unbind(), value.unbind()));
        }
    }
    let (class, built) = (class.clone().unbind(), PyDict::new(class.py()).unbind());
    Ok(Native::new(
        label,
        StateShape::default(),
        Flags { label: label.into(), class, named, built },
    ))
}

/// Whether `value` is an exact `int` of at most [`MAX_FLAG_BITS`].
#[inline(always)]
fn is_flag_value(value: &Object) -> PyResult<bool> {
    let bits = || value.call_method0(intern!(value.py(), "bit_length"))?.extract::<usize>();
    Ok(raw::small_int(value).is_some()
        || (value.is_exact_instance_of::<PyInt>() && bits()? <= MAX_FLAG_BITS))
}

impl Flags {
    #[cold]
    fn build<'py>(&self, value: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, class) = (value.py(), self.class.bind(value.py()));
        let flag = class.call1((value,))?;
        // Depending on its `boundary`, a flag drops the bits that it does not know, or becomes an int.
        if !flag.is_exact_instance(class) || flag.getattr(intern!(py, "_value_"))?.ne(value)? {
            let cause = format!("flag {} cannot hold the value {}", self.label, text_of(value)?);
            return Err(UnpackError::new_err(cause));
        }
        let built = self.built.bind(py);
        if built.len() >= MAX_CACHED_FLAGS {
            built.clear();
        }
        built.set_item(value, &flag).map(|()| flag)
    }
}

impl Converter for Flags {
    fn split<'py>(&self, flag: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        let py = flag.py();
        if let Some((_, value)) = self.named.get(&flag.as_ptr().addr()) {
            parts.push(value.bind(py).clone());
            return Ok(());
        }
        let mut value = flag.getattr(intern!(py, "_value_"))?;
        if !value.is_exact_instance_of::<PyInt>() {
            value = py.get_type::<PyInt>().call1((value,))?;
        }
        if !is_flag_value(&value)? {
            let cause = format!("a flag may have at most {MAX_FLAG_BITS} bits: {USE_HOOKS}");
            return Err(refusal(cause).into());
        }
        parts.push(value);
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let value = parts.get(0);
        if !is_flag_value(value)? {
            return Err(damaged(&self.label));
        }
        Ok(self.built.bind(py).get_item(value)?.map_or_else(|| self.build(value), Ok)?)
    }

    fn join_runs(&self) -> Runs {
        // The class may define `_missing_`.
        Runs::UserCode
    }
}
