//! The driver's functions and constants, as `cuda.h` declares them, and its errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

use super::library::SharedLibrary;
use crate::callbacks;

/// `CUresult`.
pub type Status = c_int;
/// A `CUcontext`, `CUstream`, `CUevent`, `CUmodule` or `CUfunction`. Each is an opaque pointer.
pub type Handle = usize;
/// `CUdeviceptr`, which has 64 bits on every target that treepack compiles for.
pub type Address = usize;
/// `CUdevice`.
pub type DeviceId = c_int;

pub const SUCCESS: Status = 0;
pub const ERROR_NOT_INITIALIZED: Status = 3;
pub const ERROR_INVALID_DEVICE: Status = 101;
pub const ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND: Status = 302;
pub const ERROR_SHARED_OBJECT_INIT_FAILED: Status = 303;
pub const ERROR_NOT_READY: Status = 600;
pub const ERROR_STREAM_CAPTURE_IMPLICIT: Status = 906;

pub const EVENT_BLOCKING_SYNC: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const MEMORYTYPE_HOST: c_uint = 1;
pub const POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const STREAM_CAPTURE_STATUS_NONE: c_int = 0;
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// The highest of the handles that stand for a default stream of the current context.
pub const STREAM_PER_THREAD: Handle = 2;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[expect(non_snake_case, reason = "they are the driver's names")]
        pub struct Api {
            $(pub $name: unsafe extern "system" fn($($argument: $type),*) -> Status,)*
        }

        impl Api {
            fn resolve(library: &SharedLibrary) -> Result<Self> {
                Ok(Self { $($name: {
                    type Function = unsafe extern "system" fn($($type),*) -> Status;
                    let symbol = find(library, concat!(stringify!($name), "\0"))?;
                    // SAFETY: the driver never changes the signature of an exported name.
                    unsafe { std::mem::transmute::<NonNull<c_void>, Function>(symbol) }
                },)* })
            }
        }
    };
}

// Every driver since CUDA 10.1 has these. A name without `_ptsz` takes stream 0 for the legacy
// default stream, as torch and CuPy do.
functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorName(error: Status, name: *mut *const c_char);
    fn cuGetErrorString(error: Status, text: *mut *const c_char);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut DeviceId, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: DeviceId);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: DeviceId);
    fn cuDevicePrimaryCtxGetState(device: DeviceId, flags: *mut c_uint, active: *mut c_int);
    fn cuCtxGetCurrent(context: *mut Handle);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuCtxGetDevice(device: *mut DeviceId);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    fn cuStreamCreateWithPriority(stream: *mut Handle, flags: c_uint, priority: c_int);
    fn cuStreamGetCtx(stream: Handle, context: *mut Handle);
    fn cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    fn cuStreamQuery(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    fn cuEventCreate(event: *mut Handle, flags: c_uint);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventSynchronize(event: Handle);
    fn cuEventDestroy_v2(event: Handle);
    fn cuMemcpyAsync(to: Address, from: Address, size: usize, stream: Handle);
    fn cuMemHostRegister_v2(first: *mut c_void, size: usize, flags: c_uint);
    fn cuMemHostUnregister(first: *mut c_void);
    fn cuMemAlloc_v2(address: *mut Address, size: usize);
    fn cuMemFree_v2(address: Address);
    fn cuPointerGetAttributes(
        count: c_uint, attributes: *mut c_int, values: *mut *mut c_void, address: Address
    );
    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: Handle,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

fn find(library: &SharedLibrary, name: &str) -> Result<NonNull<c_void>> {
    let symbol = CStr::from_bytes_with_nul(name.as_bytes()).ok();
    symbol.and_then(|symbol| library.symbol(symbol)).ok_or_else(|| {
        let message = format!("the driver has no {}", name.trim_end_matches('\0'));
        Error { code: ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND, message }
    })
}

/// Calls a function of the driver, and turns its status into a [`Result`].
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}
pub(super) use call;

#[derive(Clone)]
pub struct Error {
    pub code: Status,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        Python::attach(|py| callbacks::driver_error(py, &error.message, error.code))
            .unwrap_or_else(|failure| failure)
    }
}

/// Set in a child that was forked after CUDA started. Its handles are those of the parent, and the
/// driver's locks may be held by threads that it does not have.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

impl Api {
    /// Loads the driver if need be. This does not start CUDA.
    #[inline]
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Api>> = OnceLock::new();
        if IS_FORKED.load(Relaxed) {
            let message = "this process was forked after using CUDA".into();
            return Err(Error { code: ERROR_NOT_INITIALIZED, message });
        }
        // Load outside `get_or_init`, whose lock a forked child could inherit.
        let loaded = LOADED.get().unwrap_or_else(|| {
            let loaded = SharedLibrary::open_driver()
                .map_err(|message| Error { code: ERROR_SHARED_OBJECT_INIT_FAILED, message })
                .and_then(|library| Self::resolve(&library));
            LOADED.get_or_init(|| loaded)
        });
        loaded.as_ref().map_err(Error::clone)
    }

    /// Makes [`Api::get`] fail in any child that is forked from now on.
    pub fn refuse_forks() {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                IS_FORKED.store(true, Relaxed);
            }
            // SAFETY: the handler only stores to an atomic, and this module is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }

    #[inline]
    pub fn check(&self, function: &str, status: Status) -> Result {
        if status == SUCCESS { Ok(()) } else { Err(self.error(function, status)) }
    }

    #[cold]
    fn error(&self, function: &str, code: Status) -> Error {
        let [name, text] = [self.cuGetErrorName, self.cuGetErrorString].map(|describe| {
            let mut text = ptr::null();
            // SAFETY: the driver gives a static C string, or null for a code that it does not know.
            unsafe {
                (describe(code, &raw mut text) == SUCCESS && !text.is_null())
                    .then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        let message = match name.zip(text) {
            Some((name, text)) => format!("{function} failed with {name}: {text}"),
            None => format!("{function} failed with CUDA error {code}"),
        };
        Error { code, message }
    }
}
