//! Enums, which are stored by the name of the member, and flags, which are stored by value.

use std::sync::OnceLock;

use foldhash::HashMap;
use pyo3::exceptions::PyKeyError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString, PyType};

use super::converter::{Converter, Numbers, Runs, StateParts, StateShape};
use super::messages::{USE_HOOKS, damaged, quote};
use super::native::Native;
use crate::errors::{Result, UnpackError, refusal, text_of};
use crate::raw::{self, Object, Row};

/// A flag's value is limited to this many bits, because Python formats the value of an unknown flag
/// in decimal, which takes quadratic time.
const MAX_FLAG_BITS: usize = 4096;
const FLAG_CACHE_SLOTS: usize = 128;
/// How many neighbouring slots of a [`FlagCache`] a key may use.
const FLAG_CACHE_PROBES: usize = 4;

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

    /// The name of a member that is not in `names`, such as one that was added later. It is refused
    /// unless the name leads back to it, since an enum's `_missing_` can make up instances.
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
        _: &[i64],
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

/// A hash table of fixed size. Each slot is written once, so reading it needs no lock. A program
/// uses few combinations of a flag's bits, and those that find no free slot are just not cached.
struct FlagCache(Box<[OnceLock<CachedFlag>; FLAG_CACHE_SLOTS]>);

struct CachedFlag {
    key: u64,
    flag: Py<PyAny>,
    value: Py<PyAny>,
}

impl FlagCache {
    fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| OnceLock::new())))
    }

    #[inline(always)]
    fn slots(&self, key: u64) -> impl Iterator<Item = &OnceLock<CachedFlag>> {
        // Fibonacci hashing, which spreads both small ints and addresses.
        let first = key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - FLAG_CACHE_SLOTS.ilog2());
        (0..FLAG_CACHE_PROBES)
            .map(move |probe| &self.0[(first as usize + probe) % FLAG_CACHE_SLOTS])
    }

    #[inline(always)]
    fn get(&self, key: u64) -> Option<&CachedFlag> {
        self.slots(key).map_while(OnceLock::get).find(|cached| cached.key == key)
    }

    fn insert(&self, key: u64, flag: &Object, value: &Object) {
        if let Some(slot) = self.slots(key).find(|slot| slot.get().is_none()) {
            let (flag, value) = (flag.clone().unbind(), value.clone().unbind());
            // If another thread has just taken the slot, this flag stays uncached for now.
            drop(slot.set(CachedFlag { key, flag, value }));
        }
    }
}

struct Flags {
    label: String,
    class: Py<PyType>,
    /// The flags that have been packed, by address. An entry keeps its flag alive.
    packed: FlagCache,
    /// The flags that have been unpacked, by value. Calling the class is slow.
    unpacked: FlagCache,
}

pub fn flags(class: Py<PyType>, label: &str) -> Native {
    let (packed, unpacked) = (FlagCache::new(), FlagCache::new());
    Native::new(
        label,
        StateShape::default(),
        Flags { label: label.into(), class, packed, unpacked },
    )
}

/// Whether `value` is an exact `int` of at most [`MAX_FLAG_BITS`].
fn is_flag_value(value: &Object) -> PyResult<bool> {
    let bits = || value.call_method0(intern!(value.py(), "bit_length"))?.extract::<usize>();
    Ok(raw::small_int(value).is_some()
        || (value.is_exact_instance_of::<PyInt>() && bits()? <= MAX_FLAG_BITS))
}

impl Flags {
    #[inline(never)]
    fn uncached_value<'py>(&self, flag: &Object<'py>) -> Result<Object<'py>> {
        let py = flag.py();
        let mut value = flag.getattr(intern!(py, "_value_"))?;
        if !value.is_exact_instance_of::<PyInt>() {
            value = py.get_type::<PyInt>().call1((value,))?;
        }
        if !is_flag_value(&value)? {
            let cause = format!("a flag may have at most {MAX_FLAG_BITS} bits: {USE_HOOKS}");
            return Err(refusal(cause).into());
        }
        self.packed.insert(flag.as_ptr().addr() as u64, flag, &value);
        Ok(value)
    }

    #[inline(never)]
    fn uncached_flag<'py>(&self, value: &Object<'py>) -> Result<Object<'py>> {
        if !is_flag_value(value)? {
            return Err(damaged(&self.label));
        }
        let (py, class) = (value.py(), self.class.bind(value.py()));
        let flag = class.call1((value,))?;
        // Depending on its `boundary`, a flag drops the bits that it does not know, or becomes an int.
        if !flag.is_exact_instance(class) || flag.getattr(intern!(py, "_value_"))?.ne(value)? {
            let cause = format!("flag {} cannot hold the value {}", self.label, text_of(value)?);
            return Err(UnpackError::new_err(cause).into());
        }
        if let Some(key) = raw::small_int(value) {
            self.unpacked.insert(key as u64, &flag, value);
        }
        Ok(flag)
    }
}

impl Converter for Flags {
    fn split<'py>(&self, flag: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        parts.push(match self.packed.get(flag.as_ptr().addr() as u64) {
            Some(cached) => cached.value.bind(flag.py()).clone(),
            None => self.uncached_value(flag)?,
        });
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let value = parts.get(0);
        match raw::small_int(value).and_then(|key| self.unpacked.get(key as u64)) {
            Some(cached) => Ok(cached.flag.bind(py).clone()),
            None => self.uncached_flag(value),
        }
    }

    fn join_runs(&self) -> Runs {
        // The class may define `_missing_`.
        Runs::UserCode
    }
}
