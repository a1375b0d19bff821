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

use crate::layout::{ATTACHED, FORKED, LEAVING, LEFT, PINNED, Role};
use crate::locked::Patience;
use crate::member::{Member, Membership};
use crate::region::Region;
use crate::{Result, sys};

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
        Ok(self.add(Member::new(Arc::new(region), name, false)?))
    }

    /// A further member beside `first`. Each has one bit to hold a block with.
    pub fn join_again(&mut self, first: &Member) -> Result<Arc<Member>> {
        Ok(self.add(Member::new(first.region.clone(), first.name.clone(), true)?))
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
            !member.is_extra && member.region.header().id.get() == id && member.membership().is_ok()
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

struct ChildMembership {
    member: Arc<Member>,
    membership: Result<(Membership, File)>,
}

thread_local! {
    static FORKING: RefCell<Option<(Vec<ChildMembership>, Registry)>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    // This fails only for a thread that forks while it is being torn down.
    let _ = FORKING.try_with(|forking| {
        let registry = Registry(MEMBERS.lock().unwrap_or_else(PoisonError::into_inner));
        let children = registry.members().map(admit_child).collect();
        forking.replace(Some((children, registry)));
    });
}

fn admit_child(member: Arc<Member>) -> ChildMembership {
    let parent = match member.membership() {
        Ok(parent) => parent,
        Err(cause) => return ChildMembership { member, membership: Err(cause) },
    };
    let membership = Membership::claim(&member.region, Patience::Slice);
    let child = membership.as_ref().map_or(PINNED, |(membership, _)| membership.slot);
    for (_, block) in member.region.blocks() {
        // What an extra member holds may be queued as well.
        if block.is_held_by(parent.slot) && (member.is_extra || block.stamp.get() == 0) {
            block.hold(child);
        }
    }
    if let Ok((membership, _)) = membership
        && member.endpoints.load(Relaxed) != 0
    {
        member.slot(membership).flags.set(ATTACHED | FORKED);
    }
    ChildMembership { member, membership }
}

extern "C" fn in_parent() {
    drop(FORKING.try_with(RefCell::take));
}

extern "C" fn in_child() {
    let Ok(Some((children, _registry))) = FORKING.try_with(RefCell::take) else { return };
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
