//! Declared producers, whose end the consumers wait for.

use std::sync::Arc;

use crate::layout::{RAISED, Role};
use crate::locked::Patience;
use crate::member::Membership;
use crate::{Endpoint, Error, Result};

/// Counts as one of the channel's producers. Dropping it unfinished is a failure.
pub struct Producer {
    endpoint: Arc<Endpoint>,
    /// `None` once settled.
    membership: Option<Membership>,
}

impl Producer {
    pub fn begin(endpoint: Arc<Endpoint>) -> Result<Self> {
        let membership = endpoint.membership()?;
        if endpoint.header().ended.get() != 0 {
            return Err(Error::Ended);
        }
        endpoint.member.slot(membership).entered.increment();
        endpoint.take_part(membership);
        Ok(Self { endpoint, membership: Some(membership) })
    }

    /// Consumers get `failure`, if any, after the messages that are queued.
    pub fn end(mut self, failure: Option<&str>) -> Result<()> {
        self.settle(failure)
    }

    fn settle(&mut self, failure: Option<&str>) -> Result<()> {
        let member = &self.endpoint.member;
        // A forked child's copy is not the producer.
        let Some(membership) = self
            .membership
            .take()
            .filter(|&membership| member.membership().ok() == Some(membership))
        else {
            return Ok(());
        };
        if let Some(text) = failure {
            member.lock(Patience::Long)?.record_fault(RAISED, std::process::id().into(), text);
        }
        self.endpoint.drop_role(Role::Putter, membership);
        member.slot(membership).settled.increment();
        // Without the lock, the next periodic sweep ends the stream instead.
        if let Ok(locked) = member.lock(Patience::Brief) {
            locked.sweep();
        }
        Ok(())
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        // If even this fails, the producer is reported when its process ends.
        let _ = self.settle(Some("a producer was abandoned before it finished"));
    }
}
