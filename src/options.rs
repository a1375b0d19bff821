//! The options of the calls that pack, and of those that unpack. `treepack._options` has their types.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use treepack_format::{Codec, Ending};

use crate::annotations;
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
                r#type "None", copy "False", device "'cpu'", stream "None", trusted $trusted, context "None",
                max_size "None", allow_pickle "False", arrays "None", non_blocking "False"
            ]
            $($rest)*
        }
    };
}

/// The keyword of an option, which may be one of Rust's.
macro_rules! keyword {
    (r#type) => {
        "type"
    };
    ($name:ident) => {
        stringify!($name)
    };
}

/// The first lines of a docstring, from which Python reads the signature of a call.
macro_rules! signature {
    ([$($name:ident $default:literal),*] $call:expr) => {
        concat!($call, ", *", $(", ", crate::options::keyword!($name), "=", $default,)* ")\n--\n")
    };
}

/// Defines a function with a parameter for each option. `**options` would make a tiny message a
/// tenth slower.
macro_rules! function {
    ([$($name:ident $default:literal),*] $(#[$doc:meta])* fn $call:ident, $plain:ident($first:ident, $options:ident: $type:ty) $body:block) => {
        /// The same function with no options, for [`with_plain_form`](crate::raw::with_plain_form).
        #[pyfunction]
        pub fn $plain<'py>($first: &Object<'py>) -> PyResult<Object<'py>> {
            let $options = <$type>::default();
            $body
        }

        #[doc = signature!([$($name $default),*] concat!(stringify!($call), "(", stringify!($first)))]
        $(#[$doc])*
        #[allow(clippy::too_many_arguments, reason = "they are keywords")]
        #[pyfunction]
        #[pyo3(signature = ($first, *, $($name = None),*), text_signature = None)]
        pub fn $call<'py>($first: &Object<'py>, $(#[pyo3(from_py_with = crate::options::passed)] $name: Option<Object<'py>>),*) -> PyResult<Object<'py>> {
            let mut $options = <$type>::default();
            $(if let Some(value) = $name {
                crate::options::assign(crate::options::keyword!($name), value, |name, value| $options.set(name, value))?;
            })*
            $body
        }
    };
}
pub(crate) use {function, keyword, signature, with_options};

#[derive(Default)]
pub struct PackOptions<'py> {
    pub checksum: bool,
    pub compress: Option<Codec>,
    pub stream: Option<Object<'py>>,
    pub allow_pickle: bool,
    /// Whether the tree may hold `Blank`s. Set by `reserve`, not by a keyword.
    pub allows_blanks: bool,
}

impl<'py> PackOptions<'py> {
    #[inline]
    pub fn ending(&self) -> Ending {
        match (self.checksum, self.compress) {
            (false, None) => Ending::Plain,
            (checksum, _) => Ending::Long { checksum },
        }
    }

    #[inline]
    pub fn new(keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        Self::default().with(keywords)
    }

    #[inline]
    pub fn with(mut self, keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        keywords.map_or(Ok(()), |keywords| read(keywords, |name, value| self.set(name, value)))?;
        Ok(self)
    }

    pub fn set(&mut self, name: &str, value: Object<'py>) -> PyResult<bool> {
        match name {
            "checksum" => self.checksum = value.extract()?,
            "compress" => {
                self.compress = value.extract::<Option<&str>>()?.map(codec).transpose()?;
            }
            "stream" => self.stream = unless_none(value),
            "allow_pickle" => self.allow_pickle = value.extract()?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is an independent option")]
pub struct UnpackOptions<'py> {
    /// The `Expected` that the option `type` compiles to.
    pub expected: Option<Object<'py>>,
    pub copy: bool,
    /// `None` for the host.
    pub device: Option<Object<'py>>,
    pub stream: Option<Object<'py>>,
    pub non_blocking: bool,
    pub trusted: bool,
    pub context: Option<Object<'py>>,
    pub max_size: Option<usize>,
    pub allow_pickle: bool,
    /// The `Library` whose arrays are wanted.
    pub arrays: Option<Object<'py>>,
    pub purpose: Purpose,
}

/// The call that is reading the frame. It is not a keyword.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Unpack,
    /// `share`: a type may defer slow checks until its parts are used.
    Share,
    /// `view`: checks are deferred too, arrays are read-only NumPy arrays, and an unknown type
    /// gives its state.
    View,
}

impl<'py> UnpackOptions<'py> {
    #[inline]
    pub fn new(keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        Self::default().with(keywords)
    }

    #[inline]
    pub fn with(mut self, keywords: Option<&Keywords<'py>>) -> PyResult<Self> {
        keywords.map_or(Ok(()), |keywords| read(keywords, |name, value| self.set(name, value)))?;
        Ok(self)
    }

    pub fn set(&mut self, name: &str, value: Object<'py>) -> PyResult<bool> {
        match name {
            "type" => self.expected = annotations::compile(&value)?,
            "copy" => self.copy = value.extract()?,
            "device" => self.device = unless_none(value).map_or(Ok(None), device)?,
            "stream" => self.stream = unless_none(value),
            "non_blocking" => self.non_blocking = value.extract()?,
            "trusted" => self.trusted = value.extract()?,
            "context" => self.context = unless_none(value),
            "max_size" => self.max_size = unless_none(value).as_ref().map(limit).transpose()?,
            "allow_pickle" => self.allow_pickle = value.extract()?,
            "arrays" => {
                self.arrays =
                    unless_none(value).as_ref().map(callbacks::library_named).transpose()?;
            }
            _ => return Ok(false),
        }
        if let (Some(library), Some(_)) = (&self.arrays, &self.device) {
            libraries::check_has_devices(library)?;
        }
        Ok(true)
    }

    /// Raises if the device or the stream cannot be used. It starts CUDA.
    #[inline]
    pub fn check_device(&self) -> PyResult<()> {
        let check = |device| callbacks::upload(None, device, self.stream.as_ref(), (false, false));
        self.device.as_ref().map_or(Ok(()), check)
    }

    pub fn of(purpose: Purpose) -> Self {
        // A shared tree was written and sealed by one of the program's own processes.
        let trusted = purpose == Purpose::Share;
        Self { trusted, purpose, ..Self::default() }
    }

    #[inline]
    pub fn is_view(&self) -> bool {
        self.purpose == Purpose::View
    }
}

/// `None` for the host. A `torch.device` prints as its name.
fn device(value: Object) -> PyResult<Option<Object>> {
    let is_number = |text: &str| text.parse::<u32>().is_ok() && !text.starts_with('+');
    match &*text_of(&value)? {
        "cpu" => Ok(None),
        "cuda" | "source" => Ok(Some(value)),
        name if name.strip_prefix("cuda:").is_some_and(is_number) => Ok(Some(value)),
        _ => Err(PyValueError::new_err(format!(
            r#"device must be "cpu", "cuda", "cuda:N" or "source", not {}"#,
            value.repr()?
        ))),
    }
}

/// Raises the error that `unpack` would for these options, before a frame is consumed.
#[pyfunction]
#[pyo3(signature = (**options))]
pub fn check_options(options: Option<&Keywords>) -> PyResult<()> {
    UnpackOptions::new(options).map(drop)
}

/// `check_options`, for a call that is about to unpack in this process.
#[pyfunction]
#[pyo3(signature = (**options))]
pub fn check_options_and_device(options: Option<&Keywords>) -> PyResult<()> {
    UnpackOptions::new(options)?.check_device()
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
    if set(name, value).map_err(|error| with_option_name(py, name, error))? {
        return Ok(());
    }
    Err(PyTypeError::new_err(format!("got an unexpected keyword argument '{name}'")))
}

/// Adds the option's name to a `TypeError`.
#[cold]
pub fn with_option_name(py: Python, name: &str, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyTypeError>(py) {
        return error;
    }
    match text_of(error.value(py)) {
        Ok(text) => PyTypeError::new_err(format!("argument '{name}': {text}")),
        Err(error) => error,
    }
}

/// Tells an explicit `None` from a missing argument, so that `set` checks it as it would in
/// `**options`.
#[expect(clippy::unnecessary_wraps, reason = "made for `from_py_with`")]
pub fn passed<'py>(value: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(Some(value.clone()))
}

fn unless_none(value: Object) -> Option<Object> {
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
