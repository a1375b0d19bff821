//! The options of the calls that pack, and of those that unpack. `treepack._options` has their types.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use treepack_format::Codec;

use crate::callbacks;
use crate::errors::text_of;
use crate::libraries;
use crate::raw::Object;

/// The `**options` of a call.
pub type Keywords<'py> = Bound<'py, PyDict>;

/// Passes the names of a set of options, and their defaults as Python writes them, to a macro.
macro_rules! with_options {
    (packs $then:ident $($rest:tt)*) => {
        $then! { [checksum "False", compress "None", stream "None", allow_pickle "False"] $($rest)* }
    };
    (unpacks($trusted:literal) $then:ident $($rest:tt)*) => {
        $then! {
            [
                copy "False", device "'cpu'", stream "None", trusted $trusted, context "None",
                max_size "None", allow_pickle "False", arrays "None"
            ]
            $($rest)*
        }
    };
}

/// The first lines of a docstring, from which Python reads the signature of a call.
macro_rules! signature {
    ([$($name:ident $default:literal),*] $call:expr) => {
        concat!($call, ", *", $(", ", stringify!($name), "=", $default,)* ")\n--\n")
    };
}

/// A function with a parameter for each option. `**options` would cost a tiny message a tenth.
macro_rules! function {
    ([$($name:ident $default:literal),*] $(#[$doc:meta])* fn $call:ident($first:ident, $options:ident: $type:ty) $body:block) => {
        #[doc = signature!([$($name $default),*] concat!(stringify!($call), "(", stringify!($first)))]
        $(#[$doc])*
        #[allow(clippy::too_many_arguments, reason = "they are keywords")]
        #[pyfunction]
        #[pyo3(signature = ($first, *, $($name = None),*), text_signature = None)]
        pub fn $call<'py>($first: &Object<'py>, $(#[pyo3(from_py_with = crate::options::passed)] $name: Option<Object<'py>>),*) -> PyResult<Object<'py>> {
            let mut $options = <$type>::default();
            $(if let Some(value) = $name {
                crate::options::assign(stringify!($name), value, |name, value| $options.set(name, value))?;
            })*
            $body
        }
    };
}
pub(crate) use {function, signature, with_options};

#[derive(Default)]
pub struct PackOptions<'py> {
    pub checksum: bool,
    pub compress: Option<Codec>,
    pub stream: Option<Object<'py>>,
    pub allow_pickle: bool,
    /// No keyword sets it.
    pub allows_blanks: bool,
}

impl<'py> PackOptions<'py> {
    #[inline]
    pub fn new(keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        Self::default().with(keywords)
    }

    #[inline]
    pub fn with(mut self, keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        keywords.map_or(Ok(()), |it| read(it, |name, value| self.set(name, value)))?;
        Ok(self)
    }

    pub fn set(&mut self, name: &str, value: Object<'py>) -> PyResult<bool> {
        match name {
            "checksum" => self.checksum = value.extract()?,
            "compress" => {
                self.compress = value.extract::<Option<&str>>()?.map(codec).transpose()?;
            }
            "stream" => self.stream = given(value),
            "allow_pickle" => self.allow_pickle = value.extract()?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[derive(Default)]
pub struct UnpackOptions<'py> {
    pub copy: bool,
    /// `None` for the host.
    pub device: Option<Object<'py>>,
    pub stream: Option<Object<'py>>,
    pub trusted: bool,
    pub context: Option<Object<'py>>,
    pub max_size: Option<usize>,
    pub allow_pickle: bool,
    /// The `Library` whose arrays are wanted.
    pub arrays: Option<Object<'py>>,
    pub purpose: Purpose,
}

/// Which call a read serves. No keyword sets it.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Unpack,
    /// A type may leave checks that take long until its parts are used.
    Share,
    /// Likewise. And arrays are read-only NumPy ones, and unknown types are their state.
    View,
}

impl<'py> UnpackOptions<'py> {
    #[inline]
    pub fn new(keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        Self::default().with(keywords)
    }

    #[inline]
    pub fn with(mut self, keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        keywords.map_or(Ok(()), |it| read(it, |name, value| self.set(name, value)))?;
        Ok(self)
    }

    pub fn set(&mut self, name: &str, value: Object<'py>) -> PyResult<bool> {
        match name {
            "copy" => self.copy = value.extract()?,
            // A `torch.device` prints as its name.
            "device" => self.device = (text_of(&value)? != "cpu").then_some(value).and_then(given),
            "stream" => self.stream = given(value),
            "trusted" => self.trusted = value.extract()?,
            "context" => self.context = given(value),
            "max_size" => self.max_size = given(value).as_ref().map(limit).transpose()?,
            "allow_pickle" => self.allow_pickle = value.extract()?,
            "arrays" => {
                self.arrays = given(value).as_ref().map(callbacks::library_named).transpose()?
            }
            _ => return Ok(false),
        }
        if let (Some(library), Some(_)) = (&self.arrays, &self.device) {
            libraries::check_has_devices(library)?;
        }
        Ok(true)
    }

    pub fn of(purpose: Purpose) -> Self {
        // A shared tree is sealed by one of the program's own processes.
        let trusted = purpose == Purpose::Share;
        Self { trusted, purpose, ..Self::default() }
    }

    #[inline]
    pub fn is_view(&self) -> bool {
        self.purpose == Purpose::View
    }
}

/// Raises what `unpack` would for these options, while that does not yet cost a frame.
#[pyfunction]
#[pyo3(signature = (**options))]
pub fn check_options(options: Option<&Keywords>) -> PyResult<()> {
    UnpackOptions::new(options).map(drop)
}

fn read<'py>(
    keywords: &Bound<'py, PyDict>,
    mut set: impl FnMut(&str, Object<'py>) -> PyResult<bool>,
) -> PyResult<()> {
    keywords.iter().try_for_each(|(name, value)| {
        assign(&name.cast_into::<PyString>()?.to_string_lossy(), value, &mut set)
    })
}

pub fn assign<'py>(
    name: &str,
    value: Object<'py>,
    set: impl FnOnce(&str, Object<'py>) -> PyResult<bool>,
) -> PyResult<()> {
    let py = value.py();
    Err(PyTypeError::new_err(match set(name, value) {
        Ok(true) => return Ok(()),
        Ok(false) => format!("got an unexpected keyword argument '{name}'"),
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            format!("argument '{name}': {}", text_of(error.value(py))?)
        }
        Err(error) => return Err(error),
    }))
}

/// Keeps an argument of `None` apart from no argument, so that `set` judges it as in `**options`.
#[expect(clippy::unnecessary_wraps, reason = "made for `from_py_with`")]
pub fn passed<'py>(value: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(Some(value.clone()))
}

fn given(value: Object) -> Option<Object> {
    (!value.is_none()).then_some(value)
}

fn codec(name: &str) -> PyResult<Codec> {
    Codec::ALL.into_iter().find(|codec| codec.name() == name).ok_or_else(|| {
        PyValueError::new_err(format!("compress must be None, \"lz4\" or \"zstd\", not {name:?}"))
    })
}

pub fn limit(size: &Object) -> PyResult<usize> {
    match size.extract::<usize>() {
        Err(error) if error.is_instance_of::<PyTypeError>(size.py()) => {
            Err(PyTypeError::new_err("max_size must be an integer or None"))
        }
        Err(error) if error.is_instance_of::<PyOverflowError>(size.py()) => {
            let negative = || PyValueError::new_err("max_size must not be negative");
            size.gt(0)?.then_some(usize::MAX).ok_or_else(negative)
        }
        size => size,
    }
}
