//! A block in one process's hands: a `Draft` while it is written, a `Lease` once received.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::layout::{BACKED, PAGE};
use crate::locked::Patience;
use crate::member::{Member, Membership};
use crate::private::Received;
use crate::views::View;
use crate::wait::Wait;
use crate::{Backing, Error, Result, sys};

/// Below this, page faults cost less than asking to avoid them.
const PREFAULT_FROM: usize = 32 << 10;

/// A block that only its writer can see. Dropping it unpublished frees it.
///
/// It belongs to the process that reserved it: a forked child must not use its copy.
pub struct Draft<'a> {
    member: &'a Arc<Member>,
    membership: Membership,
    /// Zero once the block has passed on.
    index: u64,
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the pointer is into a mapping that `member` keeps, and belongs to no thread.
unsafe impl Send for Draft<'_> {}

/// Redeems one parked block, once.
#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    pub index: u64,
    pub stamp: u64,
}

impl<'a> Draft<'a> {
    #[inline]
    pub(crate) fn new(
        member: &'a Arc<Member>,
        membership: Membership,
        index: u64,
        length: usize,
    ) -> Result<Self> {
        let block = member.region.block(index);
        // Made first, so that a failure to map frees the block.
        let mut draft = Self { member, membership, index, start: NonNull::dangling(), length };
        draft.start = member.region.payload(block)?;
        block.length.set(length as u64);
        Ok(draft)
    }

    /// Puts memory behind the block. This is the slow part of allocation, and needs no lock.
    pub(crate) fn backed(mut self) -> Result<Self> {
        let block = self.member.region.block(self.index);
        let is_fresh = !block.charge.has(BACKED);
        if is_fresh {
            let file = &self.member.region.file;
            self.member.region.header().generation(self.index).increment();
            sys::prefer_huge_pages(file, block.offset(), self.start, block.charged());
            if let Err(error) = sys::commit(file, block.offset(), block.charged()) {
                self.member.discard(std::mem::take(&mut self.index));
                return Err(error.into());
            }
            block.charge.raise(BACKED);
        }
        if self.length >= PREFAULT_FROM
            && (!self.member.revisits(self.index, self.membership) || is_fresh)
        {
            sys::prefault(self.start, self.length);
        }
        Ok(self)
    }

    /// The block, still holding whatever was last written there.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = if self.index == 0 { 0 } else { self.length };
        // SAFETY: the range is mapped and backed, and no other holder has it until it passes on,
        // after which the slice is empty.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), length) }
    }

    /// Keeps the addresses of [`Draft::bytes_mut`] mapped, whatever becomes of the block.
    pub fn mapping(&self) -> Arc<dyn Send + Sync> {
        self.member.clone()
    }

    #[inline]
    pub fn backing(&self) -> Option<Backing> {
        Backing::of(self.member, self.index, self.start)
    }

    /// Queues the message. Returns false if the lock stayed busy; `publish` then waits for it.
    #[inline]
    pub fn publish_now(&mut self) -> Result<bool> {
        if self.index == 0 {
            return Err(Error::Spent);
        }
        let Ok(locked) = self.member.lock(Patience::Brief) else { return Ok(false) };
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        locked.publish(std::mem::take(&mut self.index), Some(self.membership.slot));
        Ok(true)
    }

    /// One slice of waiting to queue the message. `None` means "call again".
    pub fn publish(&mut self, wait: &mut Wait) -> Result<Option<()>> {
        if self.publish_now()? {
            return Ok(Some(()));
        }
        wait.outlast_stall(Error::Full).map(|()| None)
    }

    /// Passes the block to `keeper`, another member of this process.
    pub(crate) fn keep(self, keeper: &Arc<Member>) -> Result<Lease> {
        let block = self.member.region.block(self.index);
        block.hold(keeper.membership()?.slot);
        // It may be held for any length of time, so no writer should wait for its memory.
        block.stamp.set(0);
        Ok(Lease {
            member: keeper.clone(),
            index: self.index,
            start: self.start,
            length: self.length,
            is_listed: false,
        })
    }

    /// Keeps the message outside the queue, even past this process's end, for `Endpoint::redeem`.
    pub fn park(mut self) -> Result<Ticket> {
        if self.index == 0 {
            return Err(Error::Spent);
        }
        let locked = self.member.lock(Patience::Long)?;
        let index = std::mem::take(&mut self.index);
        Ok(Ticket {
            index,
            stamp: locked.park(index, self.membership.slot, self.membership.serial),
        })
    }
}

impl Drop for Draft<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.index != 0 && self.member.membership().ok() == Some(self.membership) {
            self.member.release(self.index);
        }
    }
}

/// A received message. Its block is reused once this and the copies in forked children are gone.
pub struct Lease {
    pub(crate) member: Arc<Member>,
    pub(crate) index: u64,
    start: NonNull<u8>,
    length: usize,
    /// Whether it is among the [`Received`].
    is_listed: bool,
}

// SAFETY: the pointer is into a mapping that `member` keeps, and belongs to no thread.
unsafe impl Send for Lease {}
// SAFETY: shared references only read the fields.
unsafe impl Sync for Lease {}

impl Lease {
    #[inline]
    pub(crate) fn new(member: &Arc<Member>, index: u64) -> Result<Self> {
        let block = member.region.block(index);
        let length = block.length.get().min(block.size()) as usize;
        let start = member.region.payload(block)?;
        let is_listed = length >= PAGE as usize && member.region.topic().is_none();
        if is_listed {
            Received::lock().add(&member.region, index, start);
        }
        Ok(Self { member: member.clone(), index, start, length, is_listed })
    }

    /// Whether other subscribers read the same bytes.
    #[inline]
    pub fn is_broadcast(&self) -> bool {
        self.member.region.topic().is_some()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped and backed, and no writer gets the block while it is held.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }

    #[inline]
    pub fn backing(&self) -> Option<Backing> {
        Backing::of(&self.member, self.index, self.start)
    }

    /// The message, which the holder may write to while no slice from `bytes` exists.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.length)
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if !self.is_listed {
            return self.member.release(self.index);
        }
        let mut waiting = Vec::new();
        let is_free = Received::lock().remove(self.start, (&self.member, self.index), &mut waiting);
        if is_free {
            self.member.release(self.index);
        }
        for (member, index) in waiting {
            member.release(index);
        }
    }
}

/// A received message at an address of its own, where writes reach nobody else.
pub struct PrivateView {
    /// `None` only while it is dropped.
    view: Option<View>,
    start: usize,
    lease: Lease,
}

impl PrivateView {
    /// Gives the lease back if the process can spare no mapping for it.
    pub fn new(lease: Lease) -> std::result::Result<Self, Lease> {
        match lease.member.views.take(&lease.member.region, lease.index) {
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
            self.lease.member.views.give_back(self.lease.index, view, self.lease.length);
        }
    }
}
