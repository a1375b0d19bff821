//! Waiting for an event: a short spin, then sleep.
//!
//! A blocking call is cut into *slices* of at most 50 ms. Between slices it returns to its caller,
//! which can run signal handlers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crate::os::futex::EVENT_SPIN;
use crate::queue::event::Event;
use crate::{Error, Result};

const SLICE: Duration = Duration::from_millis(50);
/// How long a call keeps trying to get the lock after its deadline. Without this, a lock owner that
/// was merely preempted would make a ready channel look empty or full.
const STALL_GRACE: Duration = Duration::from_millis(200);
/// After a sleep this long the channel counts as idle, and the next wait does not spin.
const LONG_SLEEP: Duration = Duration::from_micros(500);
const MAX_SKIPS: u32 = 256;

/// The state of one blocking call across its slices.
pub struct Wait {
    deadline: Option<Instant>,
    may_block: bool,
    /// When the call first failed to get the lock after its deadline. `STALL_GRACE` counts from
    /// here and not from the deadline, which may have passed long ago while the message was being
    /// written.
    overdue_since: Option<Instant>,
    /// Since when memory has been exhausted with no message queued or being written.
    pub(crate) out_of_memory_since: Option<Instant>,
    /// Whether slices return instead of sleeping, because an event loop does the sleeping.
    is_polled: bool,
    /// When the last slice returned to the event loop, and whether that slice had spun in vain.
    yielded_at: Option<(Instant, bool)>,
}

impl Wait {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            may_block: timeout != Some(Duration::ZERO),
            overdue_since: None,
            out_of_memory_since: None,
            is_polled: false,
            yielded_at: None,
        }
    }

    /// A wait for an event loop: its slices never sleep.
    pub fn polled(timeout: Option<Duration>) -> Self {
        Self { is_polled: true, ..Self::new(timeout) }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn is_forever(&self) -> bool {
        self.deadline.is_none()
    }

    pub(crate) fn may_block(&self) -> bool {
        self.may_block
    }

    pub(crate) fn is_over(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Called when the lock could not be taken. Returns `Ok` to retry, or fails with `timed_out`
    /// once the deadline and `STALL_GRACE` have passed.
    pub(crate) fn check_stall_deadline(&mut self, timed_out: Error) -> Result<()> {
        if self.is_over()
            && self.overdue_since.get_or_insert_with(Instant::now).elapsed() >= STALL_GRACE
        {
            return Err(timed_out);
        }
        Ok(())
    }

    /// Runs one slice: calls `attempt`, sleeps if that returned `None`, and calls it once more. A
    /// result of `None` means "call again".
    pub(crate) fn slice<T>(
        &mut self,
        event: &Event,
        spinner: &Spinner,
        timed_out: Error,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let yielded_at = self.yielded_at.take();
        if let Some((since, spun_in_vain)) = yielded_at {
            spinner.slept(since, spun_in_vain);
        }
        let spun_in_vain = self.may_block && yielded_at.is_none() && spinner.spin(event);
        for is_first in [true, false] {
            match attempt(self) {
                Err(Error::Stalled) => return self.check_stall_deadline(timed_out).map(|()| None),
                Ok(None) if self.is_over() => return Err(timed_out),
                Ok(None) if self.is_polled => {
                    self.yielded_at = Some((Instant::now(), spun_in_vain));
                    break;
                }
                Ok(None) if is_first => {
                    let start = Instant::now();
                    event.sleep(self.time_left().map_or(SLICE, |left| left.min(SLICE)));
                    spinner.slept(start, spun_in_vain);
                }
                outcome => return outcome,
            }
        }
        Ok(None)
    }
}

/// Decides whether a waiter spins before it sleeps, from how well spinning has worked lately.
///
/// There is no spin after a long sleep, so an idle channel, or a machine with more processes than
/// cores, wastes no CPU. If a spin fails and the sleep after it is short, the spin may have kept
/// the other peer off the core. Each such failure doubles the number of waits that skip the spin.
#[derive(Default)]
pub struct Spinner {
    slept_long: AtomicBool,
    /// How many waits will skip the spin after the next such failure.
    penalty: AtomicU32,
    /// How many more waits skip the spin.
    skips: AtomicU32,
}

impl Spinner {
    /// Returns true if it spun for the whole time and the event was still not set.
    fn spin(&self, event: &Event) -> bool {
        if event.is_set() || self.slept_long.load(Relaxed) {
            return false;
        }
        if let Some(skips) = self.skips.load(Relaxed).checked_sub(1) {
            self.skips.store(skips, Relaxed);
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < EVENT_SPIN {
            for _ in 0..16 {
                if event.is_set() {
                    self.penalty.store(self.penalty.load(Relaxed) / 2, Relaxed);
                    return false;
                }
                std::hint::spin_loop();
            }
        }
        true
    }

    fn slept(&self, since: Instant, spun_in_vain: bool) {
        let was_long = since.elapsed() > LONG_SLEEP;
        self.slept_long.store(was_long, Relaxed);
        if spun_in_vain && !was_long {
            let penalty = self.penalty.load(Relaxed);
            self.skips.store(penalty, Relaxed);
            self.penalty.store((penalty * 2 + 1).min(MAX_SKIPS), Relaxed);
        }
    }
}
