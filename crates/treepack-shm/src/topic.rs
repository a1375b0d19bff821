//! A broadcast: the same queue, read with a cursor for each subscriber.

use crate::fork::Registry;
use crate::gate::Gate;
use crate::layout::{IN_ORDER, LATEST, Role, Slot, Subscriber, Topic};
use crate::locked::{Locked, Patience};
use crate::member::Purpose;
use crate::region::Region;
use crate::{Endpoint, Error, Result, bell};

impl Topic {
    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.joined.get() < self.wanted.get()
    }

    fn subscribed(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribers.iter().take(self.reach.get() as usize).filter(|it| it.mode.get() != 0)
    }

    fn in_order(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribed().filter(|it| it.mode.get() == IN_ORDER)
    }

    /// The block of its next message, or zero.
    pub fn next_for(&self, region: &Region, subscriber: &Subscriber) -> u64 {
        match (subscriber.mode.get(), self.newest.get()) {
            (IN_ORDER, _) => subscriber.next.get(),
            (LATEST, newest @ 1..) if region.block(newest).stamp.get() > subscriber.seen.get() => {
                newest
            }
            _ => 0,
        }
    }

    /// Adds who is to be woken, once the lock is free.
    pub fn set_gates<'a>(
        &'a self,
        region: &Region,
        ended: bool,
        gates: &mut Vec<&'a Gate>,
        bells: &mut Vec<u64>,
    ) {
        for subscriber in self.subscribed() {
            let is_open = ended || self.next_for(region, subscriber) != 0;
            if subscriber.readable.set(is_open) {
                gates.push(&subscriber.readable);
            }
            if is_open {
                bell::take(&subscriber.bell, bells);
            }
        }
    }
}

impl Locked<'_> {
    /// For a message that has just been queued.
    pub fn offer(&self, topic: &Topic, index: u64) {
        let before = topic.newest.get();
        topic.newest.set(index);
        topic.in_order().filter(|it| it.next.get() == 0).for_each(|it| it.next.set(index));
        if before != 0 && self.header.busy.head.get() == index {
            self.withdraw(before);
        }
        self.retire(topic);
    }

    /// Hands the subscriber in `slot` its next message.
    pub fn take_for(&self, topic: &Topic, slot: usize) -> Result<Option<u64>> {
        let subscriber = &topic.subscribers[slot];
        let index = topic.next_for(self.region, subscriber);
        if index == 0 {
            return Ok(None);
        }
        let block = self.region.block(index);
        self.region.payload(block)?;
        block.hold(slot);
        subscriber.seen.set(block.stamp.get());
        if subscriber.mode.get() == IN_ORDER {
            subscriber.next.set(block.link.get());
            self.retire(topic);
        }
        Ok(Some(index))
    }

    /// Drops the messages that everyone has had from the queue.
    pub fn retire(&self, topic: &Topic) {
        while let head @ 1.. = self.header.busy.head.get()
            && topic.in_order().all(|it| it.next.get() != head)
        {
            self.remove_head();
            if head != topic.newest.get() {
                self.withdraw(head);
            }
        }
    }

    fn withdraw(&self, index: u64) {
        self.region.block(index).stamp.set(0);
        self.free_if_unused(index);
    }

    /// `queued` is the stamp and the block of each message, oldest first.
    pub fn repair_topic(&self, topic: &Topic, queued: &[(u64, u64)]) {
        topic.newest.set(queued.last().map_or(0, |newest| newest.1));
        for subscriber in topic.in_order() {
            let unseen = queued.partition_point(|message| message.0 <= subscriber.seen.get());
            subscriber.next.set(queued.get(unseen).map_or(0, |message| message.1));
        }
        self.retire(topic);
    }

    /// Why the subscriptions that the first message waits for will not come, if that is so.
    pub fn missing_subscriber(&self, topic: &Topic) -> Option<&'static str> {
        let may_subscribe =
            |slot: &Slot| slot.is_present() && slot.is_invited() && !slot.plays(Role::Putter);
        (topic.is_gathering()
            && self.header.peers.absent_invited.get() != 0
            && !self.members().any(may_subscribe))
        .then_some("a process that had the broadcast ended before it subscribed")
    }
}

impl Endpoint {
    /// An endpoint that receives every later message of this broadcast, or with `latest` the newest.
    pub fn subscribe(&self, latest: bool) -> Result<Self> {
        self.membership()?;
        let topic = self.member.region.topic().ok_or(Error::OtherKind("Channel"))?;
        let mut subscription = {
            let mut registry = Registry::lock();
            let member = registry.join_again(&self.member, Purpose::Subscription)?;
            Self::new(&registry, member)?
        };
        let membership = subscription.join_as(Role::Getter)?;
        let (subscriber, locked) =
            (&topic.subscribers[membership.slot], self.member.lock(Patience::Long)?);
        topic.reach.set(topic.reach.get().max(membership.slot as u64 + 1));
        subscriber.seen.set(if latest { 0 } else { locked.header.busy.sequence.get() });
        subscriber.next.set(0);
        subscriber.mode.set(if latest { LATEST } else { IN_ORDER });
        topic.joined.add(1);
        subscription.subscribed_as = Some(membership);
        self.join_as(Role::Getter)?;
        Ok(subscription)
    }

    /// It cannot fail, and waits only briefly.
    pub(crate) fn unsubscribe(&self, slot: usize) {
        let Some(topic) = self.member.region.topic() else { return };
        let locked = self.member.lock(Patience::Brief);
        topic.subscribers[slot].mode.set(0);
        match locked {
            Ok(locked) => locked.retire(topic),
            Err(_) => self.header().needs_repair.raise(1),
        }
    }
}
