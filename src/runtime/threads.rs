//! Parallel work on threads that end with the call. A thread pool would hang after `fork`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use pyo3::prelude::*;
use treepack_format::grow;

use super::interrupts::INTERVAL;
use crate::errors::out_of_memory;
use crate::raw::check_headroom;

/// More threads than this only compete for the same memory channels.
const MAX_THREADS: usize = 8;
/// Memory that must be free for each new thread. libc aborts if it cannot allocate a thread's local
/// storage.
const MEMORY_PER_THREAD: usize = 4 << 20;

/// Runs `work` on each job without the GIL, and returns the results in order. The threads are
/// joined periodically, so that signal handlers can run.
pub fn in_parallel<J: Send, R: Send>(
    py: Python,
    jobs: impl IntoIterator<Item = J>,
    work: impl Fn(J) -> PyResult<R> + Sync,
) -> PyResult<Vec<R>> {
    let jobs = grow::collect(jobs).map_err(out_of_memory)?;
    let mut results = grow::collect(jobs.iter().map(|_| None)).map_err(out_of_memory)?;
    let mut pending = jobs.into_iter().zip(&mut results);
    while pending.len() > 0 {
        let (helpers, started) = (cores().min(pending.len()) - 1, Instant::now());
        let (queue, failure) = (Mutex::new(&mut pending), Mutex::new(None));
        let drain = || {
            while let Some((job, result)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                match work(job) {
                    Ok(done) => *result = Some(done),
                    Err(error) => {
                        return drop(failure.lock().map(|mut first| first.replace(error)));
                    }
                }
                if started.elapsed() > 2 * INTERVAL {
                    return;
                }
            }
        };
        py.detach(|| {
            thread::scope(|scope| {
                if helpers > 0 && check_headroom(helpers * MEMORY_PER_THREAD).is_ok() {
                    for _ in 0..helpers {
                        // A thread that cannot start leaves its share to the others.
                        let _ = thread::Builder::new().spawn_scoped(scope, drain);
                    }
                }
                drain();
            });
        });
        if let Ok(Some(error)) = failure.into_inner() {
            return Err(error);
        }
        if pending.len() > 0 {
            py.check_signals()?;
        }
    }
    grow::collect(results.into_iter().flatten()).map_err(out_of_memory)
}

fn cores() -> usize {
    // Cached, since the query reads several files. An atomic, since a forked child could inherit a
    // lock that is held.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Ordering::Relaxed) == 0 {
        let cores = thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        CORES.store(cores, Ordering::Relaxed);
    }
    // A worker process is often pinned to fewer cores after it was forked.
    #[cfg(target_os = "linux")]
    if let Ok(allowed) = rustix::thread::sched_getaffinity(None) {
        return CORES.load(Ordering::Relaxed).min(allowed.count().max(1) as usize);
    }
    CORES.load(Ordering::Relaxed)
}
