//! NumPy arrays through NumPy's C API.

use std::ffi::c_int;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use foldhash::fast::FixedState;
use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API, PyArrayObject, PyArrayObject_fields};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use treepack_format::dtype::Plain;

use crate::raw::{Destination, Object, Order, Source};

static ARRAY_CLASS: AtomicPtr<ffi::PyTypeObject> = AtomicPtr::new(ptr::null_mut());
static BUILT_IN: PyOnceLock<BuiltIn> = PyOnceLock::new();

/// NumPy's own dtypes, in native byte order.
struct BuiltIn {
    /// Indexed by the format's dtype code, minus one.
    by_code: Vec<Py<PyArrayDescr>>,
    /// Indexed by NumPy's type number, `dtype.num`.
    by_number: [Option<Plain>; 24],
}

pub fn import_numpy(py: Python) -> PyResult<()> {
    py.import("numpy")?;
    let mut built_in = BuiltIn { by_code: Vec::new(), by_number: [None; 24] };
    for plain in Plain::of_numpy() {
        let dtype = PyArrayDescr::new(py, plain.name())?;
        built_in.by_number[dtype.num() as usize].get_or_insert(plain);
        built_in.by_code.push(dtype.unbind());
    }
    // On Windows, C's `int` and `long` are two dtypes that NumPy calls equal.
    for (code, name) in [("i", "int32"), ("l", "int32"), ("I", "uint32"), ("L", "uint32")] {
        let known = &mut built_in.by_number[PyArrayDescr::new(py, code)?.num() as usize];
        *known = known.or(Plain::named(name, false));
    }
    BUILT_IN.get_or_init(py, || built_in);
    // SAFETY: NumPy is imported.
    let class = unsafe { npyffi::get_type_object(py, NpyTypes::PyArray_Type) };
    ARRAY_CLASS.store(class, Ordering::Relaxed);
    Ok(())
}

#[inline]
pub(in crate::raw) fn array_class() -> *mut ffi::PyTypeObject {
    ARRAY_CLASS.load(Ordering::Relaxed)
}

/// NumPy's own dtype for `plain`, if it has one in native byte order.
#[inline]
pub fn numpy_dtype(py: Python<'_>, plain: Plain) -> Option<&Bound<'_, PyArrayDescr>> {
    Some(BUILT_IN.get(py)?.by_code.get(usize::from(plain.code()) - 1)?.bind(py))
}

/// The format's code for `dtype`. `None` unless it is one of NumPy's own dtypes, in native byte
/// order and without metadata or fields.
#[inline]
pub fn plain_dtype(dtype: &Bound<PyArrayDescr>) -> Option<Plain> {
    let py = dtype.py();
    let plain = (*BUILT_IN.get(py)?.by_number.get(dtype.num() as usize)?)?;
    let is_bare = || {
        // SAFETY: the dtype is alive.
        let metadata = unsafe { npyffi::PyDataType_METADATA(py, dtype.as_dtype_ptr()) };
        dtype.byteorder() != b'>' && metadata.is_null() && !dtype.has_fields()
    };
    (dtype.is(numpy_dtype(py, plain)?) || is_bare()).then_some(plain)
}

pub fn is_numpy_scalar(object: &Object) -> bool {
    // SAFETY: NumPy is imported, and the object is alive.
    unsafe {
        let generic = npyffi::get_type_object(object.py(), NpyTypes::PyGenericArrType_Type);
        ffi::PyObject_TypeCheck(object.as_ptr(), generic) != 0
    }
}

/// An array of rank 0 that holds `object`, if that is a NumPy scalar such as `np.float32(1)`, and
/// not an instance of a subclass.
pub fn scalar_to_array<'py>(object: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    let py = object.py();
    if !is_numpy_scalar(object) {
        return Ok(None);
    }
    // SAFETY: it is a scalar, and the call returns a new reference.
    let array = unsafe {
        let array = PY_ARRAY_API.PyArray_FromScalar(py, object.as_ptr(), ptr::null_mut());
        Bound::from_owned_ptr_or_err(py, array)?
    };
    let exact =
        Array::of(&array).is_some_and(|array| array.dtype().typeobj().is(object.get_type()));
    Ok(exact.then_some(array))
}

/// An exact `numpy.ndarray`.
///
/// NumPy has no lock for its fields, so without the GIL no thread may set the shape or dtype of an
/// array that another uses in any way. docs/safety.md says so.
#[derive(Clone, Copy)]
pub struct Array<'a, 'py>(pub(crate) &'a Object<'py>);

impl<'a, 'py> Array<'a, 'py> {
    #[inline]
    pub fn of(object: &'a Object<'py>) -> Option<Self> {
        (object.get_type_ptr() == array_class()).then_some(Self(object))
    }

    #[inline]
    pub fn dtype(self) -> Bound<'py, PyArrayDescr> {
        // SAFETY: an array holds a live dtype.
        unsafe {
            Bound::from_borrowed_ptr(self.0.py(), self.fields().descr.cast()).cast_into_unchecked()
        }
    }

    /// The address of the array's dtype, its rank, and the order that it will be stored in.
    #[inline]
    pub fn signature(self) -> (usize, u8, Order) {
        let fields = self.fields();
        let order = if fields.flags & npyffi::NPY_ARRAY_C_CONTIGUOUS != 0 {
            Order::C
        } else {
            Order::of(self.item_size(), self.shape(), self.strides())
        };
        (fields.descr.addr(), fields.nd as u8, order)
    }

    /// Passes the shape to `read`, which must run no Python code.
    #[inline]
    pub fn with_shape<T>(self, read: impl FnOnce(&[usize]) -> T) -> T {
        read(self.shape())
    }

    #[inline]
    pub fn append_shape(self, out: &mut Vec<usize>) {
        match *self.shape() {
            [length] => out.push(length),
            ref shape => out.extend_from_slice(shape),
        }
    }

    /// A hash of the dims after the first, if `other` has the same ones.
    pub fn common_trailing(self, other: Self) -> Option<u64> {
        let trailing = self.shape().get(1..);
        (trailing == other.shape().get(1..)).then(|| FixedState::default().hash_one(trailing))
    }

    /// The address of the array object, which identifies it while it is alive.
    #[inline]
    pub fn object_address(self) -> usize {
        self.0.as_ptr().addr()
    }

    pub fn owns_data(self) -> bool {
        self.fields().flags & npyffi::NPY_ARRAY_OWNDATA != 0
    }

    /// The size of the array's data, in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match *self.shape() {
            [length] => length * self.item_size(),
            ref shape => shape.iter().product::<usize>() * self.item_size(),
        }
    }

    #[inline]
    pub(in crate::raw) fn item_size(self) -> usize {
        // SAFETY: an array holds a live dtype.
        unsafe { npyffi::PyDataType_ELSIZE(self.0.py(), self.fields().descr) as usize }
    }

    #[inline]
    pub(in crate::raw) fn is_c_contiguous(self) -> bool {
        self.fields().flags & npyffi::NPY_ARRAY_C_CONTIGUOUS != 0
    }

    #[inline]
    pub(in crate::raw) fn address(self) -> usize {
        self.fields().data.expose_provenance()
    }

    /// Valid until Python code runs, which can reshape the array.
    #[inline]
    pub(in crate::raw) fn shape(self) -> &'a [usize] {
        self.axes(self.fields().dimensions.cast())
    }

    /// Valid as long as [`Array::shape`].
    pub(in crate::raw) fn strides(self) -> &'a [isize] {
        self.axes(self.fields().strides)
    }

    #[inline]
    fn axes<T>(self, first: *mut T) -> &'a [T] {
        match self.fields().nd {
            0 => &[],
            // SAFETY: an array has as many dims and strides as its rank.
            rank => unsafe { slice::from_raw_parts(first, rank as usize) },
        }
    }

    #[inline]
    fn fields(self) -> &'a PyArrayObject_fields {
        // SAFETY: it is an array.
        unsafe { &(*self.0.as_ptr().cast::<PyArrayObject>()).fields }
    }
}

/// Makes arrays of one dtype and order.
pub struct ArrayType<'py> {
    dtype: Bound<'py, PyArrayDescr>,
    item_size: usize,
    alignment: usize,
    order: Order,
}

impl<'py> ArrayType<'py> {
    /// # Panics
    /// If the dtype holds pointers or is a subarray, which no dtype of the format does.
    #[inline]
    pub fn new(dtype: Bound<'py, PyArrayDescr>, order: Order) -> Self {
        assert!(!dtype.has_object() && !dtype.has_subarray());
        Self { item_size: dtype.itemsize(), alignment: dtype.alignment().max(1), dtype, order }
    }

    #[inline]
    pub fn is_aligned(&self, bytes: &[u8]) -> bool {
        bytes.as_ptr().addr() & (self.alignment - 1) == 0
    }

    /// An array that views `bytes` and keeps `source` alive. It is writable only if `source` is.
    ///
    /// # Panics
    /// If `bytes` is not inside `source`, or its length does not match the shape.
    #[inline]
    pub fn view(
        &self,
        source: &Source,
        bytes: &[u8],
        shape: &[usize],
        writable: bool,
    ) -> PyResult<Object<'py>> {
        assert!(source.holds(bytes) && self.size(shape) == Some(bytes.len()));
        let py = self.dtype.py();
        let flags = if writable && source.is_writable() { npyffi::NPY_ARRAY_WRITEABLE } else { 0 };
        let data = ptr::with_exposed_provenance_mut(bytes.as_ptr().addr());
        // SAFETY: the array covers just `bytes`, and its base keeps them alive.
        unsafe {
            let array = self.create(&self.dtype, shape, data, flags)?;
            (*array.as_ptr().cast::<PyArrayObject>()).fields.base =
                source.owner().clone_ref(py).into_ptr();
            Ok(array)
        }
    }

    /// An array that owns a copy of `bytes`. A large copy releases the GIL.
    ///
    /// # Panics
    /// If the length of `bytes` does not match the shape.
    pub fn copy(&self, bytes: &[u8], shape: &[usize], writable: bool) -> PyResult<Object<'py>> {
        assert!(self.size(shape) == Some(bytes.len()));
        // If NumPy allocated the data, it would widen a string dtype of length 0 to length 1.
        let data =
            if self.item_size == 0 { ptr::dangling_mut::<u128>().cast() } else { ptr::null_mut() };
        // NumPy walks every field for each array that it allocates, and a small frame can hold many
        // arrays of a wide dtype. So those are allocated as plain items of the same size.
        let py = self.dtype.py();
        let plain = (self.dtype.has_fields() && self.item_size != 0)
            .then(|| PyArrayDescr::new(py, format!("V{}", self.item_size)))
            .transpose()?;
        // SAFETY: the new array has that many bytes, and nobody else has it yet. The two dtypes
        // have one size and no pointers, and NumPy's allocations are aligned for any dtype.
        unsafe {
            let array = self.create(plain.as_ref().unwrap_or(&self.dtype), shape, data, 0)?;
            let fields = &raw mut (*array.as_ptr().cast::<PyArrayObject>()).fields;
            if plain.is_some() {
                let dtype = self.dtype.clone().into_dtype_ptr();
                ffi::Py_DECREF(ptr::replace(&raw mut (*fields).descr, dtype).cast());
            }
            Destination::new((*fields).data.cast(), bytes.len()).copy_from(py, bytes)?;
            (*fields).flags &= !npyffi::NPY_ARRAY_WRITEABLE;
            (*fields).flags |= if writable { npyffi::NPY_ARRAY_WRITEABLE } else { 0 };
            Ok(array)
        }
    }

    #[inline]
    fn size(&self, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(self.item_size, |size, &dim| size.checked_mul(dim))
    }

    /// # Safety
    /// `data` is null, or outlives the array and is as large.
    #[inline]
    unsafe fn create(
        &self,
        dtype: &Bound<'py, PyArrayDescr>,
        shape: &[usize],
        data: *mut u8,
        flags: c_int,
    ) -> PyResult<Object<'py>> {
        let py = dtype.py();
        let permuted;
        let (strides, flags) = match self.order {
            Order::C => (ptr::null(), flags),
            Order::Fortran => (ptr::null(), flags | npyffi::NPY_ARRAY_F_CONTIGUOUS),
            Order::Permuted(axes) => {
                assert!(axes.has_rank(shape.len()));
                permuted = axes.strides(self.item_size, shape);
                (permuted.as_ptr(), flags)
            }
        };
        // SAFETY: NumPy checks the rank and the dims, only reads them, and steals the reference to
        // the dtype. The strides describe a dense array of that shape.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                array_class(),
                dtype.clone().into_dtype_ptr(),
                shape.len() as c_int,
                shape.as_ptr().cast_mut().cast(),
                strides.cast_mut().cast(),
                data.cast(),
                flags,
                ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)
        }
    }
}
