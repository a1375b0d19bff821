//! The channels open in this process, and what happens to them at `fork` and at exit.
//!
//! A child inherits its parent's leases, and their blocks must outlive the parent's use of them.
//! So the parent makes the child a holder *before* forking. If the fork fails, that looks like a
//! child that died.

use std::cell::RefCell;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use crate::layout::{ATTACHED, FAILED, FORKED, IN_DOUBT, LEAVING, LEFT, PINNED, Role, WRITING};
use crate::locked::Patience;
use crate::member::{Member, Membership, Purpose};
use crate::private::Received;
use crate::region::Region;
use crate::{Error, Result, sys};

static MEMBERS: Mutex<Vec<Weak<Member>>> = Mutex::new(Vec::new());

/// While this exists no thread can fork, so no child can inherit a serial being made.
pub struct Registry(MutexGuard<'static, Vec<Weak<Member>>>);

impl Registry {
    pub fn lock() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions of a library that is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(MEMBERS.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn join(&mut self, region: Region, name: Option<PathBuf>) -> Result<Arc<Member>> {
        Ok(self.add(Member::new(Arc::new(region), name, None)?))
    }

    /// A further member beside `first`. Each has one bit to hold a block with.
    pub fn join_again(&mut self, first: &Arc<Member>, purpose: Purpose) -> Result<Arc<Member>> {
        let extra = Some((purpose, first.clone()));
        Ok(self.add(Member::new(first.region.clone(), first.name.clone(), extra)?))
    }

    fn add(&mut self, member: Arc<Member>) -> Arc<Member> {
        self.0.retain(|member| member.strong_count() != 0);
        self.0.push(Arc::downgrade(&member));
        member
    }

    fn members(&self) -> impl Iterator<Item = Arc<Member>> {
        self.0.iter().filter_map(Weak::upgrade)
    }

    pub fn find(&self, id: u64) -> Option<Arc<Member>> {
        self.members().find(|member| {
            member.extra.is_none()
                && member.region.header().id.get() == id
                && member.membership().is_ok()
        })
    }
}

/// Says that this process is exiting in good order, so that its end is not taken for a death.
/// Its endpoints go on working, for the sake of threads that are still running.
pub fn prepare_to_exit() {
    let registry = Registry::lock();
    for member in registry.members() {
        let Ok(membership) = member.membership() else { continue };
        let slot = member.slot(membership);
        slot.flags.raise(LEAVING);
        if slot.plays(Role::Getter) {
            member.region.header().gone_consumer.set(slot.pid.get());
            member.region.header().peers.consumer_gone.raise(LEFT);
        }
        member.remove_if_deserted();
    }
}

/// Tells the consumers that may be waiting for this process that it is exiting with an error.
pub fn report_failure(text: &str) {
    let registry = Registry::lock();
    for member in registry.members() {
        let Ok(slot) = member.membership().map(|it| member.slot(it)) else { continue };
        let is_invited = slot.is_invited() || slot.flags.has(IN_DOUBT);
        if slot.flags.has(ATTACHED | IN_DOUBT)
            && !slot.flags.has(FAILED)
            && !slot.is_producing()
            && let Ok(locked) = member.lock(Patience::Long)
            && locked.note_failure(slot, slot.plays(Role::Putter), is_invited, text)
        {
            slot.flags.raise(FAILED);
        }
    }
}

struct ChildMembership {
    member: Arc<Member>,
    membership: Result<(Membership, File)>,
}

thread_local! {
    static FORKING: RefCell<Option<(Vec<ChildMembership>, Received, Registry)>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    // This fails only for a thread that forks while it is being torn down.
    let _ = FORKING.try_with(|forking| {
        let registry = Registry(MEMBERS.lock().unwrap_or_else(PoisonError::into_inner));
        let mut children = Vec::new();
        for member in registry.members() {
            let membership = match &member.extra {
                Some((Purpose::Subscription, first)) => {
                    bequeath_messages(&member, first, &children);
                    Err(Error::Inherited("subscription"))
                }
                _ => admit_child(&member),
            };
            children.push(ChildMembership { member, membership });
        }
        let mut received = Received::lock();
        received.make_private(false);
        forking.replace(Some((children, received, registry)));
    });
}

fn admit_child(member: &Member) -> Result<(Membership, File)> {
    let parent = member.membership()?;
    let membership = Membership::claim(&member.region, Patience::Slice);
    let child = membership.as_ref().map_or(PINNED, |(membership, _)| membership.slot);
    // What is written in place, or came from a broadcast, may be queued as well as held.
    let may_be_queued = member.extra.is_some() || member.region.topic().is_some();
    for (_, block) in member.region.blocks().filter(|(_, block)| block.is_held_by(parent.slot)) {
        let stamp = block.stamp.get();
        if stamp == 0 || (may_be_queued && stamp != WRITING) {
            block.hold(child);
        }
    }
    if let Ok((membership, _)) = membership
        && member.endpoints.load(Relaxed) != 0
    {
        member.slot(membership).flags.set(ATTACHED | FORKED);
    }
    membership
}

/// A child cannot use a subscription, so it takes no slot for one. Its `first` member holds the
/// messages that it inherits, for as long as that lasts.
fn bequeath_messages(subscription: &Member, first: &Arc<Member>, children: &[ChildMembership]) {
    let Ok(parent) = subscription.membership() else { return };
    let heir = children.iter().find(|child| Arc::ptr_eq(&child.member, first));
    let slot = heir.and_then(|heir| heir.membership.as_ref().ok()).map_or(PINNED, |it| it.0.slot);
    for (_, block) in subscription.region.blocks() {
        if block.is_held_by(parent.slot) {
            block.hold(slot);
        }
    }
}

extern "C" fn in_parent() {
    drop(FORKING.try_with(RefCell::take));
}

extern "C" fn in_child() {
    let Ok(Some((children, mut received, _registry))) = FORKING.try_with(RefCell::take) else {
        return;
    };
    received.make_private(true);
    for ChildMembership { member, membership } in children {
        let (membership, holder) = match membership {
            Ok(claimed) => claimed,
            Err(cause) => {
                member.take_up(Err(cause), None);
                continue;
            }
        };
        let proof = sys::bind_to_process(&holder).ok();
        if proof.is_none() {
            // The descriptor holds the serial too, if less safely.
            std::mem::forget(holder);
        }
        member.take_up(Ok(membership), proof);
    }
}
