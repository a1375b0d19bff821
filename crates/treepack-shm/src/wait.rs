//! Waiting: a short spin, then sleep in slices between which the caller sees to its signals.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crate::futex::GATE_SPIN;
use crate::gate::Gate;
use crate::{Error, Result};

const SLICE: Duration = Duration::from_millis(50);
/// A lock holder that is merely off its core must not make a ready channel look empty or full.
const STALL_GRACE: Duration = Duration::from_millis(200);
const LONG_SLEEP: Duration = Duration::from_micros(500);
const MOST_SKIPS: u32 = 256;

/// The state of one blocking call across its slices.
pub struct Wait {
    deadline: Option<Instant>,
    may_block: bool,
    /// When a stall was first met past the deadline, which writing alone may have used up.
    overdue_since: Option<Instant>,
    /// Since when memory has been short with nothing on its way to being freed.
    pub(crate) hopeless_since: Option<Instant>,
    /// Whether the caller does the sleeping, as an event loop must.
    is_polled: bool,
    /// When it was last left to, and whether a spin had just failed.
    left_at: Option<(Instant, bool)>,
}

impl Wait {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            may_block: timeout != Some(Duration::ZERO),
            overdue_since: None,
            hopeless_since: None,
            is_polled: false,
            left_at: None,
        }
    }

    /// Its slices never sleep.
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

    /// What to do about a stalled lock: go on, or fail with `timed_out`.
    pub(crate) fn outlast_stall(&mut self, timed_out: Error) -> Result<()> {
        if self.is_over()
            && self.overdue_since.get_or_insert_with(Instant::now).elapsed() >= STALL_GRACE
        {
            return Err(timed_out);
        }
        Ok(())
    }

    /// Runs `attempt` before and after at most one sleep. `None` means "call again".
    pub(crate) fn slice<T>(
        &mut self,
        gate: &Gate,
        spinner: &Spinner,
        timed_out: Error,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let left_at = self.left_at.take();
        if let Some((since, spun_in_vain)) = left_at {
            spinner.slept(since, spun_in_vain);
        }
        let spun_in_vain = self.may_block && left_at.is_none() && spinner.spin(gate);
        for is_first in [true, false] {
            match attempt(self) {
                Err(Error::Stalled) => return self.outlast_stall(timed_out).map(|()| None),
                Ok(None) if self.is_over() => return Err(timed_out),
                Ok(None) if self.is_polled => {
                    self.left_at = Some((Instant::now(), spun_in_vain));
                    break;
                }
                Ok(None) if is_first => {
                    let start = Instant::now();
                    gate.sleep(self.time_left().map_or(SLICE, |left| left.min(SLICE)));
                    spinner.slept(start, spun_in_vain);
                }
                outcome => return outcome,
            }
        }
        Ok(None)
    }
}

/// Spins while that pays.
///
/// After a long sleep it does not, so an idle channel or more processes than cores cost no
/// spinning. A spin that fails just before a short sleep may have kept the peer off its core, and
/// each such failure doubles the number of waits that go without.
#[derive(Default)]
pub struct Spinner {
    slept_long: AtomicBool,
    penalty: AtomicU32,
    skips: AtomicU32,
}

impl Spinner {
    /// Returns whether it spun in vain.
    fn spin(&self, gate: &Gate) -> bool {
        if gate.is_open() || self.slept_long.load(Relaxed) {
            return false;
        }
        if let Some(skips) = self.skips.load(Relaxed).checked_sub(1) {
            self.skips.store(skips, Relaxed);
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < GATE_SPIN {
            for _ in 0..16 {
                if gate.is_open() {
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
            self.penalty.store((penalty * 2 + 1).min(MOST_SKIPS), Relaxed);
        }
    }
}
