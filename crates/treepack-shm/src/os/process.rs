//! The clock, random numbers, fork handlers and this process's count of page faults.

use std::io;

use rustix::time::{ClockId, clock_gettime};

/// Registers handlers that run on the forking thread around every `fork`.
pub fn on_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// How many page faults this process has had, or `None` if the system does not count them.
pub fn page_faults() -> Option<u64> {
    // SAFETY: `rusage` holds only integers, so all zeroes is a valid value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to `usage`, which outlives it.
    unsafe { libc::getrusage(libc::RUSAGE_SELF, &raw mut usage) };
    Some((usage.ru_minflt + usage.ru_majflt) as u64).filter(|&count| count != 0)
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Milliseconds on a clock that all processes share. It is cheap enough to read for every message.
#[inline]
pub fn now_ms() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
