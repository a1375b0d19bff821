//! Declared producers, whose end the consumers wait for.

use std::sync::Arc;

use crate::layout::{RAISED, Role};
use crate::locked::Patience;
use crate::member::Seat;
use crate::{Endpoint, Error, Result};

/// Counts as one of the channel's producers. Dropping it unfinished is a failure.
pub struct Producer {
    endpoint: Arc<Endpoint>,
    /// `None` once settled.
    seat: Option<Seat>,
}

impl Producer {
    pub fn begin(endpoint: Arc<Endpoint>) -> Result<Self> {
        let seat = endpoint.seat()?;
        if endpoint.header().ended.get() != 0 {
            return Err(Error::Ended);
        }
        endpoint.member.slot(seat).entered.increment();
        endpoint.take_part(seat);
        Ok(Self { endpoint, seat: Some(seat) })
    }

    /// Consumers get `failure`, if any, after the messages that are queued.
    pub fn end(mut self, failure: Option<&str>) -> Result<()> {
        self.settle(failure)
    }

    fn settle(&mut self, failure: Option<&str>) -> Result<()> {
        let member = &self.endpoint.member;
        // A forked child's copy is not the producer.
        let Some(seat) = self.seat.take().filter(|&seat| member.seat().ok() == Some(seat)) else {
            return Ok(());
        };
        if let Some(text) = failure {
            member.lock(Patience::Long)?.record_fault(RAISED, text);
        }
        self.endpoint.drop_role(Role::Putter, seat);
        member.slot(seat).settled.increment();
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
