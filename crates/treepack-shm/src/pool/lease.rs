//! A block that this process holds: a `Draft` while it is written, and a `Lease` once received.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::layout::{BACKED, PAGE};
use crate::locked::LockTimeout;
use crate::peers::local::{LocalPeer, PeerId};
use crate::pool::received::Received;
use crate::pool::views::View;
use crate::queue::wait::Wait;
use crate::{Backing, Error, Result, os};

/// For a shorter message, the page faults cost less than the system call that would avoid them.
const PREFAULT_FROM: usize = 32 << 10;

/// A block that only its writer can see. Dropping it unpublished frees it.
///
/// It belongs to the process that reserved it: a forked child must not use its copy.
pub struct Draft<'a> {
    peer: &'a Arc<LocalPeer>,
    peer_id: PeerId,
    /// Zero once the block has been published, parked or discarded.
    index: u64,
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the pointer is into a mapping that `peer` keeps alive, and is valid on any thread.
unsafe impl Send for Draft<'_> {}

/// Identifies a parked message. [`Endpoint::redeem`](crate::Endpoint::redeem) accepts it once.
#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    pub index: u64,
    pub stamp: u64,
}

impl<'a> Draft<'a> {
    #[inline]
    pub(crate) fn new(
        peer: &'a Arc<LocalPeer>,
        peer_id: PeerId,
        index: u64,
        length: usize,
    ) -> Result<Self> {
        let block = peer.region.block(index);
        // Build the draft before mapping, so that its `Drop` frees the block if mapping fails.
        let mut draft = Self { peer, peer_id, index, start: NonNull::dangling(), length };
        draft.start = peer.region.payload(block)?;
        block.length.set(length as u64);
        Ok(draft)
    }

    /// Allocates the block's pages if it lacks them. This is the slow part of allocation, and runs
    /// without the lock.
    pub(crate) fn backed(mut self) -> Result<Self> {
        let block = self.peer.region.block(self.index);
        let is_fresh = !block.charge.has(BACKED);
        if is_fresh {
            let file = &self.peer.region.file;
            self.peer.region.header().generation(self.index).increment();
            os::prefer_huge_pages(file, block.offset(), self.start, block.charged());
            if let Err(error) = os::commit(file, block.offset(), block.charged()) {
                self.peer.discard(std::mem::take(&mut self.index));
                return Err(error.into());
            }
            block.charge.set_bits(BACKED);
        }
        if self.length >= PREFAULT_FROM
            && (!self.peer.has_written_before(self.index, self.peer_id) || is_fresh)
        {
            os::prefault(self.start, self.length);
        }
        Ok(self)
    }

    /// The message's bytes. They are not cleared, so they hold whatever was last written there.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = if self.index == 0 { 0 } else { self.length };
        // SAFETY: the range is mapped and its pages are allocated. No other peer can use the block
        // while this draft owns it, and afterwards the slice is empty.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), length) }
    }

    /// Returns an owner that keeps the addresses of [`Draft::bytes_mut`] mapped, even after the
    /// block is freed.
    pub fn mapping(&self) -> Arc<dyn Send + Sync> {
        self.peer.clone()
    }

    #[inline]
    pub fn backing(&self) -> Option<Backing> {
        Backing::of(self.peer, self.index, self.start)
    }

    /// Queues the message. Returns false if the lock stayed busy, in which case call `publish`.
    #[inline]
    pub fn publish_now(&mut self) -> Result<bool> {
        if self.index == 0 {
            return Err(Error::Spent);
        }
        let Ok(locked) = self.peer.lock(LockTimeout::Brief) else { return Ok(false) };
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        locked.publish(std::mem::take(&mut self.index), Some(self.peer_id.slot));
        Ok(true)
    }

    /// Tries to queue the message for one slice of `wait`. `None` means "call again".
    pub fn publish(&mut self, wait: &mut Wait) -> Result<Option<()>> {
        if self.publish_now()? {
            return Ok(Some(()));
        }
        wait.check_stall_deadline(Error::Full).map(|()| None)
    }

    /// Transfers the block to `reservation_peer`, another peer of this process.
    pub(crate) fn keep(self, reservation_peer: &Arc<LocalPeer>) -> Result<Lease> {
        let block = self.peer.region.block(self.index);
        block.add_holder(reservation_peer.peer_id()?.slot);
        // Clear `WRITING`: a reservation may be held for any length of time, so senders that are
        // out of memory must not wait for it.
        block.stamp.set(0);
        Ok(Lease {
            peer: reservation_peer.clone(),
            index: self.index,
            start: self.start,
            length: self.length,
            is_listed: false,
        })
    }

    /// Stores the message outside the queue until a process passes the ticket to
    /// `Endpoint::redeem`. The message outlives this process.
    pub fn park(mut self) -> Result<Ticket> {
        if self.index == 0 {
            return Err(Error::Spent);
        }
        let locked = self.peer.lock(LockTimeout::Long)?;
        let index = std::mem::take(&mut self.index);
        Ok(Ticket { index, stamp: locked.park(index, self.peer_id.slot, self.peer_id.serial) })
    }
}

impl Drop for Draft<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.index != 0 && self.peer.peer_id().ok() == Some(self.peer_id) {
            self.peer.release(self.index);
        }
    }
}

/// A received message. Its block is reused once this lease and its copies in forked children are
/// dropped.
pub struct Lease {
    pub(crate) peer: Arc<LocalPeer>,
    pub(crate) index: u64,
    start: NonNull<u8>,
    length: usize,
    /// Whether the block is listed in [`Received`], so that a fork makes it copy-on-write.
    is_listed: bool,
}

// SAFETY: the pointer is into a mapping that `peer` keeps alive, and is valid on any thread.
unsafe impl Send for Lease {}
// SAFETY: shared references only read the fields.
unsafe impl Sync for Lease {}

impl Lease {
    #[inline]
    pub(crate) fn new(peer: &Arc<LocalPeer>, index: u64) -> Result<Self> {
        let block = peer.region.block(index);
        let length = block.length.get().min(block.size()) as usize;
        let start = peer.region.payload(block)?;
        let is_listed = length >= PAGE as usize && peer.region.broadcast().is_none();
        if is_listed {
            Received::lock().add(&peer.region, index, start);
        }
        Ok(Self { peer: peer.clone(), index, start, length, is_listed })
    }

    /// Whether other subscribers read the same bytes.
    #[inline]
    pub fn is_broadcast(&self) -> bool {
        self.peer.region.broadcast().is_some()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped and its pages are allocated. No sender gets the block while
        // this lease holds it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }

    #[inline]
    pub fn backing(&self) -> Option<Backing> {
        Backing::of(&self.peer, self.index, self.start)
    }

    /// The message's bytes. The caller may write to them while no slice from `bytes` exists.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.length)
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if !self.is_listed {
            return self.peer.release(self.index);
        }
        let mut waiting = Vec::new();
        let is_free = Received::lock().remove(self.start, (&self.peer, self.index), &mut waiting);
        if is_free {
            self.peer.release(self.index);
        }
        for (peer, index) in waiting {
            peer.release(index);
        }
    }
}

/// A received message in a separate copy-on-write mapping, so that no other peer sees writes to it.
pub struct PrivateView {
    /// `None` only during `drop`.
    view: Option<View>,
    start: usize,
    lease: Lease,
}

impl PrivateView {
    /// Returns the lease as the error if the process cannot afford another mapping.
    pub fn new(lease: Lease) -> std::result::Result<Self, Lease> {
        match lease.peer.views.take(&lease.peer.region, lease.index) {
            Some(view) => {
                Ok(Self { start: view.as_ptr().expose_provenance(), view: Some(view), lease })
            }
            None => Err(lease),
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.lease.length
    }
}

impl Drop for PrivateView {
    fn drop(&mut self) {
        if let Some(view) = self.view.take() {
            self.lease.peer.views.give_back(self.lease.index, view, self.lease.length);
        }
    }
}
