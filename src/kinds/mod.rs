//! Kinds of object, which `treepack.registry` finds: each splits a column, and joins it again.

mod called;
mod constructors;
mod enums;
mod known;
mod native;
mod records;
mod times;
mod uuids;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;
use treepack_format::Flavor;
use treepack_format::grow::Grow;

pub use known::{Kinds, forget_kinds};
pub use native::{MAX_NUMBERS, Native, Numbers, Parts};

use crate::errors::{Done, tolerate};
use crate::options::{Purpose, UnpackOptions};
use crate::raw::{self, Object};

const MODULE: &str = "treepack.registry";
const ARRAY: u8 = 6;
/// How many members of an enum are known again, and so given to its kind once.
const KNOWN_MEMBERS: usize = 32;

/// What a kind splits its objects into.
#[derive(Clone, Copy, PartialEq)]
pub enum Splits {
    States(Flavor),
    /// The descriptions of another library's arrays.
    Arrays,
    /// Objects to pack in their place.
    Replacements,
}

/// The fields of `treepack._kinds.kind.Kind`.
pub struct Kind {
    pub splits: Splits,
    pub name: Py<PyAny>,
    pub split: Py<PyAny>,
    pub join: Py<PyAny>,
    pub shared: bool,
    costs: Option<Py<PyAny>>,
    pub extras: Option<Py<PyAny>>,
    native: Option<Py<Native>>,
    pub repeats: bool,
}

impl Kind {
    /// With whether that holds until the next `register`, here and below.
    pub fn of_class(class: &Object) -> PyResult<(Arc<Self>, bool)> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::answered(&LOOKUP.import(class.py(), MODULE, "_kind_of_class")?.call1((class,))?)
    }

    pub fn named(
        flavor: Flavor,
        name: &Object,
        with: &UnpackOptions,
    ) -> PyResult<(Arc<Self>, bool)> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (lookup, is_lazy) =
            (LOOKUP.import(name.py(), MODULE, "_kind_named")?, with.purpose != Purpose::Unpack);
        Self::answered(&lookup.call1((flavor as u8, name, with.trusted, &with.context, is_lazy))?)
    }

    /// For an array that holds objects or variable strings.
    pub fn of_array(array: &Object) -> PyResult<Arc<Self>> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::new(&LOOKUP.import(array.py(), MODULE, "_kind_of_array")?.call1((array,))?)
    }

    fn answered(answer: &Object) -> PyResult<(Arc<Self>, bool)> {
        let (kind, lasts) = answer.extract()?;
        Ok((Self::new(&kind)?, lasts))
    }

    fn new(kind: &Object) -> PyResult<Arc<Self>> {
        let (flavor, name, split, join, shared, costs, extras, native, repeats): (
            _,
            Object,
            _,
            _,
            _,
            _,
            _,
            _,
            _,
        ) = kind.extract()?;
        let unstored = if flavor == ARRAY { Splits::Arrays } else { Splits::Replacements };
        let (splits, name) =
            (Flavor::from_code(flavor).map_or(unstored, Splits::States), name.str()?.into());
        Ok(Arc::new(Self { splits, name, split, join, shared, costs, extras, native, repeats }))
    }

    #[inline]
    pub fn native(&self) -> Option<&Native> {
        self.native.as_ref().map(Py::get)
    }

    /// Calls `hook`, one of its own, once on `rows`, whose second half is a column of its own if
    /// they are `paired`. Returns the result for each row in turn. One that is worked out as it is
    /// taken fails in its turn too, which gives the error its path.
    pub fn apply<'py>(
        &self,
        hook: &Object<'py>,
        rows: &[Object<'py>],
        paired: bool,
    ) -> Done<impl FnMut() -> PyResult<Object<'py>> + use<'py>> {
        let (py, list) = (hook.py(), |items| raw::list_of(hook.py(), items));
        // For each row of an enum, which of the distinct ones it is.
        let (mut distinct, mut places) = (Vec::new(), Vec::new());
        let is_few = !paired && rows.len() > 1 && self.splits == Splits::States(Flavor::Enum);
        for row in if is_few { rows } else { &[] } {
            let known = distinct.iter().take(KNOWN_MEMBERS).position(|known| row.is(known));
            places.add(known.unwrap_or(distinct.len()).min(KNOWN_MEMBERS) as u8)?;
            known.map_or_else(|| distinct.add(row.clone()), |_| Ok(()))?;
        }
        let results = match rows.split_at(rows.len() / 2) {
            (first, second) if paired => hook.call1((list(first)?, list(second)?)),
            _ => hook.call1((list(if is_few { &distinct } else { rows })?,)),
        };
        let (results, mut places) = (results?.try_iter()?, places.into_iter().map(usize::from));
        let mut known = SmallVec::<[Object; 4]>::new();
        Ok(move || match places.next() {
            Some(place) if place < known.len() => Ok(known[place].clone()),
            Some(..KNOWN_MEMBERS) => raw::next(py, &results).inspect(|it| known.push(it.clone())),
            _ => raw::next(py, &results),
        })
    }

    /// As [`Kind::apply`], for the memory that joining each row takes besides its state. Anything
    /// absurd is more than any limit allows.
    pub fn costs<'py>(
        &self,
        rows: &[Object<'py>],
        paired: bool,
    ) -> Done<Option<impl FnMut() -> PyResult<usize> + use<'py>>> {
        let (Some(hook), Some(py)) = (&self.costs, rows.first().map(Bound::py)) else {
            return Ok(None);
        };
        let mut next = self.apply(hook.bind(py), rows, paired)?;
        Ok(Some(move || Ok(tolerate(py, next()?.extract())?.unwrap_or(usize::MAX))))
    }
}
