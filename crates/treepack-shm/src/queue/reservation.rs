//! A message that its sender writes in place.

use std::sync::Arc;

use crate::locked::LockTimeout;
use crate::peers::local::{PeerId, Purpose};
use crate::peers::registry::Registry;
use crate::{Draft, Endpoint, Error, Lease, Result, Wait};

/// A block that is being written in place. It is not reused while its lease lives, even after the
/// message has been sent and received, so a late write cannot reach another message.
pub struct Reservation {
    lease: Arc<Lease>,
    /// The peer that made the reservation, or `None` once the message is sent.
    peer_id: Option<PeerId>,
}

impl Endpoint {
    /// Turns a draft into a reservation. An extra peer holds the block, because this process may
    /// also receive the message, and each peer has only one holder bit.
    pub fn keep(&self, draft: Draft) -> Result<Reservation> {
        let reservation_peer = if let Some(reservation_peer) = self.reservation_peer.get() {
            reservation_peer
        } else {
            let mut registry = Registry::lock();
            let peer = registry.join_extra(&self.peer, Purpose::Reservations)?;
            self.reservation_peer.get_or_init(|| peer)
        };
        let peer_id = Some(reservation_peer.peer_id()?);
        Ok(Reservation { lease: Arc::new(draft.keep(reservation_peer)?), peer_id })
    }
}

impl Reservation {
    pub fn lease(&self) -> Arc<Lease> {
        self.lease.clone()
    }

    /// Tries to queue the message for one slice of `wait`. `None` means "call again".
    pub fn publish(&mut self, endpoint: &Endpoint, wait: &mut Wait) -> Result<Option<()>> {
        endpoint.peer_id()?;
        let peer = &self.lease.peer;
        if peer.peer_id()? != self.peer_id.ok_or(Error::Spent)? {
            return Err(Error::Inherited("reservation"));
        }
        let Ok(locked) = peer.lock(LockTimeout::Brief) else {
            return wait.check_stall_deadline(Error::Full).map(|()| None);
        };
        if locked.header.ended.get() != 0 {
            return Err(Error::Ended);
        }
        self.peer_id = None;
        locked.publish(self.lease.index, None);
        Ok(Some(()))
    }
}
