//! One writer at a time on a stream, among threads and among processes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread, ThreadId};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::raw::{self, FileLock, Object};

/// How long a waiting thread goes without running signal handlers.
const POLL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    File((u64, u64)),
    Descriptor(isize),
    Object(usize),
}

struct Holder {
    stream: Stream,
    /// A forked child inherits the holders of its parent, which hold nothing there.
    process: u32,
    thread: ThreadId,
    waiting: Vec<Thread>,
}

/// Locked only while attached and running no Python code, so no fork finds it locked.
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
            py.detach(|| thread::park_timeout(POLL));
            py.check_signals()?;
        }
    }
}

impl Drop for ThreadLock {
    fn drop(&mut self) {
        let (mut holders, thread) = (holders(), thread::current().id());
        for holder in holders.extract_if(.., |it| it.stream == self.0 && it.thread == thread) {
            holder.waiting.iter().for_each(Thread::unpark);
        }
    }
}

/// Calls `write` while no other such call runs for `file`, whose descriptor (on Windows, its handle)
/// may be given. `write` is told whether that holds for other processes too. This is native so that
/// no interrupt can leave a lock held.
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
    let _threads = ThreadLock::take(py, stream)?;
    let processes = descriptor.map(|it| FileLock::take(py, it, many_writes)).transpose()?.flatten();
    write.call1((processes.as_ref().is_some_and(FileLock::is_awaited),))
}
