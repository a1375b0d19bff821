//! A lock that lets one writer at a time use a stream, across both threads and processes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread, ThreadId};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::raw::{self, FileLock, Object};

/// A thread that waits for the lock wakes this often, to run signal handlers.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// What identifies a stream among this process's threads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    /// The device and inode of a regular file, which may be open more than once.
    File((u64, u64)),
    Descriptor(isize),
    /// The address of a Python object that has no descriptor.
    Object(usize),
}

struct Holder {
    stream: Stream,
    /// The holder's process id. A forked child inherits its parent's entries, and drops them.
    process: u32,
    thread: ThreadId,
    waiting: Vec<Thread>,
}

/// The mutex is held only while attached to the interpreter and running no Python code, so a
/// forked child never inherits it locked.
fn holders() -> MutexGuard<'static, Vec<Holder>> {
    static HOLDERS: Mutex<Vec<Holder>> = Mutex::new(Vec::new());
    HOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct ThreadLock(Stream);

impl ThreadLock {
    fn take(py: Python, stream: Stream) -> PyResult<Self> {
        let current = thread::current();
        loop {
            let (mut holders, process) = (holders(), std::process::id());
            holders.retain(|holder| holder.process == process);
            let Some(holder) = holders.iter_mut().find(|holder| holder.stream == stream) else {
                holders.push(Holder { stream, process, thread: current.id(), waiting: Vec::new() });
                return Ok(Self(stream));
            };
            if holder.thread == current.id() {
                return Err(PyRuntimeError::new_err(
                    "a write was started, as by a signal handler, in the middle of this thread's \
                     write to the same place",
                ));
            }
            if holder.waiting.iter().all(|thread| thread.id() != current.id()) {
                holder.waiting.push(current.clone());
            }
            drop(holders);
            py.detach(|| thread::park_timeout(SIGNAL_CHECK_INTERVAL));
            py.check_signals()?;
        }
    }
}

impl Drop for ThreadLock {
    fn drop(&mut self) {
        let (mut holders, thread) = (holders(), thread::current().id());
        let is_own = |holder: &mut Holder| holder.stream == self.0 && holder.thread == thread;
        for holder in holders.extract_if(.., is_own) {
            holder.waiting.iter().for_each(Thread::unpark);
        }
    }
}

/// Calls `write` while holding the lock of `file`.
///
/// If `descriptor` is given (on Windows, a handle), this also takes a lock between processes.
/// `write` gets one argument: whether other processes are locked out. `many_writes` says that
/// `write` will make more than one system call. This is in Rust so that a Ctrl-C cannot leave a
/// lock held.
#[pyfunction]
pub fn with_stream_lock<'py>(
    file: &Object<'py>,
    descriptor: Option<isize>,
    many_writes: bool,
    write: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = file.py();
    let stream = descriptor.map_or(Stream::Object(file.as_ptr().addr()), |descriptor| {
        raw::file_id(descriptor).map_or(Stream::Descriptor(descriptor), Stream::File)
    });
    let _thread_lock = ThreadLock::take(py, stream)?;
    let file_lock = descriptor.map(|descriptor| FileLock::take(py, descriptor, many_writes));
    let file_lock = file_lock.transpose()?.flatten();
    write.call1((file_lock.as_ref().is_some_and(FileLock::excludes_others),))
}
