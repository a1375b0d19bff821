//! The sealed file under `share`. Pythons built for an old glibc, as conda's are, lack these calls.

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use pyo3::prelude::*;
use rustix::fs::{self, MemfdFlags, SealFlags};

/// Calls `write` with the descriptor of a new file in memory, then makes the file unchangeable and
/// gives the descriptor to the caller.
#[pyfunction]
pub fn sealed_file(write: &Bound<PyAny>) -> PyResult<RawFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("treepack-share", flags).map_err(io::Error::from)?;
    write.call1((file.as_raw_fd(),))?;
    let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fs::fcntl_add_seals(&file, seals).map_err(io::Error::from)?;
    Ok(file.into_raw_fd())
}
