//! Calls to the operating system for files and memory maps.

pub(super) mod advice;
pub(super) mod file_lock;
#[cfg(unix)]
pub(super) mod map_guard;
pub(super) mod pread;
pub(super) mod reading;
