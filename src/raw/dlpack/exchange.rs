//! [`Exchange`] reads the address, shape and dtype of an ordinary array, such as a dense
//! tensor of torch, through DLPack's C functions instead of the library's Python `describe`.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString, PyType};
use treepack_format::dtype::Plain;
use treepack_format::{MAX_RANK, Shape};

use super::abi::{self, DataType, DescribeFunction, Device, ImportFunction};
use super::import::Importer;
use crate::raw::{Foreign, Object, Order, Strides, int_value};

/// Reads one property of an object. `_arrays/exchange.py` says how Python specifies each variant.
enum Getter {
    Attribute(Py<PyString>),
    Method(Py<PyString>),
    Function(Py<PyAny>),
}

impl<'py> FromPyObject<'_, 'py> for Getter {
    type Error = PyErr;

    fn extract(getter: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if getter.is_callable() {
            return Ok(Self::Function(getter.to_owned().unbind()));
        }
        let intern = |name| PyString::intern(getter.py(), name).unbind();
        let text: String = getter.extract()?;
        Ok(match text.strip_suffix("()") {
            Some(name) => Self::Method(intern(name)),
            None => Self::Attribute(intern(&text)),
        })
    }
}

impl Getter {
    #[inline(always)]
    fn get<'py>(&self, object: &Object<'py>) -> PyResult<Object<'py>> {
        match self {
            Self::Attribute(name) => object.getattr(name.bind(object.py())),
            Self::Method(name) => object.call_method0(name.bind(object.py())),
            Self::Function(function) => function.bind(object.py()).call1((object,)),
        }
    }

    #[inline(always)]
    fn get_size(&self, object: &Object) -> PyResult<usize> {
        let number = self.get(object)?;
        match int_value(&number).map(usize::try_from) {
            Some(Ok(size)) => Ok(size),
            _ => number.extract(),
        }
    }

    #[inline(always)]
    fn is_true(&self, object: &Object) -> PyResult<bool> {
        let value = self.get(object)?;
        Ok(!value.is(&*PyBool::new(object.py(), false)) && value.is_truthy()?)
    }

    /// Whether any of `getters` gives a true value for `object`.
    #[inline(always)]
    fn any(getters: &[Self], object: &Object) -> PyResult<bool> {
        for getter in getters {
            if getter.is_true(object)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The fields of the Python class `ExchangeRules`, where each is documented.
#[derive(FromPyObject)]
struct Rules {
    classes: Vec<(Py<PyType>, usize)>,
    marks: Vec<(Getter, usize)>,
    dtype: Getter,
    dtypes: Vec<DtypeRules>,
    owner: Getter,
    owner_class: Py<PyType>,
    owner_address: Getter,
    owner_size: Getter,
    unusual_owner: Vec<Getter>,
    device_style: Py<PyAny>,
}

/// The fields of the Python class `DtypeRules`.
#[derive(FromPyObject)]
struct DtypeRules {
    dtype: Py<PyAny>,
    #[pyo3(attribute("name"), from_py_with = named_dtype)]
    stored: (Plain, Option<DataType>),
    styles: Vec<Py<PyAny>>,
    unusual: Vec<Getter>,
}

fn named_dtype(name: &Object) -> PyResult<(Plain, Option<DataType>)> {
    let plain = Plain::named(name.extract()?, false);
    let plain = plain.ok_or_else(|| PyValueError::new_err("the format has no such dtype"))?;
    Ok((plain, DataType::of(plain)))
}

/// A library's DLPack exchange table, and the rules for the arrays that it may be used for.
#[pyclass(frozen, module = "treepack._native")]
pub struct Exchange {
    describe: DescribeFunction,
    import: ImportFunction,
    rules: Rules,
}

#[pymethods]
impl Exchange {
    /// None unless `capsule` holds an exchange table of a version that treepack knows.
    #[staticmethod]
    fn open(capsule: &Object, rules: Rules) -> Option<Self> {
        abi::functions(capsule).map(|(describe, import)| Self { describe, import, rules })
    }
}

impl Exchange {
    /// Sets `out` to the description of `array` that the library's `describe` would give. Returns
    /// `false` for an unusual array, which `describe` must then convert or refuse. `out` then
    /// describes no array, and must be overwritten before it is used.
    #[inline]
    pub fn describe<'py>(&self, array: &Object<'py>, out: &mut Foreign<'py>) -> PyResult<bool> {
        self.try_describe(array, out).or_else(|error| false_if_unusual(array.py(), error))
    }

    #[inline(always)]
    fn try_describe<'py>(&self, array: &Object<'py>, out: &mut Foreign<'py>) -> PyResult<bool> {
        let (py, rules) = (array.py(), &self.rules);
        let is_its_class = |(class, _): &&(Py<PyType>, usize)| is_exactly(array, class);
        let Some(&(_, mut marks)) = rules.classes.iter().find(is_its_class) else {
            return Ok(false);
        };
        // DLPack's code is not enough: torch gives its 4-bit ints the code of its 8-bit ints.
        let dtype = rules.dtype.get(array)?;
        let Some(dtype) = rules.dtypes.iter().find(|known| known.dtype.is(&dtype)) else {
            return Ok(false);
        };
        let (plain, Some(data_type)) = dtype.stored else { return Ok(false) };
        if Getter::any(&dtype.unusual, array)? {
            return Ok(false);
        }
        for (getter, mark) in &rules.marks {
            if getter.is_true(array)? {
                marks |= mark;
            }
        }
        let owner = rules.owner.get(array)?;
        let (shape, strides) = (&mut out.shape, &mut out.strides);
        shape.clear();
        strides.clear();
        let layout = self.layout(array, (data_type, plain.item_size()), shape, strides)?;
        let (Some((extent, device)), Some(style)) = (layout, dtype.styles.get(marks)) else {
            return Ok(false);
        };
        if device.kind == abi::HOST.kind && Getter::any(&rules.unusual_owner, &owner)? {
            return Ok(false);
        }
        // This check makes the description safe, even if another thread has changed the array
        // between the calls above.
        if !extent.is_empty() && !self.contains(&owner, &extent)? {
            return Ok(false);
        }
        let on_device = (device.kind == abi::CUDA).then(|| (style.as_ptr().addr(), device.number));
        if on_device.is_none() {
            out.style = style.bind(py).clone();
        } else if on_device != out.device_style_of {
            out.style = rules.device_style.bind(py).call1((&dtype.dtype, device.number, marks))?;
        }
        (out.owner, out.address, out.device_style_of) = (owner, extent.start, on_device);
        Ok(true)
    }

    /// Fills in the array's shape, and its strides in bytes unless it is in C order. Returns the
    /// addresses that it spans and its device. Returns `None` if it is neither on the host nor on
    /// a CUDA device, or is not of the expected dtype.
    #[inline(always)]
    fn layout(
        &self,
        array: &Object,
        (data_type, item_size): (DataType, usize),
        shape: &mut Shape,
        strides: &mut Strides,
    ) -> PyResult<Option<(Range<usize>, Device)>> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the array is of a class that the table is for, and the thread is attached. On
        // success the function has filled in the tensor.
        let tensor = unsafe {
            if (self.describe)(array.as_ptr(), tensor.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(array.py()));
            }
            tensor.assume_init()
        };
        let rank = tensor.rank as usize;
        if (tensor.device.kind != abi::HOST.kind && tensor.device.kind != abi::CUDA)
            || tensor.dtype != data_type
            || rank > MAX_RANK
            || (rank > 0 && tensor.strides.is_null())
        {
            return Ok(None);
        }
        let axes = |first: *mut i64| match rank {
            0 => &[][..],
            // SAFETY: the tensor has this many dims and strides. They are valid until the array is
            // changed, and no Python code runs before this function has copied them.
            _ => unsafe { slice::from_raw_parts(first, rank) },
        };
        let span = copy_axes(axes(tensor.shape), axes(tensor.strides), item_size, shape, strides);
        let start = tensor.data.expose_provenance().checked_add(tensor.byte_offset as usize);
        let extent =
            start.zip(span).and_then(|(start, span)| Some(start..start.checked_add(span)?));
        Ok(extent.map(|extent| (extent, tensor.device)))
    }

    /// Whether `owner` still has the memory at `addresses`. Returns `None` for an object that is
    /// not of the rules' owner class, about which only the library's `still_owns` can tell.
    #[inline]
    pub fn still_owns(&self, owner: &Object, addresses: &Range<usize>) -> Option<PyResult<bool>> {
        is_exactly(owner, &self.rules.owner_class).then(|| {
            self.contains(owner, addresses).or_else(|error| false_if_unusual(owner.py(), error))
        })
    }

    #[inline(always)]
    fn contains(&self, owner: &Object, addresses: &Range<usize>) -> PyResult<bool> {
        let start = self.rules.owner_address.get_size(owner)?;
        let end = start.saturating_add(self.rules.owner_size.get_size(owner)?);
        Ok(start != 0 && start <= addresses.start && addresses.end <= end)
    }

    /// An [`Importer`] that builds the library's arrays with this dtype and memory order. `None` if
    /// the rules or DLPack lack the dtype.
    #[inline]
    pub fn importer(&self, dtype: Plain, order: Order) -> Option<Importer> {
        let known = self.rules.dtypes.iter().find(|known| known.stored.0 == dtype)?;
        Some(Importer::new(self.import, known.stored.1?, dtype.item_size(), order))
    }
}

/// Copies a tensor's `dims` to `shape`. Unless the tensor is in C order, also converts its `steps`,
/// which count items, to `strides` in bytes. Returns how many bytes the tensor spans, or `None` if
/// a number is negative or too large.
#[inline(always)]
fn copy_axes(
    dims: &[i64],
    steps: &[i64],
    item_size: usize,
    shape: &mut Shape,
    strides: &mut Strides,
) -> Option<usize> {
    let (mut count, mut is_empty, mut is_c_order) = (1_i64, false, true);
    for (&dim, &step) in dims.iter().zip(steps).rev() {
        is_empty |= dim == 0;
        is_c_order &= dim == 1 || step == count;
        count = count.checked_mul(dim.max(1))?;
    }
    for &dim in dims {
        shape.push(dim.try_into().ok()?);
    }
    // This is the limit of `Foreign::new`, and 16 is the size of the largest item.
    let count = usize::try_from(count).ok().filter(|count| count.checked_mul(16).is_some())?;
    if is_empty || is_c_order {
        return Some(if is_empty { 0 } else { count * item_size });
    }
    let mut span = item_size;
    for (&dim, &step) in shape.iter().zip(steps) {
        let stride = usize::try_from(step).ok()?.checked_mul(item_size)?;
        span = span.checked_add(stride.checked_mul(dim - 1)?)?;
        strides.push(stride.try_into().ok()?);
    }
    Some(span)
}

#[inline(always)]
fn is_exactly(object: &Object, class: &Py<PyType>) -> bool {
    object.get_type_ptr().cast() == class.as_ptr()
}

/// Returns `false` if `error` is how a library says that an array has no plain memory, as for a
/// sparse tensor. Any other error is passed on.
#[cold]
fn false_if_unusual(py: Python, error: PyErr) -> PyResult<bool> {
    if error.is_instance_of::<PyRuntimeError>(py) || error.is_instance_of::<PyBufferError>(py) {
        return Ok(false);
    }
    Err(error)
}
