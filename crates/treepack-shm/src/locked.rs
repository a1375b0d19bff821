//! Possession of the lock. `pool`, `queue`, `topic`, `peers`, `faults` and `repair` add to it.

use crate::layout::Header;
use crate::lock::Acquired;
use crate::region::Region;
use crate::{Error, Result, bell, sys};

/// How long to wait for a living owner, in probes of 10 ms.
#[derive(Clone, Copy)]
pub enum Patience {
    /// The caller has another way to go on.
    Brief = 1,
    /// The caller tries again once it has seen to its signals and deadline.
    Slice = 5,
    /// The caller can only fail.
    Long = 500,
}

pub struct Locked<'a> {
    pub region: &'a Region,
    pub header: &'a Header,
}

impl<'a> Locked<'a> {
    #[inline]
    pub fn acquire(region: &'a Region, serial: u32, patience: Patience) -> Result<Self> {
        let header = region.header();
        let is_alive = |owner| sys::is_held(&region.file, owner);
        let Some(acquired) = header.busy.lock.acquire(serial, patience as u32, is_alive) else {
            return Err(Error::Stalled);
        };
        let locked = Self { region, header };
        if acquired == Acquired::Abandoned || header.needs_repair.get() != 0 {
            locked.repair();
        }
        Ok(locked)
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let header = self.header;
        if std::thread::panicking() {
            header.needs_repair.raise(1);
        }
        let ended = header.ended.get() != 0;
        let has_room = self.is_worth_refilling() && header.starved.get() == 0;
        let has_news = ended || header.busy.queued.get() != 0;
        let wake_reader = header.readable.set(has_news);
        let wake_writer = header.writable.set(ended || has_room);
        let (mut subscribers, mut bells) = (Vec::new(), Vec::new());
        if has_news {
            header.for_messages.take_all(&mut bells);
        }
        if ended || has_room {
            header.for_room.take_all(&mut bells);
        }
        if let Some(topic) = self.region.topic() {
            topic.set_gates(self.region, ended, &mut subscribers, &mut bells);
        }
        #[cfg(test)]
        crate::tests::crash_point();
        header.busy.lock.release();
        #[cfg(test)]
        crate::tests::crash_point();
        if wake_reader {
            header.readable.wake();
        }
        if wake_writer {
            header.writable.wake();
        }
        for gate in subscribers {
            gate.wake();
        }
        if !bells.is_empty() {
            bell::ring(bells);
        }
    }
}
