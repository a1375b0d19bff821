//! Sending and receiving for an event loop, which does the sleeping.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::os::fd::{AsRawFd, RawFd};
use treepack_shm::{self as shm, Direction, Wait};

use super::endpoint::Endpoint;
use super::errors::raise;
use super::transfer;
use crate::decode::unpack_buffer;
use crate::encode::Plan;
use crate::options::Keywords;
use crate::raw::Object;

/// What an event loop is woken through.
#[pyclass(frozen, module = "treepack._native")]
pub struct Bell(shm::Bell);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(shm::Bell::new()?))
    }

    fn fileno(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn quiet(&self) {
        self.0.quiet();
    }
}

/// One `aput` or `aget`. Each try at it happens whole or not at all.
#[pyclass(module = "treepack._native")]
pub struct Attempt {
    handle: Py<Endpoint>,
    wait: Wait,
    work: Work,
}

enum Work {
    Send(Box<Plan>),
    Receive(Option<Py<PyDict>>),
}

#[pymethods]
impl Attempt {
    #[staticmethod]
    fn to_send<'py>(
        handle: Bound<'py, Endpoint>,
        tree: &Object<'py>,
        timeout: Option<f64>,
        options: &Keywords<'py>,
    ) -> PyResult<Self> {
        let timeout = transfer::patience(true, timeout)?;
        let work = Work::Send(Box::new(handle.get().plan(tree, Some(options))?));
        Ok(Self { handle: handle.unbind(), wait: Wait::polled(timeout), work })
    }

    #[staticmethod]
    fn to_receive(handle: Py<Endpoint>, timeout: Option<f64>, options: Keywords) -> PyResult<Self> {
        let wait = Wait::polled(transfer::patience(true, timeout)?);
        Ok(Self {
            handle,
            wait,
            work: Work::Receive((!options.is_empty()).then(|| options.unbind())),
        })
    }

    /// The result, or the attempt itself if the channel is not ready.
    fn run<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let (py, mut this) = (slf.py(), slf.try_borrow_mut()?);
        let Self { handle, wait, work } = &mut *this;
        let (handle, endpoint) = (handle.bind(py), handle.get().endpoint()?);
        let result = match work {
            Work::Send(plan) => {
                send(handle, &endpoint, plan, wait)?.then(|| py.None().into_bound(py))
            }
            Work::Receive(options) => {
                let options = handle.get().usable(options.as_ref().map(|it| it.bind(py)))?;
                let lease = match endpoint.receive_now() {
                    Ok(None) => py.detach(|| endpoint.receive(wait)),
                    now => now,
                };
                let frame = lease.map_err(raise)?.map(|it| transfer::frame_of(handle, it));
                frame.map(|frame| unpack_buffer(&frame?, &options)).transpose()?
            }
        };
        Ok(result.unwrap_or_else(|| slf.clone().into_any()))
    }

    /// In seconds.
    fn time_left(&self) -> Option<f64> {
        self.wait.time_left().map(|left| left.as_secs_f64())
    }

    fn ring_when_ready(&self, bell: &Bell) -> PyResult<()> {
        self.handle.get().endpoint().map(|it| it.ring_when_ready(self.direction(), &bell.0))
    }

    fn is_yet_to_ring(&self, bell: &Bell) -> bool {
        self.handle.get().endpoint().is_ok_and(|it| it.is_yet_to_ring(self.direction(), &bell.0))
    }
}

impl Attempt {
    fn direction(&self) -> Direction {
        if let Work::Send(_) = self.work { Direction::Send } else { Direction::Receive }
    }
}

fn send(handle: &Object, endpoint: &shm::Endpoint, plan: &Plan, wait: &mut Wait) -> PyResult<bool> {
    let draft = match endpoint.reserve_now(plan.size()) {
        Ok(None) => handle.py().detach(|| endpoint.reserve(plan.size(), wait)),
        now => now,
    };
    let Some(mut draft) = draft.map_err(raise)? else { return Ok(false) };
    transfer::fill(handle, plan, &mut draft)?;
    Ok(draft.publish(wait).map_err(raise)?.is_some())
}
