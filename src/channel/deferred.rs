//! Errors that ended a batch of messages, each kept for a later call in this process.

use std::process;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};

use pyo3::prelude::*;

struct Held {
    error: PyErr,
    process: u32,
    /// Every thread hears of a producer's failure for itself. Any may hear of a bad message.
    thread: Option<ThreadId>,
}

#[derive(Default)]
pub struct Deferred {
    /// The mutex is held only while attached to the interpreter and running no Python code, so a
    /// forked child never inherits it locked.
    errors: Mutex<Vec<Held>>,
    /// Whether there may be any, so that a usual call takes no lock.
    is_set: AtomicBool,
}

impl Deferred {
    pub fn keep(&self, error: PyErr, is_about_a_message: bool) {
        let thread = (!is_about_a_message).then(|| thread::current().id());
        let mut errors = self.errors.lock().unwrap_or_else(PoisonError::into_inner);
        errors.push(Held { error, process: process::id(), thread });
        self.is_set.store(true, Relaxed);
    }

    /// How many bad messages this process has taken and not yet reported.
    pub fn messages(&self) -> u64 {
        let errors = self.errors.lock().unwrap_or_else(PoisonError::into_inner);
        let is_message = |held: &&Held| held.process == process::id() && held.thread.is_none();
        errors.iter().filter(is_message).count() as u64
    }

    /// Fails with the oldest error that is for this thread, if there is one.
    #[inline]
    pub fn raise(&self) -> PyResult<()> {
        if !self.is_set.load(Relaxed) {
            return Ok(());
        }
        let mut errors = self.errors.lock().unwrap_or_else(PoisonError::into_inner);
        let own = errors.iter().position(|held| {
            held.process == process::id()
                && held.thread.is_none_or(|id| id == thread::current().id())
        });
        let own = own.map(|index| errors.remove(index));
        self.is_set.store(!errors.is_empty(), Relaxed);
        own.map_or(Ok(()), |held| Err(held.error))
    }
}
