//! Hooks that call the codec again, without end.
//!
//! Python stops them by counting its own frames. On Windows a stack is too small for that many of
//! ours, so there the room that is left is looked at too.

use pyo3::PyResult;

#[cfg(windows)]
pub fn check_stack() -> PyResult<()> {
    /// For one more round through Python and the codec, and for raising the error.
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
