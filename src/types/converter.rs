//! The interface of the kinds that are written in Rust: times, UUIDs, enums and records.
//!
//! A native kind handles every object of its type, and raises its own errors. Its states all have
//! one shape, such as a tuple of nine parts. So the encoder and the decoder can move the parts
//! straight between the objects and the frame's columns, and never build the states themselves.

use pyo3::prelude::*;
use treepack_format::{Group, MAX_NUMBERS};

use crate::errors::Result;
use crate::raw::{self, Instances, Object, Row};
use crate::runtime::Interrupts;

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
        numbers: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>>;

    /// For a record whose fields are exactly its slots, or its items: how to read and set those.
    fn instances(&self) -> Option<&Instances> {
        None
    }

    /// Calls `each` with the values of a record's fields, in any order, or with a datetime's zone. It checks nothing, since it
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

/// Takes one object apart with `converter`, which must give `count` parts besides the numbers.
#[inline(always)]
pub(super) fn split_one<'py>(
    (converter, count): (&dyn Converter, usize),
    object: &Object<'py>,
    numbers: &mut Numbers,
    stack: &mut Vec<Object<'py>>,
    interrupts: &Interrupts,
) -> Result {
    let split = raw::spread(stack, 1, count, interrupts, |_, _, parts| {
        converter.split(object, numbers, parts).map(|()| true)
    });
    split.map(drop)
}
