//! Runs the crate's own source under loom, with models in place of its atomics, futexes and clock.
//!
//! Each loom thread is a separate peer, as a process would be. In the model, a wait for a live peer
//! never times out. So a lost wake-up, which real timeouts would hide, is a deadlock that loom
//! reports.

#![cfg(target_os = "linux")]
#![expect(dead_code, reason = "the scenarios use only a part of the crate")]

mod futex;
mod scenarios;

#[path = "../../src/endpoint.rs"]
mod endpoint;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/layout.rs"]
mod layout;
#[path = "../../src/lock.rs"]
mod lock;
#[path = "../../src/locked.rs"]
mod locked;
#[path = "../../src/named.rs"]
mod named;
#[path = "../../src/peers/mod.rs"]
mod peers;
#[path = "../../src/pool/mod.rs"]
mod pool;
#[path = "../../src/queue/mod.rs"]
mod queue;
#[expect(unused_imports, reason = "the model replaces the futex module and the clock")]
#[path = "../../src/os/mod.rs"]
mod real_os;
#[path = "../../src/repair.rs"]
mod repair;

/// The real module, except for the two names that are defined here.
mod os {
    pub(crate) use crate::futex;
    pub use crate::real_os::*;

    /// The clock stands still, because loom needs each run of a scenario to take the same steps.
    pub fn now_ms() -> u64 {
        0
    }
}

mod tests {
    pub fn crash_point() {}
}

use endpoint::{Endpoint, Settings};
use error::{Error, Result};
use os::{Descriptor, WakeSocket};
use pool::backing::Backing;
use pool::lease::{Draft, Lease, Ticket};
use queue::wait::Wait;
use repair::Usage;
