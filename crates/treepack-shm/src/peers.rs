//! Noticing who has gone, and what that means for the stream.

use crate::faults::known_pid;
use crate::layout::{ABSENT, DIED, FAILED, FORKED, LEFT, Peers, RAISED, Role, Slot, TOOK_PART};
use crate::locked::Locked;
use crate::{Error, sys};

const SWEEP_EVERY_MS: u64 = 40;

impl Peers {
    /// Looking for the dead takes a system call for each member, so a busy channel does it seldom.
    #[inline]
    pub fn is_sweep_due(&self) -> bool {
        sys::now_ms().abs_diff(self.last_sweep.get()) >= SWEEP_EVERY_MS
    }
}

impl Locked<'_> {
    pub fn members(&self) -> impl Iterator<Item = &Slot> {
        self.header.peers.slots.iter().filter(|slot| slot.serial.get() != 0)
    }

    pub fn present(&self) -> impl Iterator<Item = &Slot> {
        self.members().filter(|slot| slot.is_present())
    }

    pub fn is_anyone_present(&self) -> bool {
        self.present().next().is_some()
    }

    /// Returns whether it swept.
    pub fn sweep_if_due(&self) -> bool {
        let is_due = self.header.peers.is_sweep_due();
        if is_due {
            self.sweep();
        }
        is_due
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
        let (serial, pid) = (slot.serial.get(), slot.pid.get());
        let died = slot.is_present() && !slot.flags.has(FAILED);
        if slot.is_producing() || (died && slot.plays(Role::Putter)) {
            let text = format!("a producer (pid {pid}) ended without finishing");
            self.record_fault(serial, pid, &text);
        } else if died && slot.plays(Role::Getter) {
            self.record_dead_consumer(slot);
            if self.present().count() == 2 && self.region.topic().is_none() {
                peers.killed_holder.set(serial << 32 | pid);
            }
        } else if slot.is_invited() {
            // A process that dies as it relieves its invitation counts once.
            if self.members().any(|it| it.is_invited() && it.stand_in.get() == serial) {
                return;
            }
            let stand_in = self.members().find(|it| it.serial.get() == slot.stand_in.get());
            stand_in.inspect(|it| it.withdraw_invitation());
            if died {
                self.record_undecided_fault(serial, pid, &self.describe_early_death(pid));
            }
            if died || slot.flags.has(FAILED) {
                peers.failed_invited.increment();
            }
            peers.absent_invited.increment();
        } else if died && !slot.flags.has(FORKED | TOOK_PART) {
            peers.killed_holder.set(serial << 32 | pid);
        }
        if died && slot.plays(Role::Getter) {
            self.header.gone_consumer.set(pid);
            peers.consumer_gone.raise(DIED);
        }
    }

    fn describe_early_death(&self, pid: u64) -> String {
        let who = known_pid(pid).map_or(String::new(), |pid| format!(" (pid {pid})"));
        let text = format!("a process{who} that was handed the channel died before it used it");
        match self.missing_producers() {
            0 => text,
            _ => format!("{}: {text}", self.describe_absence(1)),
        }
    }

    fn describe_absence(&self, count: u64) -> String {
        format!("{count} of the {} declared producers never began", self.header.producers.get())
    }

    /// Logs that the member in `slot` raised, if consumers may be waiting for it. Returns whether so.
    pub fn note_failure(&self, slot: &Slot, is_sender: bool, is_invited: bool, text: &str) -> bool {
        if is_sender {
            self.record_fault(RAISED, slot.pid.get(), text);
        } else if is_invited || !slot.flags.has(FORKED | TOOK_PART) {
            self.record_undecided_fault(RAISED, slot.pid.get(), text);
        } else {
            return false;
        }
        true
    }

    /// Reports a holder that was killed before it sent anything, once nobody else could send.
    pub fn note_last_holder(&self) {
        let killed = self.header.peers.killed_holder.get();
        let only_waits =
            |slot: &Slot| slot.is_bystander() || (slot.plays(Role::Getter) && !slot.is_sending());
        if killed != 0 && self.present().all(only_waits) {
            let pid = u64::from(killed as u32);
            let text = format!("the last other holder of the channel (pid {pid}) was killed");
            self.record_fault(killed >> 32, pid, &text);
            self.header.peers.killed_holder.set(0);
        }
    }

    fn vacate(&self, number: usize, slot: &Slot) {
        slot.flags.set(0);
        slot.stand_in.set(0);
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

    /// How many declared producers have yet to begin.
    pub fn missing_producers(&self) -> u64 {
        let peers = &self.header.peers;
        let entered: u64 = peers.slots.iter().map(|slot| slot.entered.get()).sum();
        self.header.producers.get().saturating_sub(entered + peers.written_off.get())
    }

    /// Gives up on a missing producer for each invited member that went without taking part, once
    /// no other is left to take its place.
    pub fn write_off_absent_producers(&self) {
        let peers = &self.header.peers;
        let invited = peers.absent_invited.get();
        // Before counting the missing: a producer begins first, and then stops being invited.
        if self.header.producers.get() == 0 || invited == 0 || self.members().any(Slot::is_invited)
        {
            return;
        }
        let absent = self.missing_producers().min(invited);
        if absent == 0 {
            return;
        }
        if absent > peers.failed_invited.get() {
            let text = format!(
                "{}: a process that was handed the channel ended before it entered producer()",
                self.describe_absence(absent)
            );
            self.record_fault(ABSENT, 0, &text);
        }
        peers.written_off.add(absent);
        peers.absent_invited.set(0);
        peers.failed_invited.set(0);
        self.sweep();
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
        let only_writers = self.present().all(Slot::is_sending);
        (forever && !is_named && someone_went && only_writers)
            .then(|| gone("the channel is full and every process that could read it has gone", 0))?
    }
}
