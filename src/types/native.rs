//! Kinds whose usual objects are split and joined here, with no call of Python for each.
//!
//! A native kind gives the same states as the Python kind that it belongs to. It declines whatever
//! is unusual or wrong, and that kind then does the work, or raises the error.

use pyo3::prelude::*;
use treepack_format::Group;

use crate::raw::{Object, Row};

/// The most that a state starts with.
pub const MAX_NUMBERS: usize = 8;
/// The ints that a state starts with, which never become objects in a long column.
pub type Numbers = [i64; MAX_NUMBERS];

/// What the states are.
pub struct Shape {
    /// `None` if a state is its one part.
    pub group: Option<Group>,
    /// The keys of a record.
    pub names: Vec<Py<PyAny>>,
    pub numbers: usize,
    /// What each object costs for each character of its state, besides the state.
    pub cost_per_character: usize,
    /// Whether joining may run Python code.
    pub runs_python: bool,
}

impl Shape {
    pub fn of(group: Option<Group>) -> Self {
        Self { group, names: Vec::new(), numbers: 0, cost_per_character: 0, runs_python: false }
    }

    /// How many parts follow the numbers.
    #[inline]
    pub fn objects(&self) -> usize {
        match self.group {
            Some(Group::Record(width) | Group::Tuple(width)) => width - self.numbers,
            _ => 1 - self.numbers,
        }
    }
}

/// The parts after the numbers of one state, among those of a whole column.
#[derive(Clone, Copy)]
pub struct Parts<'a, 'py> {
    /// From the state's first part on.
    pub columns: &'a [Object<'py>],
    pub rows: usize,
}

impl<'a, 'py> Parts<'a, 'py> {
    #[inline(always)]
    pub fn get(self, index: usize) -> &'a Object<'py> {
        &self.columns[index * self.rows]
    }
}

pub trait Hooks: Send + Sync {
    /// Gives all the parts of the state of `object`, or returns false.
    fn split<'py>(
        &self,
        object: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool>;

    /// An error that is not urgent counts as declining.
    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>>;
}

#[pyclass(frozen, module = "treepack._native")]
pub struct Native {
    pub shape: Shape,
    pub hooks: Box<dyn Hooks>,
}

impl Native {
    pub(super) fn new(shape: Shape, hooks: impl Hooks + 'static) -> Self {
        Self { shape, hooks: Box::new(hooks) }
    }

    /// As the `costs` of its kind.
    #[inline]
    pub fn cost(&self, parts: Parts) -> usize {
        match self.shape.cost_per_character {
            0 => 0,
            each => crate::raw::Text::of(parts.get(0)).map_or(0, |it| each * it.characters()),
        }
    }
}
