//! Sending and receiving.
//!
//! Each has two forms. The `_now` form is the fast path: it normally makes no system call, and
//! returns `None` rather than wait for a peer. The blocking form waits for at most one slice (see
//! [`Wait`]), and returns `None` if it must be called again.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use crate::layout::{Field, Role, Subscriber};
use crate::locked::{LockTimeout, Locked};
use crate::peers::local::PeerId;
use crate::pool::allocator::{LARGEST_BLOCK, min_pool_size};
use crate::queue::event::Event;
use crate::{Draft, Endpoint, Error, Lease, Result, Ticket, Wait, WakeSocket};

/// Messages of this length or more skip the fast path. Writing them takes so long that the blocking
/// form's overhead does not matter.
const FAST_PATH_LIMIT: usize = 32 << 10;
/// How long a sender that is out of memory waits for consumers to drop messages before it fails.
const MEMORY_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

impl Endpoint {
    #[inline]
    pub fn reserve_now(&self, length: usize) -> Result<Option<Draft<'_>>> {
        let peer_id = self.join_as(Role::Sender)?;
        if length >= FAST_PATH_LIMIT || self.header().peers.is_sweep_due() {
            return Ok(None);
        }
        let Ok(locked) = self.peer.lock(LockTimeout::Brief) else { return Ok(None) };
        if locked.is_full() {
            return Ok(None);
        }
        let index = locked.reuse(length as u64, peer_id.slot);
        drop(locked);
        index.map(|index| Draft::new(&self.peer, peer_id, index, length)).transpose()
    }

    /// Allocates a block for a message. While the queue is below its capacity, a message of any
    /// length is accepted.
    pub fn reserve(&self, length: usize, wait: &mut Wait) -> Result<Option<Draft<'_>>> {
        let peer_id = self.join_as(Role::Sender)?;
        let (needed, limit) = (length as u64, self.header().max_bytes.get());
        if needed > LARGEST_BLOCK || min_pool_size(needed) > limit {
            return Err(Error::TooLarge { needed, limit });
        }
        wait.slice(&self.header().writable, &self.peer.capacity_waiters, Error::Full, |wait| {
            loop {
                let shortage = match self.allocate(length, peer_id, wait) {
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
                if matches!(shortage, Error::TooManyBlocks) || !self.peer.evict_one() {
                    return self.wait_for_memory(shortage, wait).map(|()| None);
                }
            }
        })
    }

    /// Returns `None` if the queue is full.
    fn allocate(&self, length: usize, peer_id: PeerId, wait: &Wait) -> Result<Option<Draft<'_>>> {
        let locked = self.peer.lock(LockTimeout::Slice)?;
        // Senders sweep too, so that a death is logged before the messages that are sent after it.
        locked.sweep_if_due();
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        if locked.is_full() {
            return self.check_consumers(&locked, wait).map(|()| None);
        }
        let index = locked.allocate(length as u64, peer_id.slot)?;
        drop(locked);
        Draft::new(&self.peer, peer_id, index, length)?.backed().map(Some)
    }

    /// Called when memory has run out. Returns `Ok` if the sender should wait for some to be freed,
    /// and fails with `shortage` if waiting is pointless.
    fn wait_for_memory(&self, shortage: Error, wait: &mut Wait) -> Result<()> {
        let locked = self.peer.lock(LockTimeout::Slice)?;
        // Set the flag before the sweep, which clears it again if it frees a block.
        locked.header.is_out_of_memory.set(1);
        locked.sweep();
        if locked.header.hot.idle_bytes.get() != 0 && !matches!(shortage, Error::TooManyBlocks) {
            locked.header.is_out_of_memory.set(0);
            // A block has just been freed. `Stalled` makes the caller retry at once, even if its
            // deadline has passed.
            return Err(Error::Stalled);
        }
        if locked.has_traffic() {
            wait.out_of_memory_since = None;
            return self.check_consumers(&locked, wait);
        }
        let since = *wait.out_of_memory_since.get_or_insert_with(Instant::now);
        if wait.is_over() || since.elapsed() >= MEMORY_GRACE {
            locked.header.is_out_of_memory.set(0);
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
        Some(&self.peer.region.broadcast()?.subscribers[slot])
    }

    #[inline]
    fn readable(&self) -> &Event {
        self.subscriber().map_or(&self.header().readable, |subscriber| &subscriber.readable)
    }

    /// Arranges for `socket` to be woken once, when sending or receiving is worth trying again. If
    /// that is so already, it is woken as this call releases the lock.
    pub fn wake_when_ready(&self, direction: Direction, socket: &WakeSocket) {
        let Ok(_locked) = self.peer_id().and_then(|_| self.peer.lock(LockTimeout::Brief)) else {
            return;
        };
        match (direction, self.subscriber()) {
            (Direction::Send, _) => self.header().capacity_waiters.add(socket.token()),
            (Direction::Receive, None) => self.header().message_waiters.add(socket.token()),
            (Direction::Receive, Some(subscriber)) => subscriber.wake_token.set(socket.token()),
        }
    }

    /// Whether `socket` is still registered by `wake_when_ready`, and so has not been woken for
    /// this endpoint. This takes no lock.
    pub fn is_waiting_for_wake(&self, direction: Direction, socket: &WakeSocket) -> bool {
        let is_ours = |cell: &Field| cell.get() == socket.token();
        match (direction, self.subscriber()) {
            (Direction::Send, _) => self.header().capacity_waiters.tokens.iter().any(is_ours),
            (Direction::Receive, None) => self.header().message_waiters.tokens.iter().any(is_ours),
            (Direction::Receive, Some(subscriber)) => is_ours(&subscriber.wake_token),
        }
    }

    #[inline]
    pub fn receive_now(&self) -> Result<Option<Lease>> {
        let peer_id = self.join_as(Role::Receiver)?;
        if !self.readable().is_set() || self.header().peers.is_sweep_due() {
            return Ok(None);
        }
        let Ok(locked) = self.peer.lock(LockTimeout::Brief) else { return Ok(None) };
        let index = self.take(&locked, peer_id)?;
        let next = locked.header.hot.head.get();
        drop(locked);
        if next != 0 {
            self.peer.region.prefetch(next);
        }
        index.map(|index| Lease::new(&self.peer, index)).transpose()
    }

    /// Takes the next message, or fails with a peer's failure. A failure comes after the messages
    /// that were sent before it, and is reported once to each thread.
    #[inline]
    fn take(&self, locked: &Locked, peer_id: PeerId) -> Result<Option<u64>> {
        match locked.due_failure(peer_id.slot, self.subscribed_as.map(|id| id.serial)) {
            Some(failure) => Err(failure),
            None => locked.take(peer_id.slot),
        }
    }

    /// Receives the next message or failure. Fails with `Error::Ended` once the stream has ended
    /// and neither is left.
    pub fn receive(&self, wait: &mut Wait) -> Result<Option<Lease>> {
        let peer_id = self.join_as(Role::Receiver)?;
        wait.slice(self.readable(), &self.peer.message_waiters, Error::Empty, |_| {
            let locked = self.peer.lock(LockTimeout::Slice)?;
            if locked.sweep_if_due() {
                locked.write_off_absent_producers();
            }
            let error = match self.take(&locked, peer_id) {
                Ok(Some(index)) => {
                    drop(locked);
                    return Lease::new(&self.peer, index).map(Some);
                }
                Ok(None) => {
                    locked.write_off_absent_producers();
                    locked.note_last_holder();
                    let ended = (locked.header.ended.get() != 0).then_some(Error::Ended);
                    self.take(&locked, peer_id).err().or(ended)
                }
                Err(error) => Some(error),
            };
            drop(locked);
            // The sweep may have freed a dead peer's blocks, leaving too much memory idle.
            self.peer.trim();
            error.map_or(Ok(None), Err)
        })
    }

    /// Receives a parked message.
    pub fn redeem(&self, ticket: Ticket) -> Result<Lease> {
        let slot = self.peer_id()?.slot;
        self.peer.lock(LockTimeout::Long)?.unpark(ticket.index, ticket.stamp, slot)?;
        Lease::new(&self.peer, ticket.index)
    }

    /// Frees the parked blocks of processes that have gone, and counts them.
    pub fn discard_orphans(&self) -> Result<usize> {
        self.peer_id()?;
        let count = self.peer.lock(LockTimeout::Long)?.discard_orphans();
        self.peer.trim();
        Ok(count)
    }
}
