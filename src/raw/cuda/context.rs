//! A CUDA context, and what is made in one: kernels, device memory and pinned host memory.

use std::ffi::{CStr, c_uint};
use std::ptr;

use pyo3::prelude::*;

use super::api::{self, Address, Api, DeviceId, Handle, Result, call};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(pub(super) Handle);

impl Context {
    /// The calling thread's context, if it has one.
    #[inline]
    pub(super) fn current(api: &Api) -> Result<Option<Self>> {
        let mut context = 0;
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(api.cuCtxGetCurrent(&raw mut context)) }?;
        Ok((context != 0).then_some(Self(context)))
    }

    /// Runs `work` with this context current, and then leaves the thread as it was.
    ///
    /// While any thread captures a graph, CUDA by default fails a wait or an allocation on every
    /// thread, and the capture with it. Our calls are never part of a graph, so they opt out.
    #[inline]
    pub(super) fn enter<T>(self, work: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        let api = Api::get()?;
        let is_other = Self::current(api)? != Some(self);
        let (mut mode, mut popped) = (api::STREAM_CAPTURE_MODE_RELAXED, 0);
        if is_other {
            // SAFETY: the handle came from the driver.
            unsafe { call!(api.cuCtxPushCurrent_v2(self.0)) }?;
        }
        // SAFETY: the pointer is valid for a read and a write.
        let mut exchange =
            || unsafe { call!(api.cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
        let result = exchange().and_then(|()| {
            let result = work(api);
            let restored = exchange();
            result.and_then(|value| restored.map(|()| value))
        });
        // SAFETY: the pointer is valid for a write.
        let left = is_other.then(|| unsafe { call!(api.cuCtxPopCurrent_v2(&raw mut popped)) });
        result.and_then(|value| left.transpose().map(|_| value))
    }

    pub(super) fn device(self) -> Result<DeviceId> {
        let mut device = 0;
        // SAFETY: the pointer is valid for a write.
        self.enter(|api| unsafe { call!(api.cuCtxGetDevice(&raw mut device)) })?;
        Ok(device)
    }

    /// Pins host memory, for every context.
    pub(super) fn pin(self, address: usize, size: usize) -> Result {
        let (first, flags) =
            (ptr::with_exposed_provenance_mut(address), api::MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the driver checks that the range is mapped, and does not change its content.
        self.enter(|api| unsafe { call!(api.cuMemHostRegister_v2(first, size, flags)) })
    }

    pub(super) fn unpin(self, address: usize) -> Result {
        let first = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the driver checks that a pinned range starts here.
        self.enter(|api| unsafe { call!(api.cuMemHostUnregister(first)) })
    }

    /// Whether the byte at each of `addresses` is in pinned host memory. Drivers differ in whether
    /// an address that they do not know is an error, so any error counts as false.
    pub(super) fn are_pinned(self, addresses: [usize; 2]) -> bool {
        let is_pinned = |api: &Api, address| {
            let (mut attribute, mut kind): (_, c_uint) = (api::POINTER_ATTRIBUTE_MEMORY_TYPE, 0);
            let mut value = (&raw mut kind).cast();
            // SAFETY: one attribute is asked for, and its value is an unsigned int.
            let status = unsafe {
                (api.cuPointerGetAttributes)(1, &raw mut attribute, &raw mut value, address)
            };
            status == api::SUCCESS && kind == api::MEMORYTYPE_HOST
        };
        self.enter(|api| Ok(addresses.iter().all(|&address| is_pinned(api, address))))
            .unwrap_or(false)
    }

    /// Has the driver compile `ptx`, and finds the function `name` in it.
    pub(super) fn load_kernel(self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        let (mut module, mut function) = (0, 0);
        // SAFETY: both texts end with a null byte, and the other pointers are valid for a write.
        self.enter(|api| unsafe {
            call!(api.cuModuleLoadData(&raw mut module, ptx.as_ptr().cast()))?;
            call!(api.cuModuleGetFunction(&raw mut function, module, name.as_ptr()))
        })?;
        Ok(Kernel { function })
    }

    pub(super) fn allocate(self, size: usize) -> Result<DeviceMemory> {
        let mut address = 0;
        // SAFETY: the pointer is valid for a write.
        self.enter(|api| unsafe { call!(api.cuMemAlloc_v2(&raw mut address, size)) })?;
        Ok(DeviceMemory { context: self, address })
    }
}

/// The gather kernel, loaded in one device's primary context. It is never unloaded.
#[pyclass(frozen, module = "treepack._native")]
pub struct Kernel {
    pub(super) function: Handle,
}

/// Device memory that belongs to no array library. Freeing it can wait for the whole device.
#[pyclass(frozen, module = "treepack._native")]
pub struct DeviceMemory {
    context: Context,
    #[pyo3(get)]
    address: Address,
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the driver allocated this address, and it is freed once.
        let _ = self.context.enter(|api| unsafe { call!(api.cuMemFree_v2(self.address)) });
    }
}
