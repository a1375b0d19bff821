//! Builds another package's arrays, such as torch tensors, directly from packed bytes. They are
//! handed over through DLPack, with no NumPy array in between.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::{mem, slice};

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::abi::{self, DataType, ImportFunction, ManagedTensor, Tensor};
use crate::raw::memory::buffers::advise_huge_pages;
use crate::raw::{Destination, Object, Order, Source};

/// The start of the one allocation that is made for each array. The dims follow it, then the
/// strides, and then the items if they are a copy. The alignment suits every dtype.
#[repr(C, align(16))]
struct Header {
    /// Its `context` is null, or a strong reference to the Python object that owns the items.
    managed: ManagedTensor,
    layout: Layout,
}

/// An allocation that starts with a [`Header`], and has not been given to the library yet.
struct Allocation(NonNull<Header>);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: nothing else has the allocation.
        unsafe { delete(self.0.as_ptr().cast()) };
    }
}

/// The DLPack deleter: frees the allocation, and releases the owner of the items. The library calls
/// this from any thread, attached to the interpreter or not, and even after the interpreter has
/// shut down.
///
/// # Safety
/// `managed` is the start of an [`Allocation`], which is not used again.
#[expect(clippy::cast_ptr_alignment, reason = "the pointer is that of a header")]
unsafe extern "C" fn delete(managed: *mut ManagedTensor) {
    // SAFETY: the header holds the allocation's layout, and owns the reference in `context`.
    unsafe {
        let owner = (*managed).context;
        alloc::dealloc(managed.cast(), (*managed.cast::<Header>()).layout);
        // Once the interpreter is shutting down, only the thread that does so may attach. The
        // process is about to end, so the owner is leaked on any thread.
        if !owner.is_null() && ffi::Py_IsInitialized() != 0 {
            // `Python::attach` would be wrong. torch releases the GIL to free a tensor, which PyO3
            // does not notice if it was Rust code that dropped the tensor.
            let state = ffi::PyGILState_Ensure();
            ffi::Py_DECREF(owner.cast());
            ffi::PyGILState_Release(state);
        }
    }
}

/// Builds writable arrays of one library, such as torch, all with the same dtype and memory order.
pub struct Importer {
    import: ImportFunction,
    dtype: DataType,
    item_size: usize,
    order: Order,
}

impl Importer {
    #[inline]
    pub(super) fn new(
        import: ImportFunction,
        dtype: DataType,
        item_size: usize,
        order: Order,
    ) -> Self {
        Self { import, dtype, item_size, order }
    }

    #[inline]
    pub fn is_aligned(&self, bytes: &[u8]) -> bool {
        bytes.as_ptr().addr() & (self.item_size - 1) == 0
    }

    /// An array that views `bytes` and keeps `source` alive.
    ///
    /// # Panics
    /// If `source` is read-only, if `bytes` is not inside it, or if its length does not match the
    /// shape.
    #[inline]
    pub fn view<'py>(
        &self,
        py: Python<'py>,
        source: &Source,
        bytes: &[u8],
        shape: &[usize],
    ) -> PyResult<Object<'py>> {
        assert!(source.is_writable() && source.holds(bytes));
        let mut allocation = self.allocate(shape, bytes.len(), 0)?;
        // SAFETY: the header is initialised, and nothing else has it yet.
        let managed = unsafe { &mut allocation.0.as_mut().managed };
        managed.tensor.data = ptr::with_exposed_provenance_mut(bytes.as_ptr().addr());
        managed.context = source.owner().clone_ref(py).into_ptr().cast();
        self.hand_over(py, allocation)
    }

    /// An array that owns a copy of `bytes`. A large copy releases the GIL.
    ///
    /// # Panics
    /// If the length of `bytes` does not match the shape.
    #[inline]
    pub fn copy<'py>(
        &self,
        py: Python<'py>,
        bytes: &[u8],
        shape: &[usize],
    ) -> PyResult<Object<'py>> {
        let allocation = self.allocate(shape, bytes.len(), bytes.len())?;
        // SAFETY: `data` points to the allocation's spare bytes, which nothing else has yet.
        let items = unsafe {
            Destination::new(allocation.0.as_ref().managed.tensor.data.cast(), bytes.len())
        };
        advise_huge_pages(items.addresses().start, bytes.len());
        items.copy_from(py, bytes)?;
        self.hand_over(py, allocation)
    }

    /// Allocates and fills in the managed tensor for an array of `size` bytes. Its `data` points to
    /// `spare` uninitialised bytes at the end of the allocation.
    #[inline(always)]
    fn allocate(&self, shape: &[usize], size: usize, spare: usize) -> PyResult<Allocation> {
        let expected = shape.iter().try_fold(self.item_size, |size, &dim| size.checked_mul(dim));
        assert!(expected == Some(size));
        let (rank, no_memory) =
            (shape.len(), || PyMemoryError::new_err(format!("cannot allocate {spare} bytes")));
        let data_offset = size_of::<Header>() + 2 * rank * size_of::<i64>();
        let layout = Layout::from_size_align(data_offset + spare, align_of::<Header>())
            .map_err(|_| no_memory())?;
        // SAFETY: the layout is not empty, and it has space for the header, the dims and the
        // strides, each of which is written before it is read.
        unsafe {
            let header = NonNull::new(alloc::alloc(layout)).ok_or_else(no_memory)?.cast::<Header>();
            let dims = header.as_ptr().add(1).cast::<i64>();
            for (axis, &dim) in shape.iter().enumerate() {
                dims.add(axis).write(dim as i64);
                dims.add(rank + axis).write(0);
            }
            let tensor = Tensor {
                data: header.as_ptr().byte_add(data_offset).cast(),
                device: abi::HOST,
                rank: rank as i32,
                dtype: self.dtype,
                shape: dims,
                strides: dims.add(rank),
                byte_offset: 0,
            };
            let (version, context) = (abi::VERSION, ptr::null_mut());
            let managed = ManagedTensor { version, context, deleter: delete, flags: 0, tensor };
            header.write(Header { managed, layout });
            self.set_strides(shape, slice::from_raw_parts_mut(dims.add(rank), rank));
            Ok(Allocation(header))
        }
    }

    /// Fills `strides` for a contiguous array of this `shape` whose axes are laid out in
    /// `self.order`. DLPack counts strides in items, not bytes: shape `[2, 3]` in C order gives
    /// `[3, 1]`.
    #[inline(always)]
    fn set_strides(&self, shape: &[usize], strides: &mut [i64]) {
        let mut step = 1_i64;
        let set_next = |(stride, &dim): (&mut i64, &usize)| {
            *stride = step;
            step = step.saturating_mul(dim.max(1) as i64);
        };
        match self.order {
            Order::C => strides.iter_mut().zip(shape).rev().for_each(set_next),
            Order::Fortran => strides.iter_mut().zip(shape).for_each(set_next),
            Order::Permuted(axes) => {
                assert!(axes.has_rank(shape.len()));
                for (stride, step) in strides.iter_mut().zip(axes.strides(1, shape)) {
                    *stride = step as i64;
                }
            }
        }
    }

    #[inline(always)]
    fn hand_over<'py>(&self, py: Python<'py>, allocation: Allocation) -> PyResult<Object<'py>> {
        let (managed, mut array) = (allocation.0.as_ptr().cast(), ptr::null_mut());
        // The library owns the allocation from here on, even if the call fails.
        mem::forget(allocation);
        // SAFETY: the managed tensor describes memory that stays valid until its deleter is called.
        // On success the function gives a new reference.
        unsafe {
            if (self.import)(managed, &raw mut array) != 0 {
                return Err(PyErr::fetch(py));
            }
            Bound::from_owned_ptr_or_err(py, array)
        }
    }
}
