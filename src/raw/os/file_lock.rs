//! A lock that keeps other processes from writing a frame to the same file, pipe or socket.
//!
//! It covers one byte far past any content, so it stops no reader. The kernel releases it when its
//! process dies. Where the system has no locks, nothing is locked.

#[cfg(unix)]
pub use unix::{FileLock, file_id};
#[cfg(windows)]
pub use windows::{FileLock, file_id};

#[cfg(unix)]
mod unix {
    use std::ffi::c_int;
    use std::os::fd::RawFd;
    use std::sync::atomic::AtomicI32;
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::Duration;
    use std::{io, mem, thread};

    use pyo3::prelude::*;

    const LOCKED_BYTE: libc::off_t = 1 << 62;

    /// The `fcntl` commands that take a lock at once, and that wait for it.
    type Commands = (c_int, c_int);
    const OF_PROCESS: Commands = (libc::F_SETLK, libc::F_SETLKW);
    /// The command that finds a lock. On Linux it finds this process's own too.
    #[cfg(target_os = "linux")]
    const ANY_LOCK: c_int = libc::F_OFD_GETLK;
    #[cfg(not(target_os = "linux"))]
    const ANY_LOCK: c_int = libc::F_GETLK;

    pub struct FileLock {
        descriptor: RawFd,
        commands: Commands,
        /// The open file that owns the lock, if the process does not.
        _owner: Option<Unshared>,
        /// Other writers do not wait for it while some program has locked the file itself.
        is_awaited: bool,
    }

    /// The descriptors of the files that own locks, and -1 in each free slot.
    #[cfg(target_os = "linux")]
    static OWNERS: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

    /// An open file that a forked child closes, or its lock would outlive a killed parent.
    struct Unshared(&'static AtomicI32);

    impl Unshared {
        #[cfg(target_os = "linux")]
        fn new(file: std::fs::File) -> Option<Self> {
            static AT_FORK: std::sync::Once = std::sync::Once::new();
            extern "C" fn close_all() {
                for slot in &OWNERS {
                    drop(Unshared(slot));
                }
            }
            // SAFETY: the handler is a plain function of a library that is never unloaded.
            AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
            let is_taken =
                |slot: &&AtomicI32| slot.compare_exchange(-1, descriptor, SeqCst, SeqCst).is_ok();
            let slot = OWNERS.iter().find(is_taken)?;
            mem::forget(file);
            Some(Self(slot))
        }
    }

    impl Drop for Unshared {
        fn drop(&mut self) {
            if let descriptor @ 0.. = self.0.swap(-1, SeqCst) {
                // SAFETY: the slot owned the descriptor, and only one swap can take it.
                unsafe { libc::close(descriptor) };
            }
        }
    }

    impl FileLock {
        /// Waits for the lock. Gives none if some program has locked the file itself.
        ///
        /// A process loses its locks when any thread closes any descriptor of the file. That does
        /// no harm to a single write, so only `many_writes` pays for a lock that survives it.
        pub fn take(py: Python, descriptor: isize, many_writes: bool) -> PyResult<Option<Self>> {
            let (descriptor, commands) = (descriptor as RawFd, OF_PROCESS);
            let mut shared = Self { descriptor, commands, _owner: None, is_awaited: true };
            shared.is_awaited = !(many_writes && shared.is_content_locked(ANY_LOCK));
            // Closing a reopened file would release the program's own locks.
            let lock = if many_writes && shared.is_awaited { shared.reopened() } else { shared };
            let mut command = lock.commands.0;
            loop {
                let Err(error) = py.detach(|| lock.set(command, libc::F_WRLCK as _)) else {
                    return Ok(Some(lock));
                };
                match error.raw_os_error() {
                    Some(libc::EAGAIN | libc::EACCES) if command == lock.commands.0 => {
                        if lock.is_content_locked(libc::F_GETLK) {
                            return Ok(None);
                        }
                        command = lock.commands.1;
                    }
                    Some(libc::EINTR) => py.check_signals()?,
                    // The kernel takes two threads that wait for different files for a deadlock.
                    Some(libc::EDEADLK) => {
                        py.detach(|| thread::sleep(Duration::from_millis(1)));
                        py.check_signals()?;
                    }
                    _ => return Ok(None),
                }
            }
        }

        pub fn is_awaited(&self) -> bool {
            self.is_awaited
        }

        /// The same lock, owned by a new open file, which no forked process shares.
        #[cfg(target_os = "linux")]
        fn reopened(self) -> Self {
            if file_id(self.descriptor as isize).is_none() {
                return self;
            }
            let path = format!("/proc/self/fd/{}", self.descriptor);
            let file = std::fs::File::options().append(true).open(path);
            let Some(owner) = file.ok().and_then(Unshared::new) else { return self };
            let commands = (libc::F_OFD_SETLK, libc::F_OFD_SETLKW);
            Self {
                descriptor: owner.0.load(SeqCst),
                commands,
                _owner: Some(owner),
                is_awaited: true,
            }
        }

        #[cfg(not(target_os = "linux"))]
        fn reopened(self) -> Self {
            self
        }

        /// Whether there is a lock on the file's content. To wait for that one could be to wait
        /// for ourselves, since NFS turns a `flock` into such a lock.
        fn is_content_locked(&self, query: c_int) -> bool {
            self.fcntl(query, libc::F_WRLCK as _, (0, LOCKED_BYTE))
                .is_ok_and(|found| found.l_type != libc::F_UNLCK as libc::c_short)
        }

        fn set(&self, command: c_int, kind: libc::c_short) -> io::Result<()> {
            self.fcntl(command, kind, (LOCKED_BYTE, 1)).map(drop)
        }

        fn fcntl(
            &self,
            command: c_int,
            kind: libc::c_short,
            (start, length): (libc::off_t, libc::off_t),
        ) -> io::Result<libc::flock> {
            // SAFETY: it holds only integers. Zero counts from the start of the file.
            let mut lock: libc::flock = unsafe { mem::zeroed() };
            (lock.l_type, lock.l_start, lock.l_len) = (kind, start, length);
            // SAFETY: each command takes one `flock`, and fails cleanly on a closed descriptor.
            match unsafe { libc::fcntl(self.descriptor, command, &raw mut lock) } {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(lock),
            }
        }
    }

    impl Drop for FileLock {
        fn drop(&mut self) {
            let _ = self.set(self.commands.0, libc::F_UNLCK as _);
        }
    }

    /// The device and inode of a regular file.
    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    pub fn file_id(descriptor: isize) -> Option<(u64, u64)> {
        // SAFETY: `stat` holds only integers, and the call fails cleanly on a closed descriptor.
        let status = unsafe {
            let mut status: libc::stat = mem::zeroed();
            (libc::fstat(descriptor as RawFd, &raw mut status) == 0).then_some(status)
        }?;
        let is_regular = status.st_mode & libc::S_IFMT == libc::S_IFREG;
        is_regular.then_some((status.st_dev as u64, status.st_ino as u64))
    }
}

#[cfg(windows)]
mod windows {
    use std::time::Duration;
    use std::{io, thread};

    use pyo3::prelude::*;

    /// Past the range that libraries lock when they mean the whole file.
    const LOCKED_BYTE: [u32; 2] = [0, 0xFFFF_8000];
    const EXCLUSIVE_AT_ONCE: u32 = 3;
    const ERROR_LOCK_VIOLATION: i32 = 33;

    #[repr(C)]
    struct Overlapped {
        internal: [usize; 2],
        offset: [u32; 2],
        event: isize,
    }

    const AT_LOCKED_BYTE: Overlapped =
        Overlapped { internal: [0; 2], offset: LOCKED_BYTE, event: 0 };

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn LockFileEx(
            file: isize,
            flags: u32,
            reserved: u32,
            size_low: u32,
            size_high: u32,
            at: *mut Overlapped,
        ) -> i32;
        fn UnlockFileEx(
            file: isize,
            reserved: u32,
            size_low: u32,
            size_high: u32,
            at: *mut Overlapped,
        ) -> i32;
    }

    pub struct FileLock(isize);

    impl FileLock {
        #[allow(clippy::unused_self, reason = "on other systems it depends on the lock")]
        pub fn is_awaited(&self) -> bool {
            true
        }

        /// Waits for the lock. It polls, since nothing could interrupt the system's own wait.
        pub fn take(py: Python, handle: isize, _many_writes: bool) -> PyResult<Option<Self>> {
            loop {
                let mut at = AT_LOCKED_BYTE;
                // SAFETY: the call does not wait, so it is done with `at` when it returns. It fails
                // cleanly on a closed handle.
                if unsafe { LockFileEx(handle, EXCLUSIVE_AT_ONCE, 0, 1, 0, &raw mut at) } != 0 {
                    return Ok(Some(Self(handle)));
                }
                if io::Error::last_os_error().raw_os_error() != Some(ERROR_LOCK_VIOLATION) {
                    return Ok(None);
                }
                py.detach(|| thread::sleep(Duration::from_millis(1)));
                py.check_signals()?;
            }
        }
    }

    impl Drop for FileLock {
        fn drop(&mut self) {
            let mut at = AT_LOCKED_BYTE;
            // SAFETY: as when it was locked.
            unsafe { UnlockFileEx(self.0, 0, 1, 0, &raw mut at) };
        }
    }

    /// Here a lock belongs to a handle, so it keeps apart the threads that have their own.
    pub fn file_id(_handle: isize) -> Option<(u64, u64)> {
        None
    }
}
