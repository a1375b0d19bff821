//! The hooks that `treepack.registry` supplies for the types that the core does not know.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use treepack_format::Flavor;

use crate::errors::{refusal, tolerate};
use crate::raw::Object;

const MODULE: &str = "treepack.registry";
const ARRAY: u8 = 6;
const REPLACE: u8 = 7;

/// A column of an enum calls its hook once for each of this many members.
pub const KNOWN_MEMBERS: usize = 32;

/// What the result of an `encode` hook is.
#[derive(Clone, Copy)]
pub enum Encodes {
    State(Flavor),
    /// The description of another library's array.
    Array,
    /// An object to pack in its place.
    Replacement,
}

#[derive(Clone)]
pub struct EncodeHooks<'py> {
    pub encodes: Encodes,
    pub name: Object<'py>,
    pub encode: Object<'py>,
    pub shared: bool,
    /// The memory that rebuilding from a state takes, besides the state.
    pub cost: Option<Object<'py>>,
}

impl<'py> EncodeHooks<'py> {
    pub fn for_class(class: &Object<'py>) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::new(&LOOKUP.import(class.py(), MODULE, "encoder_for")?.call1((class,))?)
    }

    /// For an array that holds objects or variable strings.
    pub fn for_array(array: &Object<'py>) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        Self::new(&LOOKUP.import(array.py(), MODULE, "encoder_for_array")?.call1((array,))?)
    }

    fn new(hooks: &Object<'py>) -> PyResult<Self> {
        let (flavor, name, encode, shared, cost) = hooks.extract()?;
        let encodes = match flavor {
            ARRAY => Encodes::Array,
            REPLACE => Encodes::Replacement,
            _ => {
                Encodes::State(Flavor::from_code(flavor).ok_or_else(|| refusal("unknown flavor"))?)
            }
        };
        Ok(Self { encodes, name, encode, shared, cost })
    }
}

#[derive(Clone)]
pub struct DecodeHooks<'py> {
    pub decode: Object<'py>,
    pub shared: bool,
    pub cost: Option<Object<'py>>,
}

impl<'py> DecodeHooks<'py> {
    pub fn named(
        flavor: Flavor,
        name: &Object<'py>,
        trusted: bool,
        context: Option<&Object<'py>>,
        is_lazy: bool,
    ) -> PyResult<Self> {
        static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let lookup = LOOKUP.import(name.py(), MODULE, "decoder_for")?;
        let (decode, shared, cost) =
            lookup.call1((flavor as u8, name, trusted, context, is_lazy))?.extract()?;
        Ok(Self { decode, shared, cost })
    }
}

/// What a `cost` hook says of `state`. Anything absurd is more than any limit allows.
pub fn cost_of(hook: Option<&Object>, state: &Object) -> PyResult<usize> {
    let Some(hook) = hook else { return Ok(0) };
    Ok(tolerate(hook.py(), hook.call1((state,))?.extract())?.unwrap_or(usize::MAX))
}
