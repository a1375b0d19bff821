//! A received message, as a Python buffer.

use std::cell::Cell;
use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use treepack_shm::Lease;

/// A shorter message is copied out of shared memory, so that scraps which are kept hold no block.
pub const COPIED_BELOW: usize = 4096;
/// From about this size malloc leaves its fast path, so one allocation is kept for the next copy.
const RECYCLED_FROM: usize = 1024;

/// Units that are aligned for any dtype.
type Scrap = Vec<u128>;

thread_local! {
    static SPARE: Cell<Scrap> = const { Cell::new(Vec::new()) };
}

/// A writable message. Its memory is reused once nothing refers to this.
#[pyclass(frozen, module = "treepack._native")]
pub struct Block {
    pub(super) address: usize,
    pub(super) size: usize,
    keeper: Keeper,
}

enum Keeper {
    Shared(#[expect(dead_code, reason = "held for its drop")] Lease),
    Copied(Scrap),
}

impl From<Lease> for Block {
    #[inline]
    fn from(lease: Lease) -> Self {
        let (first, size): (NonNull<u8>, _) = (lease.as_ptr().cast(), lease.as_ptr().len());
        if size >= COPIED_BELOW {
            return Self {
                address: first.as_ptr().expose_provenance(),
                size,
                keeper: Keeper::Shared(lease),
            };
        }
        let mut scrap = if size >= RECYCLED_FROM { SPARE.take() } else { Scrap::new() };
        scrap.reserve_exact(size.div_ceil(size_of::<u128>()));
        let copy = scrap.as_mut_ptr().cast::<u8>();
        // SAFETY: the lease covers `size` bytes, and the scrap has room for them.
        unsafe { copy.copy_from_nonoverlapping(first.as_ptr(), size) };
        Self { address: copy.expose_provenance(), size, keeper: Keeper::Copied(scrap) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Keeper::Copied(scrap) = &mut self.keeper
            && self.size >= RECYCLED_FROM
        {
            let _ = SPARE.try_with(|spare| spare.set(std::mem::take(scrap)));
        }
    }
}

#[pymethods]
impl Block {
    unsafe fn __getbuffer__(
        slf: &Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { address, size, .. } = *slf.get();
        let first = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python passes a view to fill, which will hold `slf` and so the bytes. A message
        // has one recipient, which may write to it.
        let status =
            unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), first, size as isize, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(slf.py())) }
    }
}

/// A descriptor of our own for the file that `descriptor` has open.
pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    if descriptor < 0 {
        return Err(rustix::io::Errno::BADF.into());
    }
    // SAFETY: it is borrowed for one call, which fails cleanly if it is not open.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}
