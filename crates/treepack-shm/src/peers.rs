//! Noticing who has gone, and what that means for the stream.

use crate::faults::known_pid;
use crate::layout::{ABSENT, ATTACHED, DIED, FORKED, LEAVING, LEFT, Role, Slot, TOOK_PART};
use crate::locked::Locked;
use crate::{Error, sys};

const SWEEP_EVERY_MS: u64 = 40;
/// How long a declared producer may stay unaccounted for, as between two tasks of a pool.
const ABSENCE_MS: u64 = 200;

impl Locked<'_> {
    pub fn members(&self) -> impl Iterator<Item = &Slot> {
        self.header.peers.slots.iter().filter(|slot| slot.serial.get() != 0)
    }

    fn present(&self) -> impl Iterator<Item = &Slot> {
        self.members().filter(|slot| slot.is_present())
    }

    pub fn is_anyone_present(&self) -> bool {
        self.present().next().is_some()
    }

    pub fn sweep_if_due(&self) {
        if sys::now_ms().abs_diff(self.header.peers.last_sweep.get()) >= SWEEP_EVERY_MS {
            self.sweep();
        }
    }

    /// Clears away the dead, and ends the stream if its producers are all accounted for.
    pub fn sweep(&self) {
        let peers = &self.header.peers;
        peers.last_sweep.set(sys::now_ms());
        for (number, slot) in peers.slots.iter().enumerate() {
            let serial = slot.serial.get();
            if serial != 0 && !sys::is_held(&self.region.file, serial as u32) {
                self.note_departure(slot);
                self.vacate(number, slot);
            }
        }
        let wanted = self.header.producers.get();
        let settled: u64 = peers.slots.iter().map(|slot| slot.settled.get()).sum();
        if wanted != 0
            && settled + peers.written_off.get() >= wanted
            && !self.members().any(Slot::is_producing)
        {
            self.header.ended.set(1);
        }
    }

    fn note_departure(&self, slot: &Slot) {
        let peers = &self.header.peers;
        let died = slot.flags.get() & (ATTACHED | LEAVING) == ATTACHED;
        if slot.is_producing() || (died && slot.plays(Role::Putter)) {
            let text = format!("a producer (pid {}) ended without finishing", slot.pid.get());
            self.record_fault(slot.serial.get(), slot.pid.get(), &text);
        } else if died && slot.plays(Role::Getter) {
            self.record_dead_consumer(slot);
        } else if slot.plays(Role::Invited) {
            peers.absent_invited.increment();
        } else if !slot.flags.has(TOOK_PART) && (died || slot.flags.has(FORKED)) {
            peers.absent_others.increment();
        }
        if died && slot.plays(Role::Getter) {
            self.header.gone_consumer.set(slot.pid.get());
            peers.consumer_gone.raise(DIED);
        }
    }

    fn vacate(&self, number: usize, slot: &Slot) {
        slot.flags.set(0);
        for role in &slot.roles {
            role.set(0);
        }
        slot.settled.set(slot.entered.get());
        if let Some(topic) = self.region.topic() {
            topic.subscribers[number].mode.set(0);
            self.retire(topic);
        }
        for (index, block) in self.region.blocks() {
            if block.is_held_by(number) {
                block.let_go(number);
            }
            // Also when it was not held: the process may have let go without the lock, then died.
            self.free_if_unused(index);
        }
        slot.serial.set(0);
    }

    /// Reports declared producers that have not begun, once a process that may have been one has
    /// gone and no other is in sight.
    pub fn write_off_absent_producers(&self) {
        let peers = &self.header.peers;
        let (invited, others) = (peers.absent_invited.get(), peers.absent_others.get());
        let wanted = self.header.producers.get();
        if wanted == 0 || invited + others == 0 {
            return;
        }
        let entered: u64 = peers.slots.iter().map(|slot| slot.entered.get()).sum();
        let owed = wanted.saturating_sub(entered + peers.written_off.get());
        let only_consumers =
            self.present().all(|slot| slot.plays(Role::Getter) && !slot.is_producing());
        let absent = if self.present().any(|slot| slot.plays(Role::Invited)) {
            0
        } else if only_consumers {
            owed.min(invited + others)
        } else {
            owed.min(invited)
        };
        let (now, since) = (sys::now_ms(), peers.suspected_since.get());
        if absent == 0 {
            peers.suspected_since.set(0);
        } else if since == 0 {
            peers.suspected_since.set(now);
        } else if now.abs_diff(since) >= ABSENCE_MS {
            let text = format!(
                "{absent} of the {wanted} declared producers never began: a process that had the \
                 channel ended before it entered producer()"
            );
            self.record_fault(ABSENT, 0, &text);
            peers.written_off.add(absent);
            peers.absent_invited.set(0);
            peers.absent_others.set(others.saturating_sub(absent.saturating_sub(invited)));
            peers.suspected_since.set(0);
            self.sweep();
        }
    }

    /// Why nobody will make room, if that is so. The weaker signs count only for a writer that
    /// would otherwise wait `forever`.
    pub fn missing_consumer(&self, forever: bool, is_named: bool) -> Option<Error> {
        let peers = &self.header.peers;
        let gone = |why: &str, pid| Some(Error::PeerDied(why.into(), known_pid(pid)));
        if let Some(topic) = self.region.topic() {
            return gone(self.missing_subscriber(topic).filter(|_| forever)?, 0);
        }
        if self.present().any(|slot| slot.plays(Role::Getter)) {
            return None;
        }
        if peers.consumer_gone.has(DIED) {
            return gone(
                "the channel is full and its last consumer died",
                self.header.gone_consumer.get(),
            );
        }
        if forever && peers.consumer_gone.has(LEFT) {
            return gone(
                "the channel is full and its last consumer has exited",
                self.header.gone_consumer.get(),
            );
        }
        let someone_went = peers.absent_invited.get() != 0
            || self.present().all(|slot| slot.serial.get() != peers.creator.get());
        let only_writers =
            self.present().all(|slot| slot.plays(Role::Putter) || slot.is_producing());
        (forever && !is_named && someone_went && only_writers)
            .then(|| gone("the channel is full and every process that could read it has gone", 0))?
    }
}
