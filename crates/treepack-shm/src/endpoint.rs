//! Opening and closing a channel. `transfer` adds sending and receiving.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use crate::fork::Registry;
use crate::layout::{
    ATTACHED, BROADCAST_MAGIC, DIED, Header, IN_DOUBT, MAGIC, PINNED_MAGIC, Role, TOOK_PART,
};
use crate::locked::Patience;
use crate::member::{Invitation, Member, Membership};
use crate::region::Region;
use crate::{Error, Result, Usage, sys};

#[derive(Debug, Default, Clone, Copy)]
pub struct Settings {
    /// Writers wait while this many bytes are published and not yet received.
    pub capacity: Option<u64>,
    /// The most memory that blocks and their descriptors may take.
    pub max_bytes: Option<u64>,
    /// The stream ends when this many declared producers have.
    pub producers: Option<u64>,
    /// Whether members may hand its pages to a device. See [`Backing`](crate::Backing).
    pub pinned: bool,
    pub is_broadcast: bool,
    /// The first message of a broadcast waits for this many subscriptions.
    pub subscribers: Option<u64>,
}

/// One handle on a channel, for any number of threads. A forked child may go on using it.
pub struct Endpoint {
    pub(crate) member: Arc<Member>,
    /// For each role, the serial under which this endpoint took it, which a child does not share.
    roles: [AtomicU32; 3],
    closed: AtomicBool,
    /// Set if it is a subscription. A forked child has another membership, and so is none.
    pub(crate) subscribed_as: Option<Membership>,
    /// The member that holds the blocks that are written in place. Set with the registry locked.
    pub(crate) keeper: OnceLock<Arc<Member>>,
}

impl Endpoint {
    /// A channel without a name. `defaults` are the capacity and `max_bytes` if not set.
    pub fn create(settings: Settings, defaults: (u64, u64)) -> Result<Self> {
        Self::found(sys::anonymous_file()?, None, settings, defaults)
    }

    pub(crate) fn found(
        file: File,
        name: Option<PathBuf>,
        settings: Settings,
        (capacity, max_bytes): (u64, u64),
    ) -> Result<Self> {
        let capacity = settings.capacity.unwrap_or(capacity);
        let magic = match settings {
            Settings { is_broadcast: true, .. } => BROADCAST_MAGIC,
            Settings { pinned: true, .. } => PINNED_MAGIC,
            _ => MAGIC,
        };
        let region =
            Region::create(file, capacity, settings.max_bytes.unwrap_or(max_bytes), magic)?;
        if let Some(topic) = region.topic() {
            topic.wanted.set(settings.subscribers.unwrap_or(0));
        }
        region.header().producers.set(settings.producers.unwrap_or(0));
        let mut registry = Registry::lock();
        let member = registry.join(region, name)?;
        member.region.header().peers.creator.set(member.membership()?.serial.into());
        Self::new(&registry, member)
    }

    /// Another handle on a channel that this process has open.
    pub fn find(id: u64) -> Result<Self> {
        let registry = Registry::lock();
        Self::new(&registry, registry.find(id).ok_or(Error::Gone)?)
    }

    /// Joins channel `id` through any descriptor of its file, which stays the caller's.
    pub fn attach(descriptor: RawFd, id: u64, name: Option<PathBuf>) -> Result<Self> {
        let mut registry = Registry::lock();
        if let Some(member) = registry.find(id) {
            return Self::new(&registry, member);
        }
        let file = sys::reopen(&descriptor)?;
        if Region::identify(&file)? != Some(id) {
            return Err(Error::Gone);
        }
        let member = registry.join(Region::map(file)?, name)?;
        Self::new(&registry, member)
    }

    pub(crate) fn new(_: &Registry, member: Arc<Member>) -> Result<Self> {
        member.slot(member.membership()?).flags.raise(ATTACHED);
        member.endpoints.fetch_add(1, Relaxed);
        Ok(Self {
            member,
            roles: Default::default(),
            closed: AtomicBool::new(false),
            subscribed_as: None,
            keeper: OnceLock::new(),
        })
    }

    /// Checks `settings` against the channel's. Only `producers` and `subscribers` may be declared late.
    pub(crate) fn agree_on(&self, settings: Settings) -> Result<()> {
        let header = self.header();
        let topic = self.member.region.topic();
        if topic.is_some() != settings.is_broadcast {
            return Err(Error::OtherKind(if topic.is_some() { "Broadcast" } else { "Channel" }));
        }
        if settings.pinned && !header.is_pinned() {
            return Err(Error::NotPinned);
        }
        let fields = [
            ("capacity", &header.capacity, settings.capacity),
            ("max_bytes", &header.max_bytes, settings.max_bytes),
            ("producers", &header.producers, settings.producers),
        ];
        let wanted = topic.map(|topic| ("subscribers", &topic.wanted, settings.subscribers));
        for (name, field, asked) in fields.into_iter().chain(wanted) {
            if let Some(asked) = asked
                && !field.replace(0, asked)
                && field.get() != asked
            {
                return Err(Error::Mismatch { name, actual: field.get(), asked });
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        self.member.region.header()
    }

    pub fn id(&self) -> u64 {
        self.header().id.get()
    }

    pub fn name(&self) -> Option<&Path> {
        self.member.name.as_deref()
    }

    #[inline]
    pub(crate) fn membership(&self) -> Result<Membership> {
        if self.closed.load(Relaxed) {
            return Err(Error::Closed);
        }
        let membership = self.member.membership()?;
        if self.subscribed_as.is_some_and(|own| own != membership) {
            return Err(Error::Inherited("subscription"));
        }
        Ok(membership)
    }

    #[inline]
    pub(crate) fn join_as(&self, role: Role) -> Result<Membership> {
        let membership = self.membership()?;
        if self.roles[role as usize].load(Relaxed) != membership.serial {
            self.take_role(role, membership);
        }
        Ok(membership)
    }

    #[cold]
    fn take_role(&self, role: Role, membership: Membership) {
        if self.roles[role as usize].swap(membership.serial, Relaxed) != membership.serial {
            self.member.slot(membership).roles[role as usize].increment();
        }
        if let Role::Getter = role {
            self.header().peers.consumer_gone.set(0);
            self.header().peers.had_consumer.set(1);
            self.take_part(membership);
        }
    }

    fn plays(&self, role: Role, membership: Membership) -> bool {
        self.roles[role as usize].load(Relaxed) == membership.serial
    }

    /// Returns whether this endpoint had the role.
    pub(crate) fn drop_role(&self, role: Role, membership: Membership) -> bool {
        let had = self.roles[role as usize].swap(0, Relaxed) == membership.serial;
        if had {
            self.member.slot(membership).roles[role as usize].decrement();
        }
        had
    }

    pub(crate) fn take_part(&self, membership: Membership) {
        self.member.slot(membership).flags.raise(TOOK_PART);
        self.drop_role(Role::Invited, membership);
    }

    pub fn invite(&self) -> Result<Invitation> {
        self.membership()?;
        let _no_forks = Registry::lock();
        Invitation::new(&self.member)
    }

    /// Says that this handle was passed here on purpose, so it may be a declared producer's, and
    /// relieves the invitation with that serial. Its descriptor must still be open.
    pub fn arrive_invited(&self, invitation: Option<u32>) -> Result<()> {
        let membership = self.membership()?;
        // With the lock, a sweep sees either the stand-in or this member as invited.
        let _locked = self.member.lock(Patience::Slice);
        if let Some(serial) = invitation {
            self.member.slot(membership).stand_in.set(serial.into());
        }
        self.join_as(Role::Invited)?;
        let mut slots = self.header().peers.slots.iter();
        let stand_in = invitation.and_then(|it| slots.find(|slot| slot.serial.get() == it.into()));
        if let Some(slot) = stand_in {
            slot.withdraw_invitation();
        }
        Ok(())
    }

    /// Ends the stream for everyone. What is queued can still be received.
    pub fn shut_down(&self) -> Result<()> {
        self.membership()?;
        let locked = self.member.lock(Patience::Long)?;
        locked.sweep();
        locked.header.ended.set(1);
        Ok(())
    }

    pub fn queued(&self) -> Result<u64> {
        self.membership()?;
        // The lock matters only in that taking it repairs the count after a crash.
        let _locked = self.member.lock(Patience::Slice);
        Ok(self.header().busy.queued.get())
    }

    /// Fails with the next death or failure of a peer that this thread has not been told of.
    pub fn check(&self) -> Result<()> {
        self.membership()?;
        let locked = match self.member.lock(Patience::Slice) {
            Err(Error::Stalled) => return Ok(()),
            locked => locked?,
        };
        locked.sweep();
        locked.write_off_absent_producers();
        locked.next_fault().or_else(|| locked.next_dead_consumer()).map_or(Ok(()), Err)
    }

    /// What the pool holds once the dead are cleared away.
    pub fn usage(&self) -> Result<Usage> {
        self.membership()?;
        self.member.lock(Patience::Long)?.sweep();
        self.member.trim();
        Ok(self.member.lock(Patience::Long)?.usage())
    }

    /// Consumers that may be waiting for this handle get `failure`.
    pub fn report(&self, failure: &str) {
        if let Ok(membership) = self.membership() {
            let plays = |role| self.plays(role, membership);
            let (slot, peers) = (self.member.slot(membership), &self.header().peers);
            if let Ok(locked) = self.member.lock(Patience::Slice)
                && locked.note_failure(slot, plays(Role::Putter), plays(Role::Invited), failure)
                && plays(Role::Invited)
            {
                peers.failed_invited.increment();
                self.decline_invitation(membership);
            }
        }
    }

    /// Reports `failure` and closes. If this was the last consumer, waiting writers are told.
    pub fn abandon(&self, failure: &str) {
        self.report(failure);
        if let Ok(membership) = self.membership()
            && self.drop_role(Role::Getter, membership)
        {
            self.header().gone_consumer.set(std::process::id().into());
            self.header().peers.consumer_gone.raise(DIED);
        }
        self.close();
    }

    fn decline_invitation(&self, membership: Membership) {
        if self.drop_role(Role::Invited, membership) {
            self.member.slot(membership).flags.raise(TOOK_PART);
            self.header().peers.absent_invited.increment();
        }
    }

    /// Closes while an exception is being handled. A worker that was launched with the channel stays
    /// a member, so that it can still tell the consumers if that exception ends it.
    pub fn close_in_doubt(&self) {
        if let Ok(membership) = self.membership()
            && (self.plays(Role::Putter, membership) || self.plays(Role::Invited, membership))
            && let slot = self.member.slot(membership)
            && slot.stand_in.get() != 0
        {
            slot.flags.raise(IN_DOUBT);
            std::mem::forget(self.member.clone());
        }
        self.close();
    }

    /// Detaches. Leases stay valid, and threads that wait here get `Closed`.
    pub fn close(&self) {
        if self.closed.swap(true, Relaxed) {
            return;
        }
        let _registry = Registry::lock();
        let is_last = self.member.endpoints.fetch_sub(1, Relaxed) == 1;
        let Ok(membership) = self.member.membership() else { return };
        if self.subscribed_as == Some(membership) {
            self.unsubscribe(membership.slot);
        }
        self.drop_role(Role::Putter, membership);
        self.drop_role(Role::Getter, membership);
        self.decline_invitation(membership);
        if is_last {
            self.member.slot(membership).flags.lower(ATTACHED);
            self.member.remove_if_deserted();
        }
    }
}

impl AsRawFd for Endpoint {
    fn as_raw_fd(&self) -> RawFd {
        self.member.region.file.as_raw_fd()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
        // A thread that raced with `close` may have taken a role since.
        if let Ok(membership) = self.member.membership() {
            self.drop_role(Role::Putter, membership);
            self.drop_role(Role::Getter, membership);
        }
    }
}
