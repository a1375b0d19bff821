//! The logs of failed producers and dead consumers, which every thread reads once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::layout::{ABSENT, FAULT_TEXT, Fault, KEPT_FAULTS, RAISED, Role, Slot};
use crate::locked::Locked;

thread_local! {
    /// How many entries this thread has been told of, by channel ID and by who reads which log.
    static TOLD: RefCell<HashMap<(u64, Reader), u64>> = RefCell::default();
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reader {
    /// With the serial of its subscription, if it has one.
    OfFaults(Option<u32>),
    OfDeaths,
}

pub fn known_pid(pid: u64) -> Option<u32> {
    Some(pid as u32).filter(|&pid| pid != 0)
}

/// Each log has one entry more than it shows, so that a half-written one is never read.
fn place(number: u64) -> usize {
    (number % (KEPT_FAULTS + 1)) as usize
}

impl Locked<'_> {
    fn fault(&self, number: u64) -> &Fault {
        &self.header.peers.faults[place(number)]
    }

    pub fn record_fault(&self, source: u64, pid: u64, text: &str) {
        self.log_fault(source, pid, text, false);
    }

    /// For a process that had not used the channel. While declared producers are missing, it is
    /// taken for one of them.
    pub fn record_undecided_fault(&self, source: u64, pid: u64, text: &str) {
        self.log_fault(source, pid, text, self.missing_producers() == 0);
    }

    fn log_fault(&self, source: u64, pid: u64, text: &str, is_undecided: bool) {
        let count = self.header.peers.fault_count.get();
        // A sweep that was cut short meets the same dead serial again.
        let is_repeat = !matches!(source, RAISED | ABSENT)
            && count != 0
            && self.fault(count - 1).source.get() == source;
        if is_repeat || self.header.ended.get() != 0 {
            return;
        }
        let (fault, text) = (self.fault(count), abridge(text.as_bytes()));
        for (cell, &byte) in fault.text.iter().zip(&text) {
            cell.store(byte, Relaxed);
        }
        fault.length.set(text.len() as u64);
        fault.source.set(source);
        fault.pid.set(pid);
        fault.after.set(self.header.busy.sequence.get());
        fault.is_undecided.set(is_undecided.into());
        self.header.peers.fault_count.set(count + 1);
    }

    /// The next fault, if the consumer in `slot` has had the messages from before it.
    #[inline]
    pub fn due_fault(&self, slot: usize, subscription: Option<u32>) -> Option<Error> {
        if self.header.peers.fault_count.get() == 0 {
            return None;
        }
        self.find_due_fault(slot, Reader::OfFaults(subscription))
    }

    #[cold]
    fn find_due_fault(&self, slot: usize, reader: Reader) -> Option<Error> {
        let count = self.header.peers.fault_count.get();
        let is_due = |number| {
            let next = self.next_message(slot);
            next == 0 || self.region.block(next).stamp.get() > self.fault(number).after.get()
        };
        loop {
            let fault = self.fault(self.next_untold(reader, count, is_due)?);
            if fault.is_undecided.get() == 0 || !self.is_fed_by_creator() {
                return Some(Self::error_of(fault));
            }
        }
    }

    /// Then the workers that were handed the channel are its consumers, and one that fails is no
    /// reason for the others to stop.
    fn is_fed_by_creator(&self) -> bool {
        let creator = self.header.peers.creator.get();
        self.present().any(|slot| {
            slot.serial.get() == creator && slot.is_sending() && !slot.plays(Role::Getter)
        })
    }

    /// The next fault, whatever is queued.
    pub fn next_fault(&self) -> Option<Error> {
        let count = self.header.peers.fault_count.get();
        let number = self.next_untold(Reader::OfFaults(None), count, |_| true)?;
        Some(Self::error_of(self.fault(number)))
    }

    fn error_of(fault: &Fault) -> Error {
        let pid = known_pid(fault.pid.get());
        let cells = fault.text.iter().take(fault.length.get() as usize);
        let bytes: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        match fault.source.get() {
            RAISED => Error::ProducerFailed(text, pid),
            _ => Error::PeerDied(text, pid),
        }
    }

    pub fn record_dead_consumer(&self, slot: &Slot) {
        let (header, death) = (self.header, slot.serial.get() << 32 | slot.pid.get());
        let count = header.death_count.get();
        let is_repeat = count != 0 && header.deaths[place(count - 1)].get() == death;
        if !is_repeat && header.ended.get() == 0 {
            header.deaths[place(count)].set(death);
            header.death_count.set(count + 1);
        }
    }

    pub fn next_dead_consumer(&self) -> Option<Error> {
        let number = self.next_untold(Reader::OfDeaths, self.header.death_count.get(), |_| true)?;
        let pid = self.header.deaths[place(number)].get() as u32;
        Some(Error::PeerDied(format!("a consumer (pid {pid}) died"), Some(pid)))
    }

    fn next_untold(&self, reader: Reader, count: u64, is_due: impl Fn(u64) -> bool) -> Option<u64> {
        if count == 0 {
            return None;
        }
        TOLD.with_borrow_mut(|told| {
            let told = told.entry((self.header.id.get(), reader)).or_default();
            let number = count.saturating_sub(KEPT_FAULTS).max(*told);
            if number >= count || !is_due(number) {
                return None;
            }
            *told = number + 1;
            Some(number)
        })
    }
}

/// Drops the middle of a text that is too long.
fn abridge(text: &[u8]) -> Vec<u8> {
    const GAP: &[u8] = b"\n[...]\n";
    if text.len() <= FAULT_TEXT {
        return text.to_vec();
    }
    let half = (FAULT_TEXT - GAP.len()) / 2;
    [&text[..half], GAP, &text[text.len() - half..]].concat()
}
