//! Kinds of object, which `treepack.registry` finds: each splits a column, and joins it again.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;
use treepack_format::Flavor;
use treepack_format::grow::Grow;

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
#[derive(Clone)]
pub struct Kind<'py> {
    pub splits: Splits,
    pub name: Object<'py>,
    pub split: Object<'py>,
    pub join: Object<'py>,
    pub shared: bool,
    costs: Option<Object<'py>>,
    pub extras: Option<Object<'py>>,
}

impl<'py> Kind<'py> {
    pub fn of_class(class: &Object<'py>) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::new(&LOOKUP.import(class.py(), MODULE, "_kind_of_class")?.call1((class,))?)
    }

    /// For an array that holds objects or variable strings.
    pub fn of_array(array: &Object<'py>) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::new(&LOOKUP.import(array.py(), MODULE, "_kind_of_array")?.call1((array,))?)
    }

    pub fn named(flavor: Flavor, name: &Object<'py>, with: &UnpackOptions<'py>) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (lookup, is_lazy) =
            (LOOKUP.import(name.py(), MODULE, "_kind_named")?, with.purpose != Purpose::Unpack);
        Self::new(&lookup.call1((flavor as u8, name, with.trusted, &with.context, is_lazy))?)
    }

    fn new(kind: &Object<'py>) -> PyResult<Self> {
        let (flavor, name, split, join, shared, costs, extras) = kind.extract()?;
        let unstored = if flavor == ARRAY { Splits::Arrays } else { Splits::Replacements };
        let splits = Flavor::from_code(flavor).map_or(unstored, Splits::States);
        Ok(Self { splits, name, split, join, shared, costs, extras })
    }

    /// Calls `hook`, one of its own, once on `rows`, whose second half is a column of its own if
    /// they are `paired`. Returns the result for each row in turn. One that is worked out as it is
    /// taken fails in its turn too, which gives the error its path.
    pub fn apply(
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
    pub fn costs(
        &self,
        rows: &[Object<'py>],
        paired: bool,
    ) -> Done<Option<impl FnMut() -> PyResult<usize> + use<'py>>> {
        let (Some(hook), py) = (&self.costs, self.name.py()) else { return Ok(None) };
        let mut next = self.apply(hook, rows, paired)?;
        Ok(Some(move || Ok(tolerate(py, next()?.extract())?.unwrap_or(usize::MAX))))
    }
}
