//! A lock that stores its owner's serial, so that it can be taken from an owner that died.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::os::futex::{Futex, LOCK_SPINS};

/// How long a waiter sleeps before it checks whether the owner is alive. Each check is a "probe".
pub const PROBE_AFTER: Duration = Duration::from_millis(10);
pub const MAX_SERIAL: u32 = u32::MAX >> 1;
const CONTENDED: u32 = 1 << 31;

/// The word is zero if the lock is free. Otherwise it is the owner's serial, with `CONTENDED` set
/// if a waiter may be asleep.
#[repr(transparent)]
pub struct Lock(pub Futex);

#[derive(Debug, PartialEq, Eq, Clone, Copy)]
pub enum Acquired {
    /// The previous owner released the lock normally.
    Released,
    /// The previous owner died holding the lock, and may have left its work half done.
    Abandoned,
}

impl Lock {
    /// Returns `None` once `probes` probes have found the lock held by a live owner.
    #[inline]
    pub fn acquire(
        &self,
        serial: u32,
        probes: u32,
        is_alive: impl Fn(u32) -> bool,
    ) -> Option<Acquired> {
        if self.replace(0, serial) {
            return Some(Acquired::Released);
        }
        self.contend(serial, probes, is_alive)
    }

    fn contend(
        &self,
        serial: u32,
        mut probes: u32,
        is_alive: impl Fn(u32) -> bool,
    ) -> Option<Acquired> {
        for _ in 0..LOCK_SPINS {
            std::hint::spin_loop();
            if self.0.load(Relaxed) == 0 && self.replace(0, serial) {
                return Some(Acquired::Released);
            }
        }
        loop {
            let word = self.0.load(Relaxed);
            if word == 0 {
                // Other waiters may still be asleep. Keep the flag set, or the next release would
                // wake none of them.
                if self.replace(0, serial | CONTENDED) {
                    return Some(Acquired::Released);
                }
                continue;
            }
            let flagged = word | CONTENDED;
            if (word != flagged && !self.replace(word, flagged))
                || self.0.wait(flagged, PROBE_AFTER)
                || self.0.load(Relaxed) != flagged
            {
                continue;
            }
            // Serials are never reused, so if the word still has the dead serial, no other process
            // has taken the lock in the meantime.
            if !is_alive(word & MAX_SERIAL) {
                if self.replace(flagged, serial | CONTENDED) {
                    return Some(Acquired::Abandoned);
                }
            } else if probes <= 1 {
                return None;
            } else {
                probes -= 1;
            }
        }
    }

    /// This acquire pairs with the release in [`Lock::release`], so the new owner sees all that the
    /// previous owner wrote. A dead owner made no such release. The kernel orders its stores
    /// instead, because it drops the owner's liveness lock only after the owner has stopped
    /// running.
    fn replace(&self, old: u32, new: u32) -> bool {
        self.0.compare_exchange(old, new, Acquire, Relaxed).is_ok()
    }

    #[inline]
    pub fn release(&self) {
        // This release pairs with the acquire in `replace`.
        if self.0.swap(0, Release) & CONTENDED != 0 {
            self.0.wake_one();
        }
    }
}
