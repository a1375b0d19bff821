//! Two logs in shared memory: the failures of producers, and the deaths of consumers. Each entry is
//! reported once to every thread that asks.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::layout::{ABSENT, FAILURE_TEXT, Failure, KEPT_FAILURES, RAISED, Role, Slot};
use crate::locked::Locked;

thread_local! {
    /// How many entries of each log have been reported to this thread, by channel ID and reader.
    static REPORTED: RefCell<HashMap<(u64, Reader), u64>> = RefCell::default();
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reader {
    /// A reader of the failure log. Each subscription is a separate reader, identified by its
    /// serial.
    Failures(Option<u32>),
    Deaths,
}

pub fn known_pid(pid: u64) -> Option<u32> {
    Some(pid as u32).filter(|&pid| pid != 0)
}

/// The position of entry `number` in its ring. A ring has one entry more than readers can see, so
/// the entry that is being overwritten is never read.
fn ring_index(number: u64) -> usize {
    (number % (KEPT_FAILURES + 1)) as usize
}

impl Locked<'_> {
    fn failure(&self, number: u64) -> &Failure {
        &self.header.peers.failures[ring_index(number)]
    }

    pub fn record_failure(&self, source: u64, pid: u64, text: &str) {
        self.log_failure(source, pid, text, false);
    }

    /// Logs the failure of a process that had not used the channel yet, and so may have been meant
    /// as a consumer. While declared producers are missing, it is assumed to be one of them.
    pub fn record_undecided_failure(&self, source: u64, pid: u64, text: &str) {
        self.log_failure(source, pid, text, self.missing_producers() == 0);
    }

    fn log_failure(&self, source: u64, pid: u64, text: &str, is_undecided: bool) {
        let count = self.header.peers.failure_count.get();
        // If a process died during a sweep, the next sweep finds the same dead serial. Log it only
        // once.
        let is_repeat = !matches!(source, RAISED | ABSENT)
            && count != 0
            && self.failure(count - 1).source.get() == source;
        if is_repeat || self.header.ended.get() != 0 {
            return;
        }
        let (failure, text) = (self.failure(count), abridge(text.as_bytes()));
        for (cell, &byte) in failure.text.iter().zip(&text) {
            cell.store(byte, Relaxed);
        }
        failure.length.set(text.len() as u64);
        failure.source.set(source);
        failure.pid.set(pid);
        failure.after.set(self.header.hot.sequence.get());
        failure.is_undecided.set(is_undecided.into());
        // This release publishes the entry, including the relaxed stores of its text. It pairs with
        // the acquire by which readers load the count.
        self.header.peers.failure_count.set(count + 1);
    }

    /// The next unreported failure, if the consumer in `slot` has received all the messages that
    /// were sent before it.
    #[inline]
    pub fn due_failure(&self, slot: usize, subscription: Option<u32>) -> Option<Error> {
        if self.header.peers.failure_count.get() == 0 {
            return None;
        }
        self.find_due_failure(slot, Reader::Failures(subscription))
    }

    #[cold]
    fn find_due_failure(&self, slot: usize, reader: Reader) -> Option<Error> {
        let count = self.header.peers.failure_count.get();
        let is_due = |number| {
            let next = self.next_message(slot);
            next == 0 || self.region.block(next).stamp.get() > self.failure(number).after.get()
        };
        loop {
            let failure = self.failure(self.next_unreported(reader, count, is_due)?);
            if failure.is_undecided.get() == 0 || !self.is_creator_the_sender() {
                return Some(Self::error_of(failure));
            }
        }
    }

    /// Whether the creator sends and does not receive. If so, the workers that were handed the
    /// channel are taken for consumers, and the failure of one is no reason for the others to stop.
    fn is_creator_the_sender(&self) -> bool {
        let creator = self.header.peers.creator.get();
        self.present().any(|slot| {
            slot.serial.get() == creator && slot.is_sending() && !slot.has_role(Role::Receiver)
        })
    }

    /// The next unreported failure, even if earlier messages are still queued.
    pub fn next_failure(&self) -> Option<Error> {
        let count = self.header.peers.failure_count.get();
        let number = self.next_unreported(Reader::Failures(None), count, |_| true)?;
        Some(Self::error_of(self.failure(number)))
    }

    fn error_of(failure: &Failure) -> Error {
        let pid = known_pid(failure.pid.get());
        let cells = failure.text.iter().take(failure.length.get() as usize);
        let bytes: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        match failure.source.get() {
            RAISED => Error::ProducerFailed(text, pid),
            _ => Error::PeerDied(text, pid),
        }
    }

    pub fn record_dead_consumer(&self, slot: &Slot) {
        let (header, death) = (self.header, slot.serial.get() << 32 | slot.pid.get());
        let count = header.peers.death_count.get();
        let is_repeat = count != 0 && header.peers.deaths[ring_index(count - 1)].get() == death;
        if !is_repeat && header.ended.get() == 0 {
            header.peers.deaths[ring_index(count)].set(death);
            header.peers.death_count.set(count + 1);
        }
    }

    pub fn next_dead_consumer(&self) -> Option<Error> {
        let number =
            self.next_unreported(Reader::Deaths, self.header.peers.death_count.get(), |_| true)?;
        let pid = self.header.peers.deaths[ring_index(number)].get() as u32;
        Some(Error::PeerDied(format!("a consumer (pid {pid}) died"), Some(pid)))
    }

    /// Returns the number of the next entry that this thread has not seen, if `is_due` accepts it,
    /// and marks it as seen. `count` is how many entries the log has ever had.
    fn next_unreported(
        &self,
        reader: Reader,
        count: u64,
        is_due: impl Fn(u64) -> bool,
    ) -> Option<u64> {
        if count == 0 {
            return None;
        }
        REPORTED.with_borrow_mut(|reported| {
            let reported = reported.entry((self.header.id.get(), reader)).or_default();
            let number = count.saturating_sub(KEPT_FAILURES).max(*reported);
            if number >= count || !is_due(number) {
                return None;
            }
            *reported = number + 1;
            Some(number)
        })
    }
}

/// Drops the middle of a text that is too long.
fn abridge(text: &[u8]) -> Vec<u8> {
    const GAP: &[u8] = b"\n[...]\n";
    if text.len() <= FAILURE_TEXT {
        return text.to_vec();
    }
    let half = (FAILURE_TEXT - GAP.len()) / 2;
    [&text[..half], GAP, &text[text.len() - half..]].concat()
}
