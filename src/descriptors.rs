//! Linux's unnamed files: `O_TMPFILE` and `memfd_create`.
//!
//! These are native for two reasons. A Python that was built for an old glibc, as conda's is, lacks
//! some of the calls. And an `opener` written in Python could leak its descriptor on Ctrl-C.

use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::path::PathBuf;

use pyo3::prelude::*;
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};

use crate::raw;

/// An `opener` for `io.FileIO` that creates an unnamed file in `folder`, to be linked there later.
#[pyfunction]
pub fn nameless_file(py: Python, folder: PathBuf, flags: i32, mode: u32) -> io::Result<RawFd> {
    let _ = flags;
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(py.detach(move || fs::open(folder, flags, Mode::from_bits_truncate(mode)))?.into_raw_fd())
}

/// An `opener` for `io.FileIO` that creates a file in memory.
#[pyfunction]
pub fn memory_file(name: &str, flags: i32) -> io::Result<RawFd> {
    let _ = flags;
    Ok(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into_raw_fd())
}

/// Seals a file from `memory_file`, so that no process can change it.
#[pyfunction]
pub fn seal(descriptor: RawFd) -> io::Result<()> {
    let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    Ok(fs::fcntl_add_seals(raw::duplicate(descriptor)?, seals)?)
}
