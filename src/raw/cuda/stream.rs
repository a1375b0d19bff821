//! Streams and events. Every call that can block releases the GIL.

use std::ptr;

use pyo3::prelude::*;

use super::api::{self, Address, Api, Handle, Result, call};
use super::context::{Context, Kernel};

/// The size of a thread block of the gather kernel, which works with any.
const THREADS: u32 = 128;
/// The driver clamps this to the highest priority that the device has.
const HIGHEST_PRIORITY: i32 = -100;

/// A stream that someone else owns, or one that lasts as long as the process.
#[pyclass(frozen, module = "treepack._native")]
pub struct Stream {
    pub(super) context: Context,
    #[pyo3(get)]
    pub(super) device: usize,
    #[pyo3(get)]
    pub(super) handle: Handle,
    /// Whether it is in its device's primary context, where the kernel is loaded.
    #[pyo3(get)]
    pub(super) is_primary: bool,
}

impl Stream {
    /// A new stream that has no implicit order with the legacy default stream. Its priority lets a
    /// kernel on it start before the waiting blocks of other streams' kernels.
    pub(super) fn create(primary: Context, device: usize) -> Result<Self> {
        let (mut handle, flags) = (0, api::STREAM_NON_BLOCKING);
        // SAFETY: the pointer is valid for a write.
        primary.enter(|api| unsafe {
            call!(api.cuStreamCreateWithPriority(&raw mut handle, flags, HIGHEST_PRIORITY))
        })?;
        Ok(Self { context: primary, device, handle, is_primary: true })
    }

    /// Runs `work`, which queues copies and kernels on this stream, without the GIL.
    #[inline]
    pub fn queue<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(Queue) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (context, stream) = (self.context, self.handle);
        Ok(py.detach(|| context.enter(|api| work(Queue { api, context, stream })))?)
    }

    /// Whether a range seems to be pinned, by us or by anyone else. Only its first and last bytes
    /// are checked, so CUDA may still refuse to copy it.
    pub fn is_pinned(&self, address: usize, size: usize) -> bool {
        size > 0 && self.context.are_pinned([address, address + size - 1])
    }
}

#[pymethods]
impl Stream {
    /// Whether work on this stream would go into a graph, or would break the capture of one. Ask
    /// this first: most other calls on such a stream invalidate the capture.
    fn is_capturing(&self) -> PyResult<bool> {
        Ok(self.context.enter(|api| {
            let mut capture = api::STREAM_CAPTURE_STATUS_NONE;
            // SAFETY: the pointer is valid for a write.
            match unsafe { call!(api.cuStreamIsCapturing(self.handle, &raw mut capture)) } {
                Err(error) if error.code == api::ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
                result => result.map(|()| capture != api::STREAM_CAPTURE_STATUS_NONE),
            }
        })?)
    }

    /// Whether all the work that was queued has ended.
    fn is_idle(&self) -> PyResult<bool> {
        // SAFETY: the stream is alive.
        Ok(self.context.enter(|api| match unsafe { (api.cuStreamQuery)(self.handle) } {
            api::ERROR_NOT_READY => Ok(false),
            status => api.check("cuStreamQuery", status).map(|()| true),
        })?)
    }

    fn copy(&self, py: Python, to: Address, source: Address, size: usize) -> PyResult<()> {
        self.queue(py, |queue| queue.copy(to, source, size))
    }

    fn launch(
        &self,
        py: Python,
        kernel: &Kernel,
        pieces: u32,
        table: Address,
        buffer: Address,
    ) -> PyResult<()> {
        self.queue(py, |queue| queue.launch(kernel, pieces, table, buffer))
    }

    fn record(&self, py: Python, sleep: bool) -> PyResult<Event> {
        self.queue(py, |queue| queue.record(sleep))
    }

    /// Makes later work on this stream wait for the work that is now queued on `other`.
    fn wait_for(&self, py: Python, other: &Self) -> PyResult<()> {
        other.queue(py, |queue| {
            let event = queue.record(false)?;
            if self.context == other.context {
                return Queue { stream: self.handle, ..queue }.wait_for(&event);
            }
            let (context, stream) = (self.context, self.handle);
            context.enter(|api| Queue { api, context, stream }.wait_for(&event))
        })
    }

    fn wait_for_event(&self, py: Python, event: &Event) -> PyResult<()> {
        self.queue(py, |queue| queue.wait_for(event))
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        // SAFETY: the stream is alive.
        let wait = |api: &Api| unsafe { call!(api.cuStreamSynchronize(self.handle)) };
        Ok(py.detach(|| self.context.enter(wait))?)
    }
}

/// A stream whose context is current.
#[derive(Clone, Copy)]
pub struct Queue {
    api: &'static Api,
    context: Context,
    stream: Handle,
}

impl Queue {
    /// An event after the work that is now queued. Waiting for it spins, unless `sleep`.
    #[inline]
    pub fn record(self, sleep: bool) -> Result<Event> {
        let (api, mut handle) = (self.api, 0);
        let flags = api::EVENT_DISABLE_TIMING | if sleep { api::EVENT_BLOCKING_SYNC } else { 0 };
        // SAFETY: the pointer is valid for a write.
        unsafe { call!(api.cuEventCreate(&raw mut handle, flags)) }?;
        let event = Event { context: self.context, handle };
        // SAFETY: the event is new, and in the stream's context.
        unsafe { call!(api.cuEventRecord(handle, self.stream)) }.map(|()| event)
    }

    fn wait_for(self, event: &Event) -> Result {
        let api = self.api;
        // SAFETY: both are alive, and the event may be of any context.
        unsafe { call!(api.cuStreamWaitEvent(self.stream, event.handle, 0)) }
    }

    /// CUDA infers the direction, because a "device" array can lie in mapped host memory. Neither
    /// range may span two allocations.
    #[inline]
    pub fn copy(self, to: Address, from: Address, size: usize) -> Result {
        let api = self.api;
        // SAFETY: the addresses are trusted, as the module's documentation says.
        unsafe { call!(api.cuMemcpyAsync(to, from, size, self.stream)) }
    }

    /// Runs the gather kernel on the first `pieces` of `table`.
    pub fn launch(
        self,
        kernel: &Kernel,
        pieces: u32,
        mut table: Address,
        mut buffer: Address,
    ) -> Result {
        let (api, mut arguments) = (self.api, [(&raw mut table).cast(), (&raw mut buffer).cast()]);
        let (function, stream, no_extra) = (kernel.function, self.stream, ptr::null_mut());
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the kernel takes two pointers, which the driver copies before it returns.
        unsafe {
            call!(api.cuLaunchKernel(
                function, pieces, 1, 1, THREADS, 1, 1, 0, stream, arguments, no_extra
            ))
        }
    }
}

/// A point in a stream's work. It may be dropped before the stream reaches it.
#[pyclass(frozen, module = "treepack._native")]
pub struct Event {
    context: Context,
    handle: Handle,
}

#[pymethods]
impl Event {
    fn wait(&self, py: Python) -> PyResult<()> {
        // SAFETY: the event is alive.
        let wait = |api: &Api| unsafe { call!(api.cuEventSynchronize(self.handle)) };
        Ok(py.detach(|| self.context.enter(wait))?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // This fails in a forked child, and once the driver has shut down. Nothing is left to free.
        // SAFETY: the event is alive, and is destroyed once.
        let _ = self.context.enter(|api| unsafe { call!(api.cuEventDestroy_v2(self.handle)) });
    }
}
