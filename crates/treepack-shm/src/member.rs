//! This process's place in one channel, shared by all its endpoints and leases.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use crate::layout::{ATTACHED, BACKED, Role, Slot};
use crate::lock::MAX_SERIAL;
use crate::locked::{Locked, Patience};
use crate::region::Region;
use crate::sys::Mapping;
use crate::views::Views;
use crate::wait::Spinner;
use crate::{Error, Result, sys};

/// Free blocks keep this much memory, or twice the capacity if that is more.
const IDLE_BUDGET: u64 = 256 << 20;

/// Above every `errno`, and below every packed membership.
const STALLED: u64 = 1 << 31;
const INHERITED: u64 = STALLED - 1;

#[cold]
fn left_out(cause: u64) -> Error {
    match cause {
        0 => Error::TooManyMembers,
        STALLED => Error::Stalled,
        INHERITED => Error::Inherited("subscription"),
        errno => Error::LeftOut(std::io::Error::from_raw_os_error(errno as i32)),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Membership {
    pub serial: u32,
    pub slot: usize,
}

impl Membership {
    /// A new serial and slot, which live as long as the returned description.
    pub fn claim(region: &Region, patience: Patience) -> Result<(Self, File)> {
        let peers = &region.header().peers;
        let serial = u32::try_from(peers.serials.increment()).ok().filter(|&t| t <= MAX_SERIAL);
        let serial = serial.ok_or(Error::TooManyMembers)?;
        let holder = sys::hold_serial(&region.file, serial)?;
        let vacancy = || {
            (peers.slots.iter())
                .position(|slot| slot.serial.get() == 0 && slot.serial.replace(0, serial.into()))
        };
        let mut slot = vacancy();
        if slot.is_none() {
            Locked::acquire(region, serial, patience)?.sweep();
            slot = vacancy();
        }
        Ok((Self { serial, slot: slot.ok_or(Error::TooManyMembers)? }, holder))
    }
}

/// Why a process has a further member, whose blocks are counted apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Subscription,
    /// It holds the blocks that are written in place.
    Keeper,
}

pub struct Member {
    pub region: Arc<Region>,
    /// For a further member of this process: what it is for, and the first.
    pub extra: Option<(Purpose, Arc<Member>)>,
    pub name: Option<PathBuf>,
    /// Replaced in a forked child. In one that got no membership, the top half is zero and the rest is
    /// the `errno` of the cause, if that had one.
    membership: AtomicU64,
    /// Holds the serial. Touched only with the registry locked, as is `endpoints`.
    proof: Mutex<Option<Mapping>>,
    pub endpoints: AtomicUsize,
    pub for_messages: Spinner,
    pub for_room: Spinner,
    pub views: Views,
    /// Some of the blocks whose pages this process has already mapped for writing.
    written: [AtomicU64; 64],
}

impl Member {
    /// To be called with the registry locked, so that no child inherits the new serial number.
    pub fn new(
        region: Arc<Region>,
        name: Option<PathBuf>,
        extra: Option<(Purpose, Arc<Member>)>,
    ) -> Result<Arc<Self>> {
        let (membership, holder) = Membership::claim(&region, Patience::Long)?;
        let proof = sys::bind_to_process(&holder)?;
        let member = Arc::new(Self {
            region,
            extra,
            name,
            membership: AtomicU64::new(0),
            proof: Mutex::new(None),
            endpoints: AtomicUsize::new(0),
            for_messages: Spinner::default(),
            for_room: Spinner::default(),
            views: Views::default(),
            written: std::array::from_fn(|_| AtomicU64::new(0)),
        });
        member.take_up(Ok(membership), Some(proof));
        Ok(member)
    }

    pub fn take_up(&self, membership: Result<Membership>, proof: Option<Mapping>) {
        let taken = membership.as_ref().ok().copied();
        let packed = match membership {
            Ok(membership) => u64::from(membership.serial) << 32 | membership.slot as u64,
            Err(Error::Os(error) | Error::LeftOut(error)) => {
                error.raw_os_error().unwrap_or(0) as u64
            }
            Err(Error::Stalled) => STALLED,
            Err(Error::Inherited(_)) => INHERITED,
            Err(_) => 0,
        };
        self.membership.store(packed, Relaxed);
        if let Some(membership) = taken {
            self.slot(membership).pid.set(std::process::id().into());
        }
        let mut ours = self.proof.lock().unwrap_or_else(PoisonError::into_inner);
        // Any old proof is the parent's: it is not mapped here, and its address may be reused.
        std::mem::forget(std::mem::replace(&mut *ours, proof));
    }

    #[inline]
    pub fn membership(&self) -> Result<Membership> {
        match self.membership.load(Relaxed) {
            cause @ 0..=STALLED => Err(left_out(cause)),
            packed => {
                Ok(Membership { serial: (packed >> 32) as u32, slot: packed as u32 as usize })
            }
        }
    }

    pub fn slot(&self, membership: Membership) -> &Slot {
        &self.region.header().peers.slots[membership.slot]
    }

    #[inline]
    pub fn lock(&self, patience: Patience) -> Result<Locked<'_>> {
        Locked::acquire(&self.region, self.membership()?.serial, patience)
    }

    /// Lets go of a block. It cannot fail, and waits only briefly.
    #[inline]
    pub fn release(&self, index: u64) {
        if self.let_go(index, 0) {
            self.trim();
        }
    }

    /// Returns whether too much memory is now idle.
    #[inline]
    fn let_go(&self, index: u64, refund: u64) -> bool {
        let Ok(membership) = self.membership() else { return false };
        let (header, block) = (self.region.header(), self.region.block(index));
        let is_stalled = header.needs_repair.get() != 0;
        let locked = (!is_stalled).then(|| self.lock(Patience::Brief).ok()).flatten();
        if refund != 0 {
            block.charge.set(0);
        }
        block.let_go(membership.slot);
        let Some(locked) = locked else {
            header.needs_repair.raise(1);
            return false;
        };
        if refund != 0 {
            header.charged.sub(refund);
        }
        locked.free_if_unused(index);
        self.is_hoarding()
    }

    pub fn is_hoarding(&self) -> bool {
        let header = self.region.header();
        header.busy.idle_bytes.get() > IDLE_BUDGET.max(header.capacity.get().saturating_mul(2))
    }

    #[cold]
    pub fn trim(&self) {
        while self.is_hoarding() && self.evict_one() {}
    }

    /// Gives one idle block's memory back, if there is one.
    pub fn evict_one(&self) -> bool {
        let victim = || self.lock(Patience::Brief).ok()?.evict(self.membership().ok()?.slot);
        victim().map(|index| self.discard(index)).is_some()
    }

    /// Lets go of a block that only this process holds, and gives its memory back.
    pub fn discard(&self, index: u64) {
        let block = self.region.block(index);
        block.charge.lower(BACKED);
        self.region.header().generation(index).increment();
        sys::punch(&self.region.file, block.offset(), block.size());
        self.let_go(index, block.charged());
    }

    /// Notes that this process writes to a block, and returns whether it is known to have before.
    pub fn revisits(&self, index: u64, membership: Membership) -> bool {
        let mark = u64::from(membership.serial) << 32 | index;
        self.written[index as usize % self.written.len()].swap(mark, Relaxed) == mark
    }
}

/// A member that stands in for a process being launched, so that its death is noticed even if it
/// never gets as far as opening the channel.
///
/// Let the process inherit the descriptor, then drop this.
pub struct Invitation {
    holder: File,
    region: Arc<Region>,
    membership: Membership,
}

impl Invitation {
    pub(crate) fn new(member: &Member) -> Result<Self> {
        let (membership, holder) = Membership::claim(&member.region, Patience::Long)?;
        member.slot(membership).pid.set(0);
        member.slot(membership).roles[Role::Invited as usize].set(1);
        member.slot(membership).flags.set(ATTACHED);
        Ok(Self { holder, region: member.region.clone(), membership })
    }

    pub fn serial(&self) -> u32 {
        self.membership.serial
    }

    /// Names the process that was launched, or with `None` says that none was.
    pub fn settle(&self, pid: Option<u32>) {
        let slot = &self.region.header().peers.slots[self.membership.slot];
        match pid {
            Some(pid) => slot.pid.set(pid.into()),
            None => slot.withdraw_invitation(),
        }
    }
}

impl AsRawFd for Invitation {
    fn as_raw_fd(&self) -> RawFd {
        self.holder.as_raw_fd()
    }
}
