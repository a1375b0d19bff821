//! The log of failed producers, which every consuming thread reads once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::layout::{ABSENT, FAULT_TEXT, Fault, KEPT_FAULTS, RAISED};
use crate::locked::Locked;

thread_local! {
    /// How many faults this thread has been told of, by channel ID.
    static TOLD: RefCell<HashMap<u64, u64>> = RefCell::default();
}

impl Locked<'_> {
    /// The log has one entry more than it shows, so that a half-written one is never read.
    fn fault(&self, number: u64) -> &Fault {
        &self.header.peers.faults[(number % (KEPT_FAULTS + 1)) as usize]
    }

    pub fn record_fault(&self, source: u64, text: &str) {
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
        self.header.peers.fault_count.set(count + 1);
    }

    pub fn next_fault(&self) -> Option<Error> {
        let count = self.header.peers.fault_count.get();
        if count == 0 {
            return None;
        }
        let number = TOLD.with_borrow_mut(|told| {
            let told = told.entry(self.header.id.get()).or_default();
            let number = count.saturating_sub(KEPT_FAULTS).max(*told);
            *told = count.min(number + 1);
            (number < count).then_some(number)
        })?;
        let fault = self.fault(number);
        let cells = fault.text.iter().take(fault.length.get() as usize);
        let bytes: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        Some(match fault.source.get() {
            RAISED => Error::ProducerFailed(text),
            _ => Error::PeerDied(text),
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
