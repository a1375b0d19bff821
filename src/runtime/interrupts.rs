//! What a long call does now and then: run Python's signal handlers, and look at the memory left.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::{is_urgent, out_of_memory};
use crate::raw::{Collector, check_memory, run_signal_handlers};

/// Work is counted in items. The clock is read after this many.
const STRIDE: usize = 2048;
/// A shorter call runs no handler, and so no Python code that it does not call itself.
pub(super) const INTERVAL: Duration = Duration::from_millis(25);

pub struct Interrupts<'py> {
    py: Python<'py>,
    work: Cell<usize>,
    last: Cell<Option<Instant>>,
    has_raised: Cell<bool>,
    collector: Collector,
    deferred: Cell<Option<Box<PyErr>>>,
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
            deferred: Cell::new(None),
        }
    }

    /// Counts `work` items as done. Any Python code may run in here.
    #[inline(always)]
    pub fn check(&self, work: usize) -> PyResult<()> {
        self.work.set(self.work.get() + work);
        if self.work.get() < STRIDE { Ok(()) } else { self.run_handlers() }
    }

    /// `items` in parts, with a [`Interrupts::check`] before each, for loops too tight to tick themselves.
    #[inline(always)]
    pub fn chunks(&self, mut items: Range<usize>) -> impl Iterator<Item = PyResult<Range<usize>>> {
        std::iter::from_fn(move || {
            let part = items.start..items.end.min(items.start + STRIDE);
            items.start = part.end;
            (!part.is_empty()).then(|| self.check(part.len()).map(|()| part))
        })
    }

    /// As `truncate`. Letting go of millions of objects takes a while too.
    #[inline(always)]
    pub fn truncate<T>(&self, items: &mut Vec<T>, length: usize) -> PyResult<()> {
        while items.len() > length + STRIDE {
            items.truncate(items.len() - STRIDE);
            self.check(STRIDE)?;
        }
        items.truncate(length);
        Ok(())
    }

    /// Whether a handler raised. Its exception is not about the tree, and is passed on as it is.
    pub fn has_raised(&self) -> bool {
        self.has_raised.get()
    }

    /// `None` in place of an error that the general way will meet again, and then with its path.
    #[inline(always)]
    pub fn defer<T>(&self, result: PyResult<T>) -> PyResult<Option<T>> {
        result.map(Some).or_else(|error| self.keep(error).map(|()| None))
    }

    #[cold]
    fn keep(&self, error: PyErr) -> PyResult<()> {
        if self.has_raised() || is_urgent(self.py, &error) {
            return Err(error);
        }
        self.deferred.set(Some(Box::new(error)));
        Ok(())
    }

    /// To be called once all has gone well. An error that did not come again was a handler's.
    #[inline(always)]
    pub fn raise_deferred(&self) -> PyResult<()> {
        self.deferred.take().map_or(Ok(()), |error| Err(*error))
    }

    /// For an error that did come again, and was then dealt with.
    pub fn dismiss(&self, is_dealt_with: impl FnOnce(&PyErr) -> bool) {
        self.deferred.set(self.deferred.take().filter(|error| !is_dealt_with(error)));
    }

    /// Keeps the cyclic collector from scanning a tree again and again while it is being built.
    #[inline]
    pub fn pause_collector(&self) {
        self.collector.pause(self.py);
    }

    /// To be called before any other code or thread can run, so that none sees the pause.
    #[inline]
    pub fn resume_collector(&self) {
        self.collector.resume(self.py);
    }

    /// For the code of built-in kinds, which makes no object whose destructor could see a pause.
    pub fn unpaused<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_paused = self.collector.resume(self.py);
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
        let was_paused = self.collector.resume(self.py);
        self.has_raised.set(run_signal_handlers(self.py));
        // Before the exception is made, which would otherwise start a scan of all that was built.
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
