//! Declared producers. With `Settings::producers`, the stream ends when that many have finished.

use std::sync::Arc;

use crate::layout::{RAISED, Role};
use crate::locked::LockTimeout;
use crate::peers::local::PeerId;
use crate::{Endpoint, Error, Result};

/// One of the channel's declared producers. Dropping it without calling `end` is logged as a
/// failure.
pub struct Producer {
    endpoint: Arc<Endpoint>,
    /// `None` once the producer has ended.
    peer_id: Option<PeerId>,
}

impl Producer {
    pub fn begin(endpoint: Arc<Endpoint>) -> Result<Self> {
        let peer_id = endpoint.peer_id()?;
        if endpoint.header().ended.get() != 0 {
            return Err(Error::Ended);
        }
        endpoint.peer.slot(peer_id).entered.increment();
        endpoint.take_part(peer_id);
        Ok(Self { endpoint, peer_id: Some(peer_id) })
    }

    /// Ends the producer. If there is a `failure`, consumers get it after the messages that are
    /// queued now.
    pub fn end(mut self, failure: Option<&str>) -> Result<()> {
        self.settle(failure)
    }

    fn settle(&mut self, failure: Option<&str>) -> Result<()> {
        let peer = &self.endpoint.peer;
        // A forked child inherits this value, but must not end its parent's producer.
        let Some(peer_id) =
            self.peer_id.take().filter(|&peer_id| peer.peer_id().ok() == Some(peer_id))
        else {
            return Ok(());
        };
        if let Some(text) = failure {
            peer.lock(LockTimeout::Long)?.record_failure(RAISED, std::process::id().into(), text);
        }
        self.endpoint.drop_role(Role::Sender, peer_id);
        peer.slot(peer_id).settled.increment();
        // The sweep ends the stream if this was the last producer. If the lock is busy, the next
        // periodic sweep does so.
        if let Ok(locked) = peer.lock(LockTimeout::Brief) {
            locked.sweep();
        }
        Ok(())
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        // If this fails, the producer is still reported when its process ends.
        let _ = self.settle(Some("a producer was abandoned before it finished"));
    }
}
