//! The crate's own source under loom, with models in place of its shared words and its clock.
//!
//! Each thread is a member of its own, as a process would be. No sleep on the living times out, so
//! a lost wake-up, which the real timeouts would hide, is a deadlock that loom reports.

#![cfg(target_os = "linux")]
#![expect(dead_code, reason = "the scenarios use only a part of the crate")]

mod futex;
mod scenarios;

#[path = "../../src/backing.rs"]
mod backing;
#[path = "../../src/bell.rs"]
mod bell;
#[path = "../../src/endpoint.rs"]
mod endpoint;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/faults.rs"]
mod faults;
#[path = "../../src/fork.rs"]
mod fork;
#[path = "../../src/gate.rs"]
mod gate;
#[path = "../../src/layout.rs"]
mod layout;
#[path = "../../src/lease.rs"]
mod lease;
#[path = "../../src/lock.rs"]
mod lock;
#[path = "../../src/locked.rs"]
mod locked;
#[path = "../../src/member.rs"]
mod member;
#[path = "../../src/named.rs"]
mod named;
#[path = "../../src/peers.rs"]
mod peers;
#[path = "../../src/pool.rs"]
mod pool;
#[path = "../../src/private.rs"]
mod private;
#[path = "../../src/producer.rs"]
mod producer;
#[path = "../../src/queue.rs"]
mod queue;
#[path = "../../src/region.rs"]
mod region;
#[path = "../../src/repair.rs"]
mod repair;
#[path = "../../src/reservation.rs"]
mod reservation;
#[path = "../../src/sys.rs"]
mod system;
#[path = "../../src/topic.rs"]
mod topic;
#[path = "../../src/transfer.rs"]
mod transfer;
#[path = "../../src/views.rs"]
mod views;
#[path = "../../src/wait.rs"]
mod wait;

mod sys {
    pub use crate::system::*;

    /// Loom must find the same steps each time that it runs a scenario.
    pub fn now_ms() -> u64 {
        0
    }
}

mod tests {
    pub fn crash_point() {}
}

use backing::Backing;
use bell::Bell;
use endpoint::{Endpoint, Settings};
use error::{Error, Result};
use lease::{Draft, Lease, Ticket};
use repair::Usage;
use wait::Wait;
