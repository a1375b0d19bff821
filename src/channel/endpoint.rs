//! The base class of `Channel`. `put` and `get` are defined here, so no Python code runs in them.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use treepack_shm::{self as shm, Descriptor, Error, Settings};

use super::deferred::Deferred;
use super::errors::{self, TreepackError, to_python_error};
use super::peers::{Invitation, Producer};
use super::segment::Segment;
use super::transfer;
use crate::decode::unpack_buffer;
use crate::encode::Plan;
use crate::options::{Keywords, PackOptions, UnpackOptions, signature, with_options};
use crate::raw::{COPIED_BELOW, Object};

enum State {
    Open(Arc<shm::Endpoint>),
    Closed,
    /// The channel could not be opened when the handle was unpickled, for this reason. The error is
    /// raised on use, because raising during unpickling would kill a pool's worker and hang the
    /// pool.
    Unreachable(String),
}

/// A handle on shared memory, which starts out closed.
#[pyclass(frozen, subclass, module = "treepack._native")]
pub struct Endpoint {
    state: Mutex<State>,
    /// The defaults of `allow_pickle` for `put` and for `get`. Nothing in a received frame can turn
    /// on the second.
    pickles: AtomicBool,
    unpickles: AtomicBool,
    deferred: Deferred,
}

impl Endpoint {
    /// The mutex is held only while the thread is attached to the interpreter. Python forks with no
    /// other thread attached, so a child never inherits it locked.
    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn endpoint(&self) -> PyResult<Arc<shm::Endpoint>> {
        match &*self.state() {
            State::Open(endpoint) => Ok(endpoint.clone()),
            State::Closed => Err(to_python_error(Error::Closed)),
            State::Unreachable(why) => Err(TreepackError::new_err(why.clone())),
        }
    }

    /// The endpoint, for a call that receives. An error that ended a batch comes first.
    #[inline]
    pub(super) fn receiver(&self) -> PyResult<Arc<shm::Endpoint>> {
        self.deferred.raise().and_then(|()| self.endpoint())
    }

    fn start(
        &self,
        py: Python,
        open: impl FnOnce() -> shm::Result<shm::Endpoint> + Send,
    ) -> PyResult<()> {
        errors::import(py)?;
        let endpoint = py.detach(open).map_err(to_python_error)?;
        *self.state() = State::Open(Arc::new(endpoint));
        Ok(())
    }

    #[inline]
    pub(super) fn plan<'py>(
        &self,
        tree: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Plan> {
        Plan::build(tree, self.pack_defaults().with(options)?)
    }

    #[inline]
    pub(super) fn pack_defaults<'py>(&self) -> PackOptions<'py> {
        PackOptions { allow_pickle: self.pickles.load(Relaxed), ..PackOptions::default() }
    }

    /// Parses the options of `get`. An unusable `device` fails here, before a message is taken from
    /// the queue and lost.
    #[inline]
    pub(super) fn unpack_options<'py>(
        &self,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<UnpackOptions<'py>> {
        let (trusted, allow_pickle) = (true, self.unpickles.load(Relaxed));
        let options =
            UnpackOptions { trusted, allow_pickle, ..Default::default() }.with(options)?;
        options.check_device()?;
        Ok(options)
    }

    fn run<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&shm::Endpoint) -> shm::Result<T> + Send,
    ) -> PyResult<T> {
        let endpoint = self.endpoint()?;
        py.detach(|| call(&endpoint)).map_err(to_python_error)
    }
}

fn truth(value: &Object) -> PyResult<bool> {
    value.is_truthy()
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(*args, **kwargs)")]
    fn new(_args: &Bound<PyTuple>, _kwargs: Option<&Bound<PyDict>>) -> Self {
        let (pickles, unpickles, deferred) = Default::default();
        Self { state: Mutex::new(State::Closed), pickles, unpickles, deferred }
    }

    /// The defaults of `allow_pickle` for sending and for receiving.
    #[getter(_pickle_defaults)]
    fn pickle_defaults(&self) -> (bool, bool) {
        (self.pickles.load(Relaxed), self.unpickles.load(Relaxed))
    }

    #[setter(_pickle_defaults)]
    fn set_pickle_defaults(&self, allowed: (bool, bool)) {
        self.pickles.store(allowed.0, Relaxed);
        self.unpickles.store(allowed.1, Relaxed);
    }

    #[doc = with_options!(packs signature "put($self, tree, block=True, timeout=None")]
    /// Pack `tree` straight into shared memory and queue it. It is copied on return.
    ///
    /// Waits while the channel is at its capacity, and raises `queue.Full` as `Queue.put` does.
    /// Raises `PackError` for a tree that does not pack, `EOFError` once the stream has ended and
    /// `MemoryError` past `max_bytes`. The other options are those of `pack`, and `allow_pickle`
    /// defaults to the channel's.
    #[pyo3(signature = (tree, block=true, timeout=None, **options), text_signature = None)]
    fn put<'py>(
        slf: &Bound<'py, Self>,
        tree: &Object<'py>,
        #[pyo3(from_py_with = truth)] block: bool,
        timeout: Option<f64>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<()> {
        let (endpoint, timeout) = (slf.get().endpoint()?, transfer::parse_timeout(block, timeout)?);
        let plan = slf.get().plan(tree, options)?;
        transfer::send(slf, &endpoint, &plan, timeout)
    }

    #[doc = with_options!(unpacks("True") signature "get($self, block=True, timeout=None")]
    /// Take the oldest message. Its arrays are writable views into shared memory.
    ///
    /// Waits for one, and raises `queue.Empty` as `Queue.get` does. Raises `ProducerError` or
    /// `PeerDiedError` once for each failure, after the messages from before it, and `EOFError` at
    /// the end of the stream. The other options are those of `unpack`, and `allow_pickle` defaults
    /// to the channel's.
    #[pyo3(signature = (block=true, timeout=None, **options), text_signature = None)]
    fn get<'py>(
        slf: &Bound<'py, Self>,
        #[pyo3(from_py_with = truth)] block: bool,
        timeout: Option<f64>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (endpoint, timeout) = (slf.get().receiver()?, transfer::parse_timeout(block, timeout)?);
        let options = slf.get().unpack_options(options)?;
        let frame = transfer::receive(slf, &endpoint, timeout)?;
        unpack_buffer(&frame.ok_or_else(|| to_python_error(Error::Ended))?, &options)
    }

    /// A list of `first` and the messages that are ready, up to `limit` in all. An error ends the
    /// list, and is raised by the next call, so that no message is lost to it.
    #[pyo3(name = "_add_ready")]
    fn add_ready<'py>(
        slf: &Bound<'py, Self>,
        first: &Object<'py>,
        limit: usize,
        options: &Keywords<'py>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, this) = (slf.py(), slf.get());
        let batch = PyList::new(py, [first])?;
        let mut is_unpacking = false;
        let mut fill = || {
            let (endpoint, options) = (this.endpoint()?, this.unpack_options(Some(options))?);
            while batch.len() < limit
                && let Some(frame) = transfer::receive_ready(slf, &endpoint)?
            {
                is_unpacking = true;
                batch.append(unpack_buffer(&frame, &options)?)?;
                is_unpacking = false;
            }
            PyResult::Ok(())
        };
        match fill() {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                this.deferred.keep(error, is_unpacking);
            }
            outcome => outcome?,
        }
        Ok(batch)
    }

    /// Like `get`, but returns the frame without unpacking it.
    #[pyo3(name = "_get_frame")]
    fn get_frame<'py>(slf: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Object<'py>> {
        let (endpoint, timeout) = (slf.get().endpoint()?, transfer::parse_timeout(true, timeout)?);
        transfer::receive(slf, &endpoint, timeout)?.ok_or_else(|| to_python_error(Error::Ended))
    }

    fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Object<'py>>> {
        let frame = transfer::receive(slf, &*slf.get().receiver()?, None)?;
        frame.map(|frame| unpack_buffer(&frame, &slf.get().unpack_options(None)?)).transpose()
    }

    /// The number of messages that are queued, with a bad one that ended a `get_many`.
    fn qsize(&self, py: Python) -> PyResult<u64> {
        Ok(self.run(py, shm::Endpoint::queued)? + self.deferred.messages())
    }

    /// End the stream for every process. Queued messages can still be received.
    fn shutdown(&self, py: Python) -> PyResult<()> {
        self.run(py, shm::Endpoint::shut_down)
    }

    #[pyo3(name = "_create")]
    fn create(
        &self,
        py: Python,
        path: Option<PathBuf>,
        settings: (Option<u64>, Option<u64>, Option<u64>, bool),
        broadcast: (bool, Option<u64>),
        defaults: (u64, u64),
    ) -> PyResult<()> {
        let (capacity, max_bytes, producers, pinned) = settings;
        let (is_broadcast, subscribers) = broadcast;
        let settings =
            Settings { capacity, max_bytes, producers, pinned, is_broadcast, subscribers };
        self.start(py, move || match path {
            Some(path) => shm::Endpoint::open(&path, settings, defaults),
            None => shm::Endpoint::create(settings, defaults),
        })
    }

    #[pyo3(name = "_subscribe")]
    fn subscribe(&self, py: Python, broadcast: &Self, latest: bool) -> PyResult<()> {
        let endpoint = broadcast.endpoint()?;
        self.set_pickle_defaults(broadcast.pickle_defaults());
        self.start(py, || endpoint.subscribe(latest))
    }

    #[pyo3(name = "_check")]
    fn check(&self, py: Python) -> PyResult<()> {
        self.deferred.raise()?;
        self.run(py, shm::Endpoint::check)
    }

    /// Opens channel `id` through `segment`. Without one, this process must have it open already.
    #[pyo3(name = "_attach")]
    fn attach(
        &self,
        py: Python,
        id: u64,
        segment: Option<&Segment>,
        path: Option<PathBuf>,
    ) -> PyResult<()> {
        self.start(py, || match segment {
            Some(segment) => shm::Endpoint::attach(segment.0.file(), id, path),
            None => shm::Endpoint::find(id),
        })
    }

    #[pyo3(name = "_mark_unreachable")]
    fn mark_unreachable(&self, why: String) {
        *self.state() = State::Unreachable(why);
    }

    #[pyo3(name = "_address")]
    fn address(&self) -> PyResult<(u64, Descriptor, Option<PathBuf>)> {
        let endpoint = self.endpoint()?;
        Ok((endpoint.id(), endpoint.descriptor(), endpoint.name().map(Into::into)))
    }

    #[pyo3(name = "_invite")]
    fn invite(&self, py: Python) -> PyResult<Invitation> {
        self.run(py, shm::Endpoint::invite).map(Invitation)
    }

    #[pyo3(name = "_accept_invitation")]
    fn accept_invitation(&self, invitation: Option<u32>) -> PyResult<()> {
        self.endpoint()?.accept_invitation(invitation).map_err(to_python_error)
    }

    #[pyo3(name = "_report")]
    fn report(&self, py: Python, failure: &str) {
        if let Ok(endpoint) = self.endpoint() {
            py.detach(|| endpoint.report(failure));
        }
    }

    #[pyo3(name = "_begin_producing")]
    fn begin_producing(&self) -> PyResult<Producer> {
        let producer = shm::Producer::begin(self.endpoint()?).map_err(to_python_error)?;
        Ok(Producer::new(producer))
    }

    /// Packs `tree` into a block outside the queue, and returns the arguments for `redeem`. A short
    /// frame takes no block, and is returned as bytes instead.
    #[pyo3(name = "_park", signature = (tree, **options))]
    fn park<'py>(
        slf: &Bound<'py, Self>,
        tree: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, endpoint) = (slf.py(), slf.get().endpoint()?);
        let plan = slf.get().plan(tree, options)?;
        if plan.size() < COPIED_BELOW {
            return plan.to_bytes(py);
        }
        let draft = transfer::write(slf, &endpoint, &plan, None, &mut None)?;
        let ticket = py.detach(|| draft.park()).map_err(to_python_error)?;
        Ok((endpoint.id(), ticket.index, ticket.stamp).into_pyobject(py)?.into_any())
    }

    #[pyo3(name = "_discard_orphans")]
    fn discard_orphans(&self, py: Python) -> PyResult<usize> {
        self.run(py, shm::Endpoint::discard_orphans)
    }

    #[pyo3(name = "_usage")]
    fn usage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (usage, figures) = (self.run(py, shm::Endpoint::usage)?, PyDict::new(py));
        figures.set_item("committed", usage.committed)?;
        figures.set_item("idle", usage.idle)?;
        figures.set_item("in_use", usage.blocks_in_use)?;
        figures.set_item("queued", usage.queued)?;
        figures.set_item("peers", usage.peers)?;
        Ok(figures)
    }

    #[pyo3(name = "_close")]
    fn close(&self, py: Python, failure: Option<&str>, is_unwinding: bool) {
        let state = std::mem::replace(&mut *self.state(), State::Closed);
        if let State::Open(endpoint) = state {
            py.detach(move || match failure {
                Some(text) => endpoint.abandon(text),
                None if is_unwinding => endpoint.close_while_unwinding(),
                None => endpoint.close(),
            });
        }
    }
}
