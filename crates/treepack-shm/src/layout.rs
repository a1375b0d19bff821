//! What lies in the file: a header, a table of block descriptors, then the payloads.
//!
//! Every field is an atomic for which all zeroes is the initial state.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::futex::AtomicU64;
use crate::gate::Gate;
use crate::lock::Lock;
use crate::sys::HUGE_PAGE;

/// The last byte is the version of this layout.
pub const MAGIC: u64 = u64::from_le_bytes(*b"tpkchan\x04");
/// Of a channel whose pages may be handed to a device.
pub const PINNED_MAGIC: u64 = u64::from_le_bytes(*b"tpkchan\x05");
/// Of a broadcast, which has a [`Topic`] too.
pub const BROADCAST_MAGIC: u64 = u64::from_le_bytes(*b"tpkchan\x06");
pub const PAGE: u64 = 4096;
pub const MIN_BLOCK: u64 = 256;
/// Class `c` holds blocks of `1 << c` bytes.
pub const CLASSES: usize = 44;
pub const MAX_BLOCKS: u64 = 1 << 22;
const HOLDER_WORDS: usize = 11;
/// A holder that never lets go. It stands in for a forked child that could not get a slot.
pub const PINNED: usize = HOLDER_WORDS * 64 - 1;
pub const MAX_MEMBERS: usize = 700;
pub const KEPT_FAULTS: u64 = 16;
pub const FAULT_TEXT: usize = 8144;

pub const TABLE_START: u64 = (size_of::<Header>() as u64).next_multiple_of(1 << 16);
pub const DESCRIPTOR: u64 = size_of::<Block>() as u64;
pub const TOPIC_START: u64 = (TABLE_START + (MAX_BLOCKS + 1) * DESCRIPTOR).next_multiple_of(PAGE);
pub const PAYLOAD_START: u64 = TOPIC_START.next_multiple_of(HUGE_PAGE);
const _: () = assert!(TOPIC_START + size_of::<Topic>() as u64 <= PAYLOAD_START);

/// A shared integer. Stores are ordered, so a process that dies leaves a prefix of its work.
#[repr(transparent)]
pub struct Field(AtomicU64);

impl Field {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.to_write().store(value, Release);
    }

    /// For fields that change only under the lock, as is `sub`.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }

    #[inline]
    pub fn sub(&self, amount: u64) {
        self.set(self.get() - amount);
    }

    /// Needs no lock, like the methods below. Returns the new value.
    pub fn increment(&self) -> u64 {
        self.to_write().fetch_add(1, AcqRel) + 1
    }

    pub fn decrement(&self) {
        self.to_write().fetch_sub(1, AcqRel);
    }

    pub fn replace(&self, old: u64, new: u64) -> bool {
        self.to_write().compare_exchange(old, new, AcqRel, Acquire).is_ok()
    }

    #[inline]
    pub fn raise(&self, bits: u64) {
        self.to_write().fetch_or(bits, AcqRel);
    }

    #[inline]
    pub fn lower(&self, bits: u64) {
        self.to_write().fetch_and(!bits, AcqRel);
    }

    #[inline]
    pub fn has(&self, bits: u64) -> bool {
        self.get() & bits != 0
    }

    #[inline]
    fn to_write(&self) -> &AtomicU64 {
        #[cfg(test)]
        crate::tests::crash_point();
        &self.0
    }
}

#[repr(C)]
pub struct Header {
    pub magic: Field,
    pub id: Field,
    pub capacity: Field,
    pub max_bytes: Field,
    /// How many producers end the stream, or zero.
    pub producers: Field,
    pub ended: Field,
    /// Set by a process that let go of a block but could not get the lock to say so.
    pub needs_repair: Field,
    /// Set while a writer waits for memory rather than for capacity.
    pub starved: Field,
    pub busy: Busy,
    pub readable: Gate,
    pub writable: Gate,
    pub classes: [Class; CLASSES],
    /// Descriptors in use. They are numbered from one, so that zero can end a list.
    pub blocks: Field,
    /// Derived: where the payloads end, what all blocks are charged, and what those under a page are.
    pub extent: Field,
    pub charged: Field,
    pub charged_small: Field,
    pub peers: Peers,
    /// Each changes whenever a block of its number, modulo their count, gains or loses memory.
    generations: [Field; 1024],
    pub for_messages: Bells,
    pub for_room: Bells,
    /// Consumers that died: each one's serial, above its process ID.
    pub deaths: [Field; KEPT_FAULTS as usize + 1],
    pub death_count: Field,
    /// The process that last set `Peers::consumer_gone`.
    pub gone_consumer: Field,
}

impl Header {
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.magic.get() == PINNED_MAGIC
    }

    pub fn generation(&self, block: u64) -> &Field {
        &self.generations[block as usize % self.generations.len()]
    }
}

/// The event loops that wait at a gate. More than fit here look again from time to time.
#[repr(C, align(64))]
pub struct Bells {
    pub any: Field,
    pub tokens: [Field; 95],
}

/// What a broadcast has besides. A message stays queued until every subscriber in order has had it.
#[repr(C)]
pub struct Topic {
    /// How many subscriptions the first message waits for, and how many there have been.
    pub wanted: Field,
    pub joined: Field,
    /// No slot from here on has ever subscribed.
    pub reach: Field,
    /// Derived: the last message published. It keeps its stamp even once it has left the queue.
    pub newest: Field,
    /// By slot: each subscription is a member of its own.
    pub subscribers: [Subscriber; MAX_MEMBERS],
}

#[repr(C)]
pub struct Subscriber {
    pub readable: Gate,
    /// Zero, `IN_ORDER` or `LATEST`.
    pub mode: Field,
    /// The stamp of the last message that it had, or that came before it.
    pub seen: Field,
    /// Derived: if it reads in order, its next message.
    pub next: Field,
    /// The token of the event loop that waits for it, or zero.
    pub bell: Field,
}

pub const IN_ORDER: u64 = 1;
pub const LATEST: u64 = 2;

/// The one cache line that every operation writes. All of it but `serial` is derived.
#[repr(C, align(64))]
pub struct Busy {
    pub lock: Lock,
    pub sequence: Field,
    pub head: Field,
    pub tail: Field,
    pub queued: Field,
    pub queued_bytes: Field,
    /// What free blocks of a page and more are charged.
    pub idle_bytes: Field,
}

/// Derived: the free blocks of one size, most recently used first.
#[repr(C, align(32))]
pub struct Class {
    pub warm: Field,
    /// Those without memory behind them.
    pub cold: Field,
    pub last_used: Field,
}

/// `Block::stamp` of a block that is being filled or emptied.
pub const WRITING: u64 = 1 << 62;
/// Marks the `Block::stamp` of a block that waits for its ticket, outside the queue.
pub const PARKED: u64 = 1 << 63;

/// A block is in use while it has a holder, is queued or is parked.
#[repr(C, align(64))]
pub struct Block {
    /// The offset in the file, with the class in the low byte.
    pub place: Field,
    pub length: Field,
    /// Zero, `WRITING`, or the serial number under which it is queued or parked.
    pub stamp: Field,
    /// The bytes counted against `max_bytes`, with `BACKED` set once they surely exist.
    pub charge: Field,
    /// Derived: the next in the queue or, with `LISTED`, in a free list.
    pub link: Field,
    /// One bit for each member slot.
    holders: [Field; HOLDER_WORDS],
}

pub const BACKED: u64 = 1;
pub const LISTED: u64 = 1 << 63;

impl Block {
    pub fn offset(&self) -> u64 {
        self.place.get() & !0xff
    }

    pub fn class(&self) -> usize {
        (self.place.get() & 0xff) as usize
    }

    pub fn size(&self) -> u64 {
        1 << self.class()
    }

    pub fn charged(&self) -> u64 {
        self.charge.get() & !BACKED
    }

    /// What the message counts against the capacity.
    pub fn weight(&self) -> u64 {
        self.length.get().max(MIN_BLOCK)
    }

    pub fn is_queued(&self) -> bool {
        (1..WRITING).contains(&self.stamp.get())
    }

    pub fn is_in_use(&self) -> bool {
        self.stamp.has(!WRITING) || self.holders.iter().any(|word| word.get() != 0)
    }

    pub fn is_held_by(&self, slot: usize) -> bool {
        self.holders[slot / 64].has(1 << (slot % 64))
    }

    pub fn hold(&self, slot: usize) {
        self.holders[slot / 64].raise(1 << (slot % 64));
    }

    pub fn let_go(&self, slot: usize) {
        self.holders[slot / 64].lower(1 << (slot % 64));
    }
}

#[repr(C)]
pub struct Peers {
    pub serials: Field,
    /// Set when the channel's name is removed, after which nobody new may come in by it.
    pub unnamed: Field,
    pub last_sweep: Field,
    /// `LEFT` or `DIED`, if a consumer has gone without closing since the last one came.
    pub consumer_gone: Field,
    pub creator: Field,
    /// Set once anyone has tried to receive.
    pub had_consumer: Field,
    /// Invited members that went without producing or consuming, and those of them that failed.
    pub absent_invited: Field,
    pub failed_invited: Field,
    /// A member that was killed without a fault being logged: its serial, above its process ID.
    pub killed_holder: Field,
    /// Declared producers that never began, and have been given up on.
    pub written_off: Field,
    pub fault_count: Field,
    pub slots: [Slot; MAX_MEMBERS],
    pub faults: [Fault; KEPT_FAULTS as usize + 1],
}

pub const LEFT: u64 = 1;
pub const DIED: u64 = 2;

/// `Slot::flags`: the process has an open endpoint.
pub const ATTACHED: u64 = 1;
/// The process is exiting in good order.
pub const LEAVING: u64 = 2;
/// It came by `fork`, perhaps with no interest in the channel.
pub const FORKED: u64 = 4;
/// It has been a consumer or a declared producer.
pub const TOOK_PART: u64 = 8;
/// It is exiting with an error, which has been logged.
pub const FAILED: u64 = 16;
/// It closed an endpoint while an exception was on its way, which may yet end the process.
pub const IN_DOUBT: u64 = 32;

/// One process. Only that process writes here while it lives.
#[repr(C)]
pub struct Slot {
    /// Zero if the slot is free.
    pub serial: Field,
    /// Only for messages.
    pub pid: Field,
    pub flags: Field,
    /// The serial of the invitation that stood in for it, or zero.
    pub stand_in: Field,
    /// Its open endpoints in each `Role`.
    pub roles: [Field; 3],
    /// Declared producers that began and ended here. The totals run on across the slot's owners,
    /// so that no count has to move when one dies.
    pub entered: Field,
    pub settled: Field,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// Has sent, and has not finished since.
    Putter,
    Getter,
    /// Was handed the channel on purpose, and has not yet declared itself or received.
    Invited,
}

impl Slot {
    pub fn plays(&self, role: Role) -> bool {
        self.roles[role as usize].get() != 0
    }

    pub fn is_invited(&self) -> bool {
        self.plays(Role::Invited)
    }

    pub fn withdraw_invitation(&self) {
        self.roles[Role::Invited as usize].set(0);
        self.flags.set(0);
    }

    pub fn is_sending(&self) -> bool {
        self.plays(Role::Putter) || self.is_producing()
    }

    /// Whether it only inherited the channel, and has shown no interest in it.
    pub fn is_bystander(&self) -> bool {
        self.flags.get() & (FORKED | TOOK_PART) == FORKED
            && !self.is_invited()
            && !self.is_sending()
    }

    pub fn is_producing(&self) -> bool {
        self.entered.get() != self.settled.get()
    }

    pub fn is_present(&self) -> bool {
        self.flags.get() & (ATTACHED | LEAVING) == ATTACHED
    }
}

#[repr(C)]
pub struct Fault {
    /// The serial that died, or `RAISED`, or `ABSENT`.
    pub source: Field,
    /// Its process, or zero.
    pub pid: Field,
    /// Consumers hear of it once they have had the messages up to this stamp.
    pub after: Field,
    /// Set if the process had not used the channel, and so may have been a consumer.
    pub is_undecided: Field,
    pub length: Field,
    pub text: [AtomicU8; FAULT_TEXT],
}

pub const RAISED: u64 = 0;
pub const ABSENT: u64 = u64::MAX;
