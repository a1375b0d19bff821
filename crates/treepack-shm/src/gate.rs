//! Where processes wait for a condition, such as "a message is queued".
//!
//! A gate shows a level and counts no sleepers, so one that dies leaves nothing to clean up. It
//! carries no data either: a waiter that passes takes the lock and looks for itself. Opening wakes
//! one sleeper, and that one's own unlock wakes the next if the condition still holds.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::futex::Futex;

const OPEN: u32 = 1;
const SLEEPERS: u32 = 2;

/// On a cache line of its own, so that spinning on it does not slow the lock.
#[repr(C, align(64))]
pub struct Gate(pub Futex);

impl Gate {
    /// Call with the lock held. If it returns true, call `wake` after unlocking.
    #[inline]
    #[must_use]
    pub fn set(&self, open: bool) -> bool {
        let word = self.0.load(Relaxed);
        if open {
            return word != OPEN && self.0.swap(OPEN, Relaxed) & SLEEPERS != 0;
        }
        if word & OPEN != 0 {
            self.0.fetch_and(!OPEN, Relaxed);
        }
        false
    }

    pub fn wake(&self) {
        self.0.wake_one();
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Relaxed) & OPEN != 0
    }

    /// Sleeps unless the gate is open. The caller must take the lock next.
    pub fn sleep(&self, timeout: Duration) {
        if self.0.fetch_or(SLEEPERS, Relaxed) & OPEN == 0 {
            self.0.wait(SLEEPERS, timeout);
            // The waker cleared the flag for all the sleepers, and woke only this one.
            self.0.fetch_or(SLEEPERS, Relaxed);
        }
    }
}
