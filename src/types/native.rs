//! The interface of the kinds that are written in Rust: times, UUIDs, enums and records.
//!
//! A native kind handles every object of its type, and raises its own errors. Its states all have
//! one shape, such as a tuple of nine parts. So the encoder and the decoder can move the parts
//! straight between the objects and the frame's columns, and never build the states themselves.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use treepack_format::cost::Budget;
use treepack_format::{Flavor, Group};

use super::messages::{damaged, quote};
use super::row_form::RowForm;
use crate::errors::{Result, UnpackError};
use crate::raw::{self, Instances, Object, Row};
use crate::runtime::Interrupts;

/// The most ints that a state can start with. A datetime has eight, from its year to its fold.
pub const MAX_NUMBERS: usize = 8;
/// The leading ints of an object's state, such as a datetime's year, month and day. When many
/// objects are stored as a column, these pass to and from the frame without becoming Python ints.
pub type Numbers = [i64; MAX_NUMBERS];

/// What every state of a kind looks like: some ints, and then some objects. For example, a `time`
/// is a tuple of five ints and then its time zone.
#[derive(Default)]
pub struct StateShape {
    /// The tuple or dict that holds the parts. `None` if the state is a single part.
    pub group: Option<Group>,
    /// The keys, if the state is a dict. They are the field names of a record.
    pub names: Vec<Py<PyAny>>,
    /// For each of `names`, a function that gives the field's default value, if it has one.
    pub defaults: Vec<Option<Py<PyAny>>>,
    /// For each of `names`, the default itself if it is a constant, and otherwise `None`. A record
    /// in a row omits the fields that equal these.
    pub constants: Vec<Py<PyAny>>,
    /// How many of the first parts are passed as [`Numbers`].
    pub numbers: usize,
    /// For a type that is stored as a string, such as `Decimal`: the bytes to charge against
    /// `max_size` for each character. A small frame can refer to one long string many times, and
    /// each rebuilt object copies it. 0 charges nothing.
    pub cost_per_character: usize,
}

impl StateShape {
    /// How many parts follow the numbers.
    #[inline]
    pub fn objects(&self) -> usize {
        match self.group {
            Some(Group::Record(width) | Group::Tuple(width)) => width - self.numbers,
            _ => 1 - self.numbers,
        }
    }
}

/// The parts of one object, read from a slice that holds those of many objects, part by part. For
/// three points the slice is `[x0, x1, x2, y0, y1, y2]`, and the second point's parts are `x1` and
/// `y1`.
#[derive(Clone, Copy)]
pub struct StateParts<'a, 'py> {
    /// The columns, end to end, starting at this state's first part.
    pub columns: &'a [Object<'py>],
    /// The length of each column, and so the distance from one part to the next.
    pub rows: usize,
}

impl<'a, 'py> StateParts<'a, 'py> {
    /// The parts of a state that is on its own.
    #[inline(always)]
    pub fn single(parts: &'a [Object<'py>]) -> Self {
        Self { columns: parts, rows: 1 }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> &'a Object<'py> {
        &self.columns[index * self.rows]
    }
}

/// Converts the objects of one type to the parts of their states, and back.
pub trait Converter: Send + Sync {
    /// Takes `object` apart. Writes its leading ints, such as a time's hour and minute, to
    /// `numbers`, and pushes the rest, such as its time zone, on `parts`.
    fn split<'py>(
        &self,
        object: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> Result;

    /// Builds an object. The `numbers` and `parts` come from a frame, so they must be checked.
    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>>;

    /// For a record whose fields are exactly its slots: how to read and set those.
    fn slots(&self) -> Option<&Instances> {
        None
    }

    /// Calls `each` with the values of a record's fields, in any order. It checks nothing, since it
    /// only serves the choice between a row and columns.
    fn for_each_field<'py>(&self, _: &Object<'py>, _each: &mut dyn FnMut(&Object<'py>)) -> Result {
        Ok(())
    }

    fn join_runs(&self) -> Runs {
        Runs::NoPython
    }
}

/// The Python code that building an object can run. The decoder pauses the garbage collector, and
/// no Python code may see that pause.
#[derive(Clone, Copy, PartialEq)]
pub enum Runs {
    NoPython,
    /// Code of treepack or of the standard library, and only during the call.
    LibraryCode,
    /// The user's code, which may also run later, in the `__del__` of an object that it made.
    UserCode,
}

#[pyclass(frozen, module = "treepack._native")]
pub struct Native {
    /// The name of the type in error messages.
    label: String,
    pub shape: StateShape,
    pub converter: Box<dyn Converter>,
    pub join_runs: Runs,
    /// Set by [`Native::prepare_row_form`].
    row_form: OnceLock<Option<RowForm>>,
}

impl Native {
    pub(super) fn new(label: &str, shape: StateShape, converter: impl Converter + 'static) -> Self {
        let join_runs = converter.join_runs();
        Self {
            label: label.into(),
            shape,
            converter: Box::new(converter),
            join_runs,
            row_form: OnceLock::new(),
        }
    }

    /// Builds the kind's [`RowForm`] on the first call. `named` is the flavor and the type name
    /// that frames store for it.
    pub(super) fn prepare_row_form(&self, named: (Flavor, &Object)) -> PyResult<()> {
        if self.row_form.get().is_none() {
            let StateShape { group, names, constants, .. } = &self.shape;
            // Another thread may have set an equal one meanwhile.
            let _ = self.row_form.set(RowForm::new(named, *group, names, constants)?);
        }
        Ok(())
    }

    /// `None` if only a column can hold the kind's objects.
    #[inline(always)]
    pub fn row_form(&self) -> Option<&RowForm> {
        self.row_form.get()?.as_ref()
    }

    /// The bytes that an object takes besides its state. The writer and the reader both count them
    /// against `max_size`.
    #[inline]
    pub fn cost(&self, parts: StateParts) -> usize {
        match self.shape.cost_per_character {
            0 => 0,
            each => raw::Text::of(parts.get(0)).map_or(0, |text| each * text.characters()),
        }
    }

    /// Takes one object apart. Writes its leading ints, such as a datetime's year and month, to
    /// `numbers`, and pushes its other parts, such as the time zone, on `stack`.
    #[inline(always)]
    pub fn split_one<'py>(
        &self,
        object: &Object<'py>,
        numbers: &mut Numbers,
        stack: &mut Vec<Object<'py>>,
        interrupts: &Interrupts,
    ) -> Result {
        let split = raw::spread(stack, 1, self.shape.objects(), interrupts, |_, _, parts| {
            self.converter.split(object, numbers, parts).map(|()| true)
        });
        split.map(drop)
    }

    /// The state of `object` as a Python object, as docs/format.md describes it.
    pub(super) fn state<'py>(&self, object: &Object<'py>) -> Result<Object<'py>> {
        let (py, mut numbers, mut objects) = (object.py(), Numbers::default(), Vec::new());
        self.split_one(object, &mut numbers, &mut objects, &Interrupts::new(py))?;
        let ints = numbers[..self.shape.numbers].iter().map(|&int| raw::new_int(py, int, false));
        let mut parts = ints.chain(objects.into_iter().map(Ok)).collect::<PyResult<Vec<_>>>()?;
        Ok(match self.shape.group {
            None => parts.swap_remove(0),
            Some(Group::Record(_)) => {
                let dict = raw::new_dict(py)?;
                for (name, value) in self.shape.names.iter().zip(&parts) {
                    raw::set_entry(&dict, name.bind(py), value)?;
                }
                dict
            }
            Some(_) => PyTuple::new(py, parts)?.into_any(),
        })
    }

    /// Builds an object from `parts` that are all Python objects, including the leading ints.
    #[inline(always)]
    pub fn join_parts<'py>(
        &self,
        py: Python<'py>,
        mut parts: StateParts<'_, 'py>,
        budget: &mut Budget,
    ) -> Result<Object<'py>> {
        let mut numbers = Numbers::default();
        for number in &mut numbers[..self.shape.numbers] {
            *number = raw::small_int(parts.get(0)).ok_or_else(|| damaged(&self.label))?;
            parts.columns = parts.columns.get(parts.rows..).unwrap_or_default();
        }
        budget.charge(self.cost(parts))?;
        self.converter.join(py, &numbers, parts)
    }

    /// Builds an object from a `state` that the decoder has already made into a Python object. For
    /// a record, this can run the user's default factories.
    #[inline(always)]
    pub fn join_state<'py>(&self, state: &Object<'py>, budget: &mut Budget) -> Result<Object<'py>> {
        let fields;
        let parts = match self.shape.group {
            None => std::slice::from_ref(state),
            Some(Group::Record(_)) => {
                fields = self.field_values(state)?;
                &fields
            }
            Some(Group::Tuple(width)) => match state.cast_exact::<PyTuple>() {
                Ok(tuple) if tuple.len() == width => tuple.as_slice(),
                _ => return Err(damaged(&self.label)),
            },
        };
        self.join_parts(state.py(), StateParts::single(parts), budget)
    }

    /// The values of a record's fields, in the class's order. The `state` may have been written for
    /// another version of the class, so fields are matched by name, and missing ones take defaults.
    #[inline(never)]
    fn field_values<'py>(&self, state: &Object<'py>) -> Result<Vec<Object<'py>>> {
        let (py, label, StateShape { names, defaults, .. }) =
            (state.py(), &self.label, &self.shape);
        let state = state.cast_exact::<PyDict>().map_err(|_| damaged(label))?;
        let stored = names.iter().map(|name| state.get_item(name)).collect::<PyResult<Vec<_>>>()?;
        if stored.iter().flatten().count() < state.len() {
            let is_field =
                |key: &Object| names.iter().any(|name| raw::same_key(key, name.bind(py)));
            let unknown = state.iter().map(|(key, _)| key).find(|key| !is_field(key));
            let unknown = quote(&unknown.ok_or_else(|| damaged(label))?)?;
            let cause = format!("the frame has a field {unknown} that {label} lacks: add it");
            return Err(UnpackError::new_err(cause).into());
        }
        let value = |((name, default), stored): ((&Py<PyAny>, &Option<Py<PyAny>>), _)| match (
            stored, default,
        ) {
            (Some(value), _) => Ok(value),
            (None, Some(default)) => default.bind(py).call0(),
            (None, None) => Err(UnpackError::new_err(format!(
                "the frame lacks the field {} of {label}: give it a default",
                quote(name.bind(py))?
            ))),
        };
        Ok(names.iter().zip(defaults).zip(stored).map(value).collect::<PyResult<_>>()?)
    }
}
