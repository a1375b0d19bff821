//! The file behind a channel: creating it, naming it, and allocating its pages.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;

use super::mapping::HUGE_PAGE;

/// The number of an open file or socket.
pub type Descriptor = RawFd;

pub fn descriptor(file: &File) -> Descriptor {
    file.as_raw_fd()
}

/// Creates a file in memory. The size of `/dev/shm` does not limit it, and the kernel frees it
/// when its last user is gone.
pub fn anonymous_file() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("treepack", flags)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file.into())
}

fn path_of(descriptor: Descriptor) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// Opens the same file again. Unlike `dup`, this makes a new open file description, which shares
/// no locks with the old one.
pub fn reopen(descriptor: Descriptor) -> io::Result<File> {
    File::options().read(true).write(true).open(path_of(descriptor))
}

pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// What [`open_named`] found at a path.
pub enum Opened {
    File(File),
    Missing,
    LinkOrFolder,
}

/// Opens `path` without following a link, and without side effects if it is a pipe or a terminal.
pub fn open_named(path: &Path) -> io::Result<Opened> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    match fs::open(path, flags | OFlags::NOCTTY, Mode::empty()) {
        Ok(file) => Ok(Opened::File(file.into())),
        Err(Errno::NOENT) => Ok(Opened::Missing),
        Err(Errno::LOOP | Errno::ISDIR) => Ok(Opened::LinkOrFolder),
        Err(errno) => Err(errno.into()),
    }
}

/// Creates a file on `folder`'s file system. No other process sees it until [`give_name`].
pub fn unnamed_file_in(folder: &Path) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Links `file` at `path`. Returns false if the path is taken.
pub fn give_name(file: &File, path: &Path) -> io::Result<bool> {
    match fs::linkat(CWD, path_of(descriptor(file)), CWD, path, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Unlinks `path`, but only if it still names `file`.
pub fn remove_name(file: &File, path: &Path) -> io::Result<()> {
    let ours = file.metadata()?;
    match std::fs::symlink_metadata(path) {
        Ok(named) if (named.dev(), named.ino()) == (ours.dev(), ours.ino()) => {
            std::fs::remove_file(path)
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Whether this user owns `file`, and no other user may write to it.
pub fn is_private(file: &File) -> io::Result<bool> {
    let metadata = file.metadata()?;
    Ok(metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0)
}

/// Allocates the pages of a range, so that touching them cannot raise SIGBUS. Extends the file
/// if the range lies past its end.
pub fn commit(file: &File, offset: u64, length: u64) -> io::Result<()> {
    // A signal makes `fallocate` undo all of its work, so one long call might never finish under a
    // profiler's timer. Short calls do.
    for start in (0..length).step_by(HUGE_PAGE as usize) {
        let step = HUGE_PAGE.min(length - start);
        rustix::io::retry_on_intr(|| {
            fs::fallocate(file, FallocateFlags::empty(), offset + start, step)
        })?;
    }
    Ok(())
}

/// Returns the pages of a range to the system.
pub fn punch_hole(file: &File, offset: u64, length: u64) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // If the file system cannot punch holes, the pages stay allocated for the block's next use.
    let _ = fs::fallocate(file, flags, offset, length);
}
