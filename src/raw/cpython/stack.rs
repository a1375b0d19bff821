//! Stopping hooks that call the codec recursively before the stack overflows.
//!
//! Python's recursion limit is enough on most systems. Windows' stacks are too small for that many
//! of our frames, so there the free stack space is checked too.

use pyo3::PyResult;

#[cfg(windows)]
pub fn check_stack() -> PyResult<()> {
    /// Enough for one more call through Python and the codec, and for raising the error.
    const NEEDED: usize = 96 << 10;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        // SAFETY: it only writes to the two numbers.
        safe fn GetCurrentThreadStackLimits(low: &mut usize, high: &mut usize);
    }
    let (mut low, mut high) = (0, 0);
    GetCurrentThreadStackLimits(&mut low, &mut high);
    if (&raw const low).addr().saturating_sub(low) < NEEDED.min((high - low) / 4) {
        let cause = "maximum recursion depth exceeded: the thread's stack is nearly full";
        return Err(pyo3::exceptions::PyRecursionError::new_err(cause));
    }
    Ok(())
}

#[cfg(not(windows))]
#[expect(clippy::unnecessary_wraps, reason = "it can fail on Windows")]
#[inline(always)]
pub fn check_stack() -> PyResult<()> {
    Ok(())
}
