//! Counts the calls of `register`. What was looked up before one, or during it, may be stale.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

static REVISION: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn current() -> usize {
    REVISION.load(Acquire)
}

pub fn advance() {
    REVISION.fetch_add(1, AcqRel);
}
