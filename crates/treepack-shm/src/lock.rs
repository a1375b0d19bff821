//! A lock that names its owner, so that it can be taken from a dead one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::futex::{Futex, LOCK_SPINS};

/// How long a contender sleeps before it asks whether the owner lives.
pub const PROBE_AFTER: Duration = Duration::from_millis(10);
pub const MAX_SERIAL: u32 = u32::MAX >> 1;
const CONTENDED: u32 = 1 << 31;

/// Zero, or the owner's serial and whether anyone may be asleep.
#[repr(transparent)]
pub struct Lock(pub Futex);

#[derive(Debug, PartialEq, Eq, Clone, Copy)]
pub enum Acquired {
    Released,
    /// The owner died inside, and may have left its work half done.
    Abandoned,
}

impl Lock {
    /// Gives up once it has slept `probes` times in vain on an owner that is alive.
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
                // Others may still sleep, and only the flag makes the next release wake one.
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
            // Serials are never reused, so a dead one in the word is still that same owner.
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

    /// Acquires what `release` released. A dead owner's stores are ordered by the kernel, which
    /// drops its serial only after it has stopped running.
    fn replace(&self, old: u32, new: u32) -> bool {
        self.0.compare_exchange(old, new, Acquire, Relaxed).is_ok()
    }

    #[inline]
    pub fn release(&self) {
        if self.0.swap(0, Release) & CONTENDED != 0 {
            self.0.wake_one();
        }
    }
}
