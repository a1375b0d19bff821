//! A kind that is written in Rust: its [`Converter`], with what the encoder and the decoder need to
//! use that for one object or for many.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use treepack_format::cost::Budget;
use treepack_format::{Flavor, Group, RowObject};

use super::converter::{self, Converter, Numbers, Runs, StateParts, StateShape};
use super::messages::{damaged, quote};
use super::row_form::{RowForm, Traits};
use crate::errors::{Result, UnpackError};
use crate::raw::{self, Object};
use crate::runtime::Interrupts;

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
    pub(super) fn prepare_row_form(
        &self,
        named: (Flavor, &Object),
        traits: Traits,
    ) -> PyResult<()> {
        if self.row_form.get().is_none() {
            // Another thread may have set an equal one meanwhile.
            let _ = self.row_form.set(RowForm::new(named, traits, &self.shape, &*self.converter)?);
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

    /// Whether the state of an `object` in a row has this kind's own shape, and its own field names.
    #[inline(always)]
    pub fn takes_parts_of(&self, object: &RowObject) -> bool {
        let has_own_keys = || self.row_form().is_some_and(|form| form.keys() == object.keys.bytes);
        (self.shape.group, self.shape.numbers) == (object.group, object.numbers.len())
            && (object.keys.count == 0 || has_own_keys())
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
        let converter = (&*self.converter, self.shape.objects());
        converter::split_one(converter, object, numbers, stack, interrupts)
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
