//! Kinds of object, which `treepack._types` finds: each splits a column, and joins it again.

mod called;
mod constructors;
mod enums;
mod known;
mod native;
mod pickler;
mod records;
mod times;
mod uuids;

use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;
use treepack_format::grow::{self, Grow};
use treepack_format::{Extensions, Flavor};

pub use known::{Kinds, forget_kinds};
pub use native::{MAX_NUMBERS, Native, Numbers, Parts};
pub use pickler::{Pickler, Reduced};

use crate::callbacks;
use crate::errors::{BoxedError, Result, tolerate};
use crate::options::{Purpose, UnpackOptions};
use crate::raw::{self, Object};

/// What a Python `Kind` gives as its flavor if it stores no custom column. These codes never reach a
/// frame, and count down from the top so that a new [`Flavor`] cannot collide with one.
pub const UNSTORED_FLAVORS: [(u8, Splits); 3] =
    [(255, Splits::Arrays), (254, Splits::Replacements), (253, Splits::Pieces)];
/// How many members of an enum are known again, and so given to its kind once.
const KNOWN_MEMBERS: usize = 32;

/// What a kind splits its objects into.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Splits {
    States(Flavor),
    /// The descriptions of another library's arrays.
    Arrays,
    /// Objects to pack in their place.
    Replacements,
    /// Arrays of bytes, which are stored end to end as one.
    Pieces,
}

/// The fields of `treepack._types.kind.Kind`.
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
    pub feature: Extensions,
    pub has_identity: bool,
}

impl Kind {
    /// With whether that holds until the next `register`, here and below.
    pub fn of_class(class: &Object) -> PyResult<(Arc<Self>, bool)> {
        let (kind, lasts) = callbacks::kind_of_class(class)?;
        Ok((Self::new(&kind)?, lasts))
    }

    /// `None` if a view is to give the state instead.
    pub fn named(
        flavor: Flavor,
        name: &Object,
        with: &UnpackOptions,
    ) -> PyResult<(Option<Arc<Self>>, bool)> {
        let options = callbacks::ReadOptions {
            trusted: with.trusted,
            allow_pickle: with.allow_pickle,
            context: with.context.as_ref(),
            is_lazy: with.purpose != Purpose::Unpack,
            is_view: with.is_view(),
        };
        let (kind, lasts) = callbacks::kind_named(flavor, name, &options)?;
        Ok((kind.as_ref().map(Self::new).transpose()?, lasts))
    }

    /// For each of `objects`, of which one was refused: the kind that takes it after all, if its own
    /// does not.
    pub fn instead(objects: &[Object]) -> Result<Vec<Option<Arc<Self>>>> {
        let Some(py) = objects.first().map(Bound::py) else { return Ok(Vec::new()) };
        grow::try_collect(callbacks::fallback_kinds(&raw::list_of(py, objects)?)?.map(|kind| {
            let kind = Some(kind?).filter(|kind| !kind.is_none());
            Ok::<_, BoxedError>(kind.as_ref().map(Self::new).transpose()?)
        }))
    }

    /// For an array that holds objects or variable strings.
    pub fn of_array(array: &Object) -> PyResult<Arc<Self>> {
        Self::new(&callbacks::kind_of_array(array)?)
    }

    /// The wrapper that stores a container, or another built-in value, once.
    pub fn shared(py: Python, is_container: bool) -> PyResult<Arc<Self>> {
        static KINDS: [PyOnceLock<Arc<Kind>>; 2] = [PyOnceLock::new(), PyOnceLock::new()];
        let look_up = || Self::new(callbacks::shared_kind(py, is_container)?);
        KINDS[usize::from(is_container)].get_or_try_init(py, look_up).cloned()
    }

    /// Of an object that `pickler` pickles.
    pub fn pickled<'py>(pickler: &Pickler<'py>, object: &Object<'py>) -> PyResult<Arc<Self>> {
        Self::new(&pickler.python_kind(object)?)
    }

    /// Whether a reference may name one of its objects.
    pub fn can_be_referenced(&self) -> bool {
        let is_built_in = |flavor| matches!(flavor, Flavor::Value | Flavor::Container);
        self.shared || matches!(self.splits, Splits::States(flavor) if !is_built_in(flavor))
    }

    /// Whether `object`, one of its own, can never change, so that a copy is as good.
    pub fn is_constant(&self, object: &Object) -> bool {
        match self.splits {
            Splits::States(Flavor::Value) => {
                let hash = object.get_type().getattr(pyo3::intern!(object.py(), "__hash__"));
                !self.shared && hash.is_ok_and(|hash| !hash.is_none())
            }
            Splits::States(flavor) => flavor == Flavor::Enum,
            Splits::Arrays | Splits::Replacements | Splits::Pieces => true,
        }
    }

    fn new(kind: &Object) -> PyResult<Arc<Self>> {
        let (
            flavor,
            name,
            split,
            join,
            shared,
            costs,
            extras,
            native,
            repeats,
            feature,
            has_identity,
        ) = kind.extract()?;
        let name: Py<PyAny> = Object::str(&name)?.into();
        // Not a `ValueError`: that counts as a refusal, which `allow_pickle` would hide.
        let unknown = |what| PyRuntimeError::new_err(format!("the kind {name} has unknown {what}"));
        let unstored = || UNSTORED_FLAVORS.into_iter().find(|&(code, _)| code == flavor);
        let splits = Flavor::from_code(flavor).map(Splits::States).or_else(|| Some(unstored()?.1));
        let splits = splits.ok_or_else(|| unknown(format!("flavor {flavor}")))?;
        let feature = Extensions::from_bits(feature)
            .ok_or_else(|| unknown(format!("feature bits {feature}")))?;
        Ok(Arc::new(Self {
            splits,
            name,
            split,
            join,
            shared,
            costs,
            extras,
            native,
            repeats,
            feature,
            has_identity,
        }))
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
    ) -> Result<impl FnMut() -> PyResult<Object<'py>> + use<'py>> {
        let (py, list) = (hook.py(), |items| raw::list_of(hook.py(), items));
        raw::check_stack()?;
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

    pub fn apply_to_one<'py>(
        &self,
        hook: &Py<PyAny>,
        object: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        self.apply(hook.bind(object.py()), std::slice::from_ref(object), false)?()
    }

    /// As [`Kind::apply`], for the memory that joining each row takes besides its state. Anything
    /// absurd is more than any limit allows.
    pub fn costs<'py>(
        &self,
        rows: &[Object<'py>],
        paired: bool,
    ) -> Result<Option<impl FnMut() -> PyResult<usize> + use<'py>>> {
        let (Some(hook), Some(py)) = (&self.costs, rows.first().map(Bound::py)) else {
            return Ok(None);
        };
        let mut next = self.apply(hook.bind(py), rows, paired)?;
        Ok(Some(move || Ok(tolerate(py, next()?.extract())?.unwrap_or(usize::MAX))))
    }
}
