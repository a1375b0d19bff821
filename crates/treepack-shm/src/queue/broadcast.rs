//! A broadcast: the same queue, read with a cursor for each subscriber.

use crate::layout::{BroadcastState, IN_ORDER, LATEST, Role, Slot, Subscriber};
use crate::locked::{LockTimeout, Locked};
use crate::peers::local::Purpose;
use crate::peers::registry::Registry;
use crate::pool::region::Region;
use crate::queue::event::Event;
use crate::queue::wake_list::take_token;
use crate::{Endpoint, Error, Result};

impl BroadcastState {
    #[inline]
    pub fn awaits_subscribers(&self) -> bool {
        self.joined.get() < self.wanted.get()
    }

    fn subscribed(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribers
            .iter()
            .take(self.slot_limit.get() as usize)
            .filter(|subscriber| subscriber.mode.get() != 0)
    }

    fn in_order(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribed().filter(|subscriber| subscriber.mode.get() == IN_ORDER)
    }

    /// The block of the subscriber's next message, or zero.
    pub fn next_for(&self, region: &Region, subscriber: &Subscriber) -> u64 {
        match (subscriber.mode.get(), self.newest.get()) {
            (IN_ORDER, _) => subscriber.next.get(),
            (LATEST, newest @ 1..) if region.block(newest).stamp.get() > subscriber.seen.get() => {
                newest
            }
            _ => 0,
        }
    }

    /// Updates each subscriber's event. The events and event loops that the caller must wake after
    /// unlocking are added to `events` and `wake_tokens`.
    pub fn update_events<'a>(
        &'a self,
        region: &Region,
        ended: bool,
        events: &mut Vec<&'a Event>,
        wake_tokens: &mut Vec<u64>,
    ) {
        for subscriber in self.subscribed() {
            let is_readable = ended || self.next_for(region, subscriber) != 0;
            if subscriber.readable.update(is_readable) {
                events.push(&subscriber.readable);
            }
            if is_readable {
                take_token(&subscriber.wake_token, wake_tokens);
            }
        }
    }
}

impl Locked<'_> {
    /// Makes a newly queued message the newest, and the next one for subscribers that had caught
    /// up.
    pub fn offer_to_subscribers(&self, broadcast: &BroadcastState, index: u64) {
        let before = broadcast.newest.get();
        broadcast.newest.set(index);
        broadcast
            .in_order()
            .filter(|subscriber| subscriber.next.get() == 0)
            .for_each(|subscriber| subscriber.next.set(index));
        // If the previous newest message has left the queue, it was kept only for being the newest.
        if before != 0 && self.header.hot.head.get() == index {
            self.withdraw(before);
        }
        self.retire(broadcast);
    }

    /// Hands the subscriber in `slot` its next message.
    pub fn take_for(&self, broadcast: &BroadcastState, slot: usize) -> Result<Option<u64>> {
        let subscriber = &broadcast.subscribers[slot];
        let index = broadcast.next_for(self.region, subscriber);
        if index == 0 {
            return Ok(None);
        }
        let block = self.region.block(index);
        self.region.payload(block)?;
        block.add_holder(slot);
        subscriber.seen.set(block.stamp.get());
        if subscriber.mode.get() == IN_ORDER {
            subscriber.next.set(block.link.get());
            self.retire(broadcast);
        }
        Ok(Some(index))
    }

    /// Dequeues the messages that every in-order subscriber has received.
    pub fn retire(&self, broadcast: &BroadcastState) {
        while let head @ 1.. = self.header.hot.head.get()
            && broadcast.in_order().all(|subscriber| subscriber.next.get() != head)
        {
            self.remove_head();
            if head != broadcast.newest.get() {
                self.withdraw(head);
            }
        }
    }

    fn withdraw(&self, index: u64) {
        self.region.block(index).stamp.set(0);
        self.free_if_unused(index);
    }

    /// `queued` is the stamp and the block of each message, oldest first.
    pub fn repair_broadcast(&self, broadcast: &BroadcastState, queued: &[(u64, u64)]) {
        broadcast.newest.set(queued.last().map_or(0, |newest| newest.1));
        for subscriber in broadcast.in_order() {
            let unseen = queued.partition_point(|message| message.0 <= subscriber.seen.get());
            subscriber.next.set(queued.get(unseen).map_or(0, |message| message.1));
        }
        self.retire(broadcast);
    }

    /// Returns an error message if the first message waits for a subscription that can no longer
    /// come.
    pub fn missing_subscriber(&self, broadcast: &BroadcastState) -> Option<&'static str> {
        let may_subscribe =
            |slot: &Slot| slot.is_present() && slot.is_invited() && !slot.has_role(Role::Sender);
        (broadcast.awaits_subscribers()
            && self.header.peers.absent_invited.get() != 0
            && !self.peers().any(may_subscribe))
        .then_some("a process that had the broadcast ended before it subscribed")
    }
}

impl Endpoint {
    /// Returns an endpoint that receives every later message of this broadcast. With `latest`, it
    /// receives only the newest message each time.
    pub fn subscribe(&self, latest: bool) -> Result<Self> {
        self.peer_id()?;
        let broadcast = self.peer.region.broadcast().ok_or(Error::OtherKind("Channel"))?;
        let mut subscription = {
            let mut registry = Registry::lock();
            let peer = registry.join_extra(&self.peer, Purpose::Subscription)?;
            Self::new(&registry, peer)?
        };
        let peer_id = subscription.join_as(Role::Receiver)?;
        let (subscriber, locked) =
            (&broadcast.subscribers[peer_id.slot], self.peer.lock(LockTimeout::Long)?);
        broadcast.slot_limit.set(broadcast.slot_limit.get().max(peer_id.slot as u64 + 1));
        subscriber.seen.set(if latest { 0 } else { locked.header.hot.sequence.get() });
        subscriber.next.set(0);
        subscriber.mode.set(if latest { LATEST } else { IN_ORDER });
        broadcast.joined.add(1);
        subscription.subscribed_as = Some(peer_id);
        self.join_as(Role::Receiver)?;
        Ok(subscription)
    }

    /// This cannot fail, and waits only briefly: if the lock stays busy, it leaves the rest to a
    /// repair.
    pub(crate) fn unsubscribe(&self, slot: usize) {
        let Some(broadcast) = self.peer.region.broadcast() else { return };
        let locked = self.peer.lock(LockTimeout::Brief);
        broadcast.subscribers[slot].mode.set(0);
        match locked {
            Ok(locked) => locked.retire(broadcast),
            Err(_) => self.header().needs_repair.set_bits(1),
        }
    }
}
