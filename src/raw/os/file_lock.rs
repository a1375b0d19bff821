//! A lock that keeps other processes from writing a frame to the same file, pipe or socket.
//!
//! The lock covers one byte far past any content, so it never blocks a reader. The kernel releases
//! it when its process dies. On a file system without locks, writes go ahead unlocked.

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

    /// Two `fcntl` commands: one that tries to take a lock, and one that waits for it.
    type Commands = (c_int, c_int);
    const PROCESS_LOCK: Commands = (libc::F_SETLK, libc::F_SETLKW);
    /// The command that looks for a conflicting lock. On Linux it also sees this process's locks.
    #[cfg(target_os = "linux")]
    const FIND_ANY_LOCK: c_int = libc::F_OFD_GETLK;
    #[cfg(not(target_os = "linux"))]
    const FIND_ANY_LOCK: c_int = libc::F_GETLK;

    pub struct FileLock {
        descriptor: RawFd,
        commands: Commands,
        /// The open file that owns the lock, for an open file description (OFD) lock.
        _owner: Option<CloseOnFork>,
        /// False if some program holds a lock on the file's content. Other writers then do not wait
        /// for this lock.
        excludes_others: bool,
    }

    /// The descriptors of the open files that own OFD locks. A free slot holds -1.
    #[cfg(target_os = "linux")]
    static OWNERS: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

    /// An open file that a forked child closes at once. Otherwise the child would keep the file's
    /// lock held after the parent was killed.
    struct CloseOnFork(&'static AtomicI32);

    impl CloseOnFork {
        #[cfg(target_os = "linux")]
        fn new(file: std::fs::File) -> Option<Self> {
            static AT_FORK: std::sync::Once = std::sync::Once::new();
            extern "C" fn close_all() {
                for slot in &OWNERS {
                    drop(CloseOnFork(slot));
                }
            }
            // SAFETY: the handler is a plain function of a library that is never unloaded.
            AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
            let try_claim =
                |slot: &&AtomicI32| slot.compare_exchange(-1, descriptor, SeqCst, SeqCst).is_ok();
            let slot = OWNERS.iter().find(try_claim)?;
            mem::forget(file);
            Some(Self(slot))
        }
    }

    impl Drop for CloseOnFork {
        fn drop(&mut self) {
            if let descriptor @ 0.. = self.0.swap(-1, SeqCst) {
                // SAFETY: the slot owned the descriptor, and only one swap can take it.
                unsafe { libc::close(descriptor) };
            }
        }
    }

    impl FileLock {
        /// Waits for the lock. Returns `None` if some program holds a lock on the file's content.
        ///
        /// A process loses its POSIX locks on a file when any thread closes any descriptor of that
        /// file. That cannot harm a single write, so only `many_writes` pays for reopening the file
        /// to take an OFD lock, which survives such a close.
        pub fn take(py: Python, descriptor: isize, many_writes: bool) -> PyResult<Option<Self>> {
            let (descriptor, commands) = (descriptor as RawFd, PROCESS_LOCK);
            let mut lock = Self { descriptor, commands, _owner: None, excludes_others: true };
            lock.excludes_others = !(many_writes && lock.is_content_locked(FIND_ANY_LOCK));
            // Do not reopen a file whose content is locked: closing it again would release any
            // locks that this program holds on it.
            let lock = if many_writes && lock.excludes_others { lock.reopened() } else { lock };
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
                    // The kernel tracks locks by process, so it can report a false deadlock when
                    // threads wait for different files. Try again.
                    Some(libc::EDEADLK) => {
                        py.detach(|| thread::sleep(Duration::from_millis(1)));
                        py.check_signals()?;
                    }
                    _ => return Ok(None),
                }
            }
        }

        pub fn excludes_others(&self) -> bool {
            self.excludes_others
        }

        /// Reopens the file, to take an OFD lock that no forked process shares. If that fails, this
        /// returns the process-wide lock unchanged.
        #[cfg(target_os = "linux")]
        fn reopened(self) -> Self {
            if file_id(self.descriptor as isize).is_none() {
                return self;
            }
            let path = format!("/proc/self/fd/{}", self.descriptor);
            let file = std::fs::File::options().append(true).open(path);
            let Some(owner) = file.ok().and_then(CloseOnFork::new) else { return self };
            let commands = (libc::F_OFD_SETLK, libc::F_OFD_SETLKW);
            Self {
                descriptor: owner.0.load(SeqCst),
                commands,
                _owner: Some(owner),
                excludes_others: true,
            }
        }

        #[cfg(not(target_os = "linux"))]
        fn reopened(self) -> Self {
            self
        }

        /// Whether some program holds a lock on the file's content. Waiting for that lock could
        /// deadlock, because NFS turns this very process's `flock` into such a lock.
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
            // SAFETY: a `flock` holds only integers. An `l_whence` of zero means `SEEK_SET`.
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

    /// The low and high words of an offset past the range that libraries use to lock a whole file.
    const LOCKED_BYTE: [u32; 2] = [0, 0xFFFF_8000];
    const EXCLUSIVE_NO_WAIT: u32 = 3;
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
            overlapped: *mut Overlapped,
        ) -> i32;
        fn UnlockFileEx(
            file: isize,
            reserved: u32,
            size_low: u32,
            size_high: u32,
            overlapped: *mut Overlapped,
        ) -> i32;
    }

    pub struct FileLock(isize);

    impl FileLock {
        #[allow(clippy::unused_self, reason = "on other systems the answer depends on the lock")]
        pub fn excludes_others(&self) -> bool {
            true
        }

        /// Waits for the lock by polling, because Ctrl-C could not interrupt a blocking call.
        pub fn take(py: Python, handle: isize, _many_writes: bool) -> PyResult<Option<Self>> {
            loop {
                let mut overlapped = AT_LOCKED_BYTE;
                // SAFETY: the call does not wait, so it is done with `overlapped` when it returns.
                // It fails cleanly on a closed handle.
                if unsafe { LockFileEx(handle, EXCLUSIVE_NO_WAIT, 0, 1, 0, &raw mut overlapped) }
                    != 0
                {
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
            let mut overlapped = AT_LOCKED_BYTE;
            // SAFETY: the call is done with `overlapped` when it returns, and fails cleanly on
            // a closed handle.
            unsafe { UnlockFileEx(self.0, 0, 1, 0, &raw mut overlapped) };
        }
    }

    /// No id is needed on Windows. A lock there belongs to a handle, so it already excludes threads
    /// that opened the file separately.
    pub fn file_id(_handle: isize) -> Option<(u64, u64)> {
        None
    }
}
