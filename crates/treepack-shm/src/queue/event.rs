//! An event on which processes wait for a condition, such as "a message is queued".
//!
//! The event is level-triggered and does not count its sleepers, so a sleeper that dies leaves
//! nothing to clean up. It publishes no data, which is why every ordering is relaxed: a waiter that
//! wakes takes the channel's lock and checks the condition there. Setting the event wakes one
//! sleeper. When that sleeper unlocks, it wakes the next if the condition still holds.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::os::futex::Futex;

const SET: u32 = 1;
const SLEEPERS: u32 = 2;

/// A flag in shared memory that processes can sleep on until it is set. The futex word holds two
/// bits: `SET`, and `SLEEPERS` if a process may be asleep on it. The event has its own cache line,
/// so that spinning on it does not slow down the channel's lock.
#[repr(C, align(64))]
pub struct Event(pub Futex);

impl Event {
    /// Sets or clears the event. Call this with the channel's lock held. If it returns true, call
    /// `wake` after unlocking.
    #[inline]
    #[must_use]
    pub fn update(&self, is_set: bool) -> bool {
        let word = self.0.load(Relaxed);
        if is_set {
            return word != SET && self.0.swap(SET, Relaxed) & SLEEPERS != 0;
        }
        if word & SET != 0 {
            self.0.fetch_and(!SET, Relaxed);
        }
        false
    }

    pub fn wake(&self) {
        self.0.wake_one();
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed) & SET != 0
    }

    /// Sleeps unless the event is set. The caller must take the channel's lock next, because
    /// unlocking is what wakes the other sleepers.
    pub fn sleep(&self, timeout: Duration) {
        if self.0.fetch_or(SLEEPERS, Relaxed) & SET == 0 {
            self.0.wait(SLEEPERS, timeout);
            // The waker cleared `SLEEPERS` but woke only this process. Restore the flag for the
            // others.
            self.0.fetch_or(SLEEPERS, Relaxed);
        }
    }
}
