//! An array of another library, as that library's `describe` or its `Exchange` reports it.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;
use treepack_format::{MAX_RANK, Shape};

use super::strided::Strided;
use crate::raw::{Object, Order, small_int};

pub type Strides = SmallVec<[isize; 4]>;

/// The address, shape and strides of a non-NumPy array, such as a torch tensor. The description is
/// trusted, as C code would be: `owner` keeps the memory valid.
pub struct Foreign<'py> {
    pub(in crate::raw) owner: Object<'py>,
    pub(in crate::raw) address: usize,
    pub(in crate::raw) shape: Shape,
    /// In bytes. Empty for C order.
    pub(in crate::raw) strides: Strides,
    /// The array's `Style`. Similar arrays share one object, which is then parsed once.
    pub style: Object<'py>,
    /// If an `Exchange` chose `style` for a device array: the address of the style that the array
    /// would have on the host, and the device. The next array can then often keep it.
    pub(in crate::raw) device_style_of: Option<(usize, i32)>,
}

impl<'py> Foreign<'py> {
    /// An array with no items. A loop overwrites one such value with each of its arrays, because
    /// returning each by value stalls it.
    #[inline(always)]
    pub fn empty(py: Python<'py>) -> Self {
        let (none, shape) = (py.None().into_bound(py), Shape::from_slice(&[0]));
        Self {
            owner: none.clone(),
            address: 0,
            shape,
            strides: Strides::new(),
            style: none,
            device_style_of: None,
        }
    }

    /// `description` is the result of a library's `describe`.
    #[inline(always)]
    pub fn new(description: &Object<'py>) -> PyResult<Self> {
        let [owner, address, dims, steps, style] = items(description)? else {
            return Err(impossible());
        };
        let (dims, mut shape, mut strides) = (items(dims)?, Shape::new(), Strides::new());
        if dims.len() > MAX_RANK {
            return Err(PyValueError::new_err(format!("an array has at most {MAX_RANK} axes")));
        }
        let mut bound = 16_usize;
        for dim in dims {
            let dim = usize::try_from(int(dim)?).map_err(|_| impossible())?;
            bound = bound.checked_mul(dim.max(1)).ok_or_else(impossible)?;
            shape.push(dim);
        }
        if !steps.is_none() {
            let steps = Some(items(steps)?).filter(|value| value.len() == dims.len());
            for step in steps.ok_or_else(impossible)? {
                strides.push(int(step)? as isize);
            }
        }
        let address =
            small_int(address).map_or_else(|| address.extract(), |value| Ok(value as usize))?;
        Ok(Self {
            owner: owner.clone(),
            address,
            shape,
            strides,
            style: style.clone(),
            device_style_of: None,
        })
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `None` if the array is known to be in C order.
    #[inline]
    pub fn strides(&self) -> Option<&[isize]> {
        (!self.strides.is_empty()).then_some(&self.strides)
    }

    pub fn order(&self, item_size: usize) -> Order {
        self.strides().map_or(Order::C, |strides| Order::of(item_size, &self.shape, strides))
    }

    /// Whether the array's bytes are contiguous, in any order of axes.
    pub fn is_dense(&self, item_size: usize) -> bool {
        let is_contiguous = |strides| Strided::new(item_size, &self.shape, strides).is_none();
        self.order(item_size) != Order::C || self.strides().is_none_or(is_contiguous)
    }
}

#[inline(always)]
fn items<'a, 'py>(tuple: &'a Object<'py>) -> PyResult<&'a [Object<'py>]> {
    Ok(tuple.cast::<PyTuple>()?.as_slice())
}

#[inline(always)]
fn int(number: &Object) -> PyResult<i64> {
    small_int(number).map_or_else(|| number.extract(), Ok)
}

#[cold]
fn impossible() -> PyErr {
    PyValueError::new_err("the array's shape is impossible")
}
