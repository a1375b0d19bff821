//! Periodic checks during a long call: run Python's signal handlers, and stop if memory is low.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::out_of_memory;
use crate::raw::{Collector, check_memory, run_signal_handlers};

/// Work is counted in items. The clock is read once for this many.
const CHECK_EVERY: usize = 2048;
/// The time between runs of the signal handlers. A shorter call runs none.
pub(super) const INTERVAL: Duration = Duration::from_millis(25);

pub struct Interrupts<'py> {
    py: Python<'py>,
    work: Cell<usize>,
    last: Cell<Option<Instant>>,
    has_raised: Cell<bool>,
    collector: Collector,
}

impl<'py> Interrupts<'py> {
    #[inline]
    pub fn new(py: Python<'py>) -> Self {
        Self {
            py,
            work: Cell::new(0),
            last: Cell::new(None),
            has_raised: Cell::new(false),
            collector: Collector::default(),
        }
    }

    /// Counts `work` items as done, and runs signal handlers if they are due. Any Python code may
    /// run during this call.
    #[inline(always)]
    pub fn check(&self, work: usize) -> PyResult<()> {
        self.work.set(self.work.get() + work);
        if self.work.get() < CHECK_EVERY { Ok(()) } else { self.run_handlers() }
    }

    /// Splits `items` into chunks, with an [`Interrupts::check`] before each. For loops in which a
    /// check per item would be too slow.
    #[inline(always)]
    pub fn chunks(&self, mut items: Range<usize>) -> impl Iterator<Item = PyResult<Range<usize>>> {
        std::iter::from_fn(move || {
            let chunk = items.start..items.end.min(items.start + CHECK_EVERY);
            items.start = chunk.end;
            (!chunk.is_empty()).then(|| self.check(chunk.len()).map(|()| chunk))
        })
    }

    /// Like `Vec::truncate`, but checks for interrupts, since freeing millions of objects is slow.
    #[inline(always)]
    pub fn truncate<T>(&self, items: &mut Vec<T>, length: usize) -> PyResult<()> {
        while items.len() > length + CHECK_EVERY {
            items.truncate(items.len() - CHECK_EVERY);
            self.check(CHECK_EVERY)?;
        }
        items.truncate(length);
        Ok(())
    }

    /// Whether a signal handler raised. Its exception is passed on unchanged, with no tree path.
    pub fn has_raised(&self) -> bool {
        self.has_raised.get()
    }

    /// Pauses the garbage collector, which would otherwise rescan a tree while it is being built.
    #[inline]
    pub fn pause_collector(&self) {
        self.collector.pause(self.py);
    }

    /// Must be called before other Python code or threads can run, so that none sees the pause.
    /// Returns whether the collector was paused.
    #[inline]
    pub fn resume_collector(&self) -> bool {
        self.collector.resume(self.py)
    }

    /// Runs `work` with the collector on, and then restores the pause.
    pub fn unpaused<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_paused = self.resume_collector();
        let result = work();
        if was_paused {
            self.pause_collector();
        }
        result
    }

    #[cold]
    #[inline(never)]
    fn run_handlers(&self) -> PyResult<()> {
        self.work.set(0);
        check_memory().map_err(out_of_memory)?;
        let now = Instant::now();
        let last = self.last.get().unwrap_or(now);
        if now - last < INTERVAL {
            self.last.set(Some(last));
            return Ok(());
        }
        self.last.set(Some(now));
        let was_paused = self.resume_collector();
        self.has_raised.set(run_signal_handlers(self.py));
        // Pause before creating the exception, whose allocation could start a full collection.
        if was_paused {
            self.pause_collector();
        }
        if self.has_raised() { Err(PyErr::fetch(self.py)) } else { Ok(()) }
    }
}

impl Drop for Interrupts<'_> {
    #[inline]
    fn drop(&mut self) {
        self.resume_collector();
    }
}
