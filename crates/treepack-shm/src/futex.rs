//! The words that processes share and sleep on. The loom tests put a model in this module's place.

use std::ops::Deref;
use std::sync::atomic::AtomicU32;
pub use std::sync::atomic::AtomicU64;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

/// How often a contender looks at a busy lock before it sleeps.
pub const LOCK_SPINS: u32 = 200;
/// Longer than a wake-up takes, or two processes that have both slept would never meet again.
pub const GATE_SPIN: Duration = Duration::from_micros(50);

#[repr(transparent)]
pub struct Futex(AtomicU32);

impl Futex {
    /// Sleeps while the word is `expected`. Returns false after `timeout`, or on a signal.
    pub fn wait(&self, expected: u32, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        let outcome = futex::wait(&self.0, Flags::empty(), expected, timeout.as_ref());
        matches!(outcome, Ok(()) | Err(Errno::AGAIN))
    }

    pub fn wake_one(&self) {
        // Sleepers time out, so a failure here only delays them.
        let _ = futex::wake(&self.0, Flags::empty(), 1);
    }
}

impl Deref for Futex {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}
