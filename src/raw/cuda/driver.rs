//! Starting the driver, and what is kept for each device.
//!
//! The array libraries use each device's *primary* context, so treepack does too. A context takes
//! hundreds of megabytes of the device's memory, and is made only for a device that is used.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use pyo3::prelude::*;

use super::api::{self, Api, DeviceId, Error, Handle, Result, call};
use super::context::{Context, DeviceMemory, Kernel};
use super::stream::Stream;

struct Device {
    id: DeviceId,
    primary: OnceLock<Context>,
}

impl Device {
    /// This fails until someone has started CUDA.
    fn all(api: &Api) -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(api.cuDeviceGetCount(&raw mut count)) }?;
        let device = |ordinal| {
            let mut id = 0;
            // SAFETY: the pointer is valid for a write.
            unsafe { call!(api.cuDeviceGet(&raw mut id, ordinal)) }?;
            Ok(Self { id, primary: OnceLock::new() })
        };
        (0..count).map(device).collect()
    }

    #[inline]
    fn context(&self, py: Python) -> Result<Context> {
        get_or_make(py, &self.primary, || {
            let (api, mut context) = (Api::get()?, 0);
            // SAFETY: the pointer is valid for a write.
            unsafe { call!(api.cuDevicePrimaryCtxRetain(&raw mut context, self.id)) }?;
            Ok(Context(context))
        })
        .copied()
    }

    fn is_in_use(&self, api: &Api) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are valid for a write.
        let status =
            unsafe { (api.cuDevicePrimaryCtxGetState)(self.id, &raw mut flags, &raw mut active) };
        status == api::SUCCESS && active != 0
    }
}

/// The content of `cell`, which `make` provides without the GIL. No lock is held meanwhile, so two
/// threads may both make it.
#[inline]
fn get_or_make<'a, T: Send>(
    py: Python,
    cell: &'a OnceLock<T>,
    make: impl FnOnce() -> Result<T> + Send,
) -> Result<&'a T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => py.detach(make).map(|value| cell.get_or_init(|| value)),
    }
}

/// Starts CUDA, if that has not been done. Raises `DriverError` if it cannot be used.
#[pyfunction]
pub fn cuda_driver(py: Python) -> PyResult<Driver> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    let api = Api::get()?;
    let devices = get_or_make(py, &DEVICES, || {
        // SAFETY: this has no preconditions.
        unsafe { call!(api.cuInit(0)) }?;
        Device::all(api).inspect(|_| Api::refuse_forks())
    })?;
    Ok(Driver { devices })
}

/// The devices on which this process has a primary context, or None if there is no driver to ask.
/// This never starts CUDA.
#[pyfunction]
pub fn cuda_devices_in_use() -> Option<Vec<usize>> {
    let api = Api::get().ok()?;
    let devices = Device::all(api).unwrap_or_default();
    Some((0..devices.len()).filter(|&ordinal| devices[ordinal].is_in_use(api)).collect())
}

/// The driver, once it has started. Each method takes a device by its number, as in "cuda:1".
#[pyclass(frozen, module = "treepack._native")]
pub struct Driver {
    devices: &'static [Device],
}

impl Driver {
    #[inline]
    fn device(&self, ordinal: usize) -> Result<&Device> {
        self.devices.get(ordinal).ok_or_else(|| Error {
            code: api::ERROR_INVALID_DEVICE,
            message: format!("there is no device cuda:{ordinal}"),
        })
    }

    fn ordinal_of(&self, context: Option<Context>) -> Result<Option<usize>> {
        let id = context.map(Context::device).transpose()?;
        Ok(self.devices.iter().position(|device| Some(device.id) == id))
    }
}

/// `None` for a default stream, which belongs to whichever context is current.
#[inline]
fn context_of_stream(stream: Handle) -> Result<Option<Context>> {
    if stream <= api::STREAM_PER_THREAD {
        return Ok(None);
    }
    let (api, mut context) = (Api::get()?, 0);
    // SAFETY: the handle is trusted, and the pointer is valid for a write.
    unsafe { call!(api.cuStreamGetCtx(stream, &raw mut context)) }?;
    Ok(Some(Context(context)))
}

#[pymethods]
impl Driver {
    /// The newest version of CUDA that the driver supports, such as 12040 for 12.4.
    #[staticmethod]
    fn version() -> PyResult<i32> {
        let (api, mut version) = (Api::get()?, 0);
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(api.cuDriverGetVersion(&raw mut version)) }?;
        Ok(version)
    }

    fn count_devices(&self) -> usize {
        self.devices.len()
    }

    fn name(&self, device: usize) -> PyResult<String> {
        let (api, id, mut name) = (Api::get()?, self.device(device)?.id, [0_u8; 256]);
        // SAFETY: the buffer is larger than the driver is told, so a null byte stays at its end.
        unsafe { call!(api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, id)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The device of the thread's context, or None if the thread has no context.
    fn current_device(&self) -> PyResult<Option<usize>> {
        Ok(self.ordinal_of(Context::current(Api::get()?)?)?)
    }

    /// None for a default stream, which stands for any device.
    fn device_of_stream(&self, handle: Handle) -> PyResult<Option<usize>> {
        Ok(self.ordinal_of(context_of_stream(handle)?)?)
    }

    /// Someone else's stream. A default stream is taken to be that of `device`.
    fn stream(&self, py: Python, device: usize, handle: Handle) -> PyResult<Stream> {
        let primary = self.device(device)?.context(py)?;
        let context = match context_of_stream(handle)? {
            Some(context) => context,
            // As in CUDA's runtime, a context that the program made itself takes precedence.
            None => match Context::current(Api::get()?)? {
                Some(own) if own != primary && self.ordinal_of(Some(own))? == Some(device) => own,
                _ => primary,
            },
        };
        Ok(Stream { context, device, handle, is_primary: context == primary })
    }

    /// A new stream, which is never destroyed.
    fn create_stream(&self, py: Python, device: usize) -> PyResult<Stream> {
        let primary = self.device(device)?.context(py)?;
        Ok(py.detach(|| Stream::create(primary, device))?)
    }

    /// The memory must stay mapped until it is unpinned.
    fn pin(&self, py: Python, device: usize, address: usize, size: usize) -> PyResult<()> {
        let context = self.device(device)?.context(py)?;
        Ok(py.detach(|| context.pin(address, size))?)
    }

    fn unpin(&self, py: Python, device: usize, address: usize) -> PyResult<()> {
        let context = self.device(device)?.context(py)?;
        Ok(py.detach(|| context.unpin(address))?)
    }

    /// Compiles the PTX of the gather kernel for `device`.
    fn load_kernel(&self, py: Python, device: usize, ptx: &[u8]) -> PyResult<Kernel> {
        let (context, ptx) = (self.device(device)?.context(py)?, CString::new(ptx)?);
        Ok(py.detach(|| context.load_kernel(&ptx, c"gather"))?)
    }

    fn allocate(&self, py: Python, device: usize, size: usize) -> PyResult<DeviceMemory> {
        let context = self.device(device)?.context(py)?;
        Ok(py.detach(|| context.allocate(size))?)
    }
}
