//! Sending and receiving.
//!
//! Each has a `_now` form that makes no system call to speak of and never waits for a peer's
//! progress, and a blocking form that waits for one slice and returns `None` to be called again.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use crate::gate::Gate;
use crate::layout::{Field, Role, Subscriber};
use crate::locked::{Locked, Patience};
use crate::member::Membership;
use crate::pool::{LARGEST_BLOCK, footprint};
use crate::{Bell, Draft, Endpoint, Error, Lease, Result, Ticket, Wait};

/// Larger messages take long enough to write that the blocking form's extra work is free.
const QUICK_LENGTH: usize = 32 << 10;
/// How long consumers get to drop what they hold before a writer runs out of memory.
const MEMORY_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

impl Endpoint {
    #[inline]
    pub fn reserve_now(&self, length: usize) -> Result<Option<Draft<'_>>> {
        let membership = self.join_as(Role::Putter)?;
        if length >= QUICK_LENGTH || self.header().peers.is_sweep_due() {
            return Ok(None);
        }
        let Ok(locked) = self.member.lock(Patience::Brief) else { return Ok(None) };
        if locked.is_full() {
            return Ok(None);
        }
        let index = locked.reuse(length as u64, membership.slot);
        drop(locked);
        index.map(|index| Draft::new(&self.member, membership, index, length)).transpose()
    }

    /// Any length is admitted while the queue is under its capacity.
    pub fn reserve(&self, length: usize, wait: &mut Wait) -> Result<Option<Draft<'_>>> {
        let membership = self.join_as(Role::Putter)?;
        let (needed, limit) = (length as u64, self.header().max_bytes.get());
        if needed > LARGEST_BLOCK || footprint(needed) > limit {
            return Err(Error::TooLarge { needed, limit });
        }
        wait.slice(&self.header().writable, &self.member.for_room, Error::Full, |wait| {
            loop {
                let shortage = match self.allocate(length, membership, wait) {
                    Err(Error::Os(error))
                        if matches!(
                            error.kind(),
                            ErrorKind::StorageFull | ErrorKind::OutOfMemory
                        ) =>
                    {
                        Error::NoSpace { needed }
                    }
                    Err(shortage @ (Error::OverLimit { .. } | Error::TooManyBlocks)) => shortage,
                    outcome => return outcome,
                };
                if matches!(shortage, Error::TooManyBlocks) || !self.member.evict_one() {
                    return self.endure(shortage, wait).map(|()| None);
                }
            }
        })
    }

    /// `None` if the queue is at its capacity.
    fn allocate(
        &self,
        length: usize,
        membership: Membership,
        wait: &Wait,
    ) -> Result<Option<Draft<'_>>> {
        let locked = self.member.lock(Patience::Slice)?;
        // Senders look too, so that a death is logged ahead of the messages that follow it.
        locked.sweep_if_due();
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        if locked.is_full() {
            return self.check_consumers(&locked, wait).map(|()| None);
        }
        let index = locked.allocate(length as u64, membership.slot)?;
        drop(locked);
        Draft::new(&self.member, membership, index, length)?.backed().map(Some)
    }

    /// Decides whether memory is worth waiting for, and fails with `shortage` if not.
    fn endure(&self, shortage: Error, wait: &mut Wait) -> Result<()> {
        let locked = self.member.lock(Patience::Slice)?;
        // Set before the sweep, which clears it if it frees anything.
        locked.header.starved.set(1);
        locked.sweep();
        if locked.header.busy.idle_bytes.get() != 0 && !matches!(shortage, Error::TooManyBlocks) {
            locked.header.starved.set(0);
            // A block has just come free. As after a stall, even a late caller tries again.
            return Err(Error::Stalled);
        }
        if locked.has_traffic() {
            wait.hopeless_since = None;
            return self.check_consumers(&locked, wait);
        }
        let since = *wait.hopeless_since.get_or_insert_with(Instant::now);
        if wait.is_over() || since.elapsed() >= MEMORY_GRACE {
            locked.header.starved.set(0);
            return Err(shortage);
        }
        Ok(())
    }

    fn check_consumers(&self, locked: &Locked, wait: &Wait) -> Result<()> {
        match locked.missing_consumer(wait.is_forever(), self.name().is_some()) {
            Some(error) if wait.may_block() => Err(error),
            _ => Ok(()),
        }
    }

    #[inline]
    fn subscriber(&self) -> Option<&Subscriber> {
        let slot = self.subscribed_as?.slot;
        Some(&self.member.region.topic()?.subscribers[slot])
    }

    #[inline]
    fn readable(&self) -> &Gate {
        self.subscriber().map_or(&self.header().readable, |it| &it.readable)
    }

    /// Has `bell` rung once, when the call that is waiting is worth making again: perhaps now.
    pub fn ring_when_ready(&self, direction: Direction, bell: &Bell) {
        let Ok(_locked) = self.membership().and_then(|_| self.member.lock(Patience::Brief)) else {
            return;
        };
        match (direction, self.subscriber()) {
            (Direction::Send, _) => self.header().for_room.leave(bell.token()),
            (Direction::Receive, None) => self.header().for_messages.leave(bell.token()),
            (Direction::Receive, Some(subscriber)) => subscriber.bell.set(bell.token()),
        }
    }

    /// Whether `bell` has yet to be rung for that. It takes no lock.
    pub fn is_yet_to_ring(&self, direction: Direction, bell: &Bell) -> bool {
        let is_left = |cell: &Field| cell.get() == bell.token();
        match (direction, self.subscriber()) {
            (Direction::Send, _) => self.header().for_room.tokens.iter().any(is_left),
            (Direction::Receive, None) => self.header().for_messages.tokens.iter().any(is_left),
            (Direction::Receive, Some(subscriber)) => is_left(&subscriber.bell),
        }
    }

    #[inline]
    pub fn receive_now(&self) -> Result<Option<Lease>> {
        let membership = self.join_as(Role::Getter)?;
        if !self.readable().is_open() || self.header().peers.is_sweep_due() {
            return Ok(None);
        }
        let Ok(locked) = self.member.lock(Patience::Brief) else { return Ok(None) };
        let index = self.take(&locked, membership)?;
        let next = locked.header.busy.head.get();
        drop(locked);
        if next != 0 {
            self.member.region.prefetch(next);
        }
        index.map(|index| Lease::new(&self.member, index)).transpose()
    }

    /// A failure comes after the messages that were sent before it, once for each thread.
    #[inline]
    fn take(&self, locked: &Locked, membership: Membership) -> Result<Option<u64>> {
        match locked.due_fault(membership.slot, self.subscribed_as.map(|it| it.serial)) {
            Some(fault) => Err(fault),
            None => locked.take(membership.slot),
        }
    }

    /// Messages and failures in their order, then the end.
    pub fn receive(&self, wait: &mut Wait) -> Result<Option<Lease>> {
        let membership = self.join_as(Role::Getter)?;
        wait.slice(self.readable(), &self.member.for_messages, Error::Empty, |_| {
            let locked = self.member.lock(Patience::Slice)?;
            if locked.sweep_if_due() {
                locked.write_off_absent_producers();
            }
            let news = match self.take(&locked, membership) {
                Ok(Some(index)) => {
                    drop(locked);
                    return Lease::new(&self.member, index).map(Some);
                }
                Ok(None) => {
                    locked.write_off_absent_producers();
                    locked.note_last_holder();
                    let ended = (locked.header.ended.get() != 0).then_some(Error::Ended);
                    self.take(&locked, membership).err().or(ended)
                }
                Err(error) => Some(error),
            };
            drop(locked);
            // The sweep may have freed a dead process's blocks.
            self.member.trim();
            news.map_or(Ok(None), Err)
        })
    }

    pub fn redeem(&self, ticket: Ticket) -> Result<Lease> {
        let slot = self.membership()?.slot;
        self.member.lock(Patience::Long)?.unpark(ticket.index, ticket.stamp, slot)?;
        Lease::new(&self.member, ticket.index)
    }

    /// Frees the parked blocks of processes that have gone, and counts them.
    pub fn discard_orphans(&self) -> Result<usize> {
        self.membership()?;
        let count = self.member.lock(Patience::Long)?.discard_orphans();
        self.member.trim();
        Ok(count)
    }
}
