//! Telling whether a peer is alive.
//!
//! Each peer locks one byte of the channel's file: the byte whose offset is its serial number. The
//! kernel releases the lock when the process ends, however it ends.

use std::fs::File;
use std::io;

use super::file::{descriptor, reopen};
use super::mapping::Mapping;

/// Locks the byte of `serial`. The lock belongs to the returned open file description, and lasts
/// until every descriptor and every mapping of that description is gone.
pub fn hold_serial(file: &File, serial: u32) -> io::Result<File> {
    let lock_file = reopen(descriptor(file))?;
    lock_byte(&lock_file, libc::F_OFD_SETLK, serial)?;
    Ok(lock_file)
}

/// Returns a mapping that keeps the lock of `lock_file` after that file is closed. A mapping is
/// safer than a descriptor: a stray `close` cannot end it, and forked children do not inherit it.
pub fn bind_to_process(lock_file: &File) -> io::Result<Mapping> {
    let mapping = Mapping::new(lock_file, 0, 1)?;
    mapping.exclude_from_forks()?;
    Ok(mapping)
}

/// Whether the peer with `serial` still holds its lock. If the query fails the answer is yes,
/// because the blocks of a peer that is taken for dead are reused.
pub fn is_alive(file: &File, serial: u32) -> bool {
    !matches!(lock_byte(file, libc::F_OFD_GETLK, serial), Ok(libc::F_UNLCK))
}

fn lock_byte(file: &File, command: libc::c_int, byte: u32) -> io::Result<libc::c_int> {
    let mut range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands that callers pass take a pointer to one `flock`, and `range` outlives
    // the call.
    match unsafe { libc::fcntl(descriptor(file), command, &raw mut range) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(range.l_type.into()),
    }
}
