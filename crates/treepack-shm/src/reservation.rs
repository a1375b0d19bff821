//! A message that its sender writes in place.

use std::sync::Arc;

use crate::fork::Registry;
use crate::locked::Patience;
use crate::member::{Membership, Purpose};
use crate::{Draft, Endpoint, Error, Lease, Result, Wait};

/// Its block is never reused while the lease lives, even once it has been sent and received.
pub struct Reservation {
    lease: Arc<Lease>,
    /// `None` once it is sent.
    membership: Option<Membership>,
}

impl Endpoint {
    /// The block goes to a further member, since this process may also come to receive it.
    pub fn keep(&self, draft: Draft) -> Result<Reservation> {
        let keeper = if let Some(keeper) = self.keeper.get() {
            keeper
        } else {
            let mut registry = Registry::lock();
            let member = registry.join_again(&self.member, Purpose::Keeper)?;
            self.keeper.get_or_init(|| member)
        };
        let membership = Some(keeper.membership()?);
        Ok(Reservation { lease: Arc::new(draft.keep(keeper)?), membership })
    }
}

impl Reservation {
    pub fn lease(&self) -> Arc<Lease> {
        self.lease.clone()
    }

    /// One slice of waiting to queue the message. `None` means "call again".
    pub fn publish(&mut self, endpoint: &Endpoint, wait: &mut Wait) -> Result<Option<()>> {
        endpoint.membership()?;
        let member = &self.lease.member;
        if member.membership()? != self.membership.ok_or(Error::Spent)? {
            return Err(Error::Inherited("reservation"));
        }
        let Ok(locked) = member.lock(Patience::Brief) else {
            return wait.outlast_stall(Error::Full).map(|()| None);
        };
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        self.membership = None;
        locked.publish(self.lease.index, None);
        Ok(Some(()))
    }
}
