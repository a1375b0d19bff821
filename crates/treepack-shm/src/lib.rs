//! A pool of blocks in shared memory, and on top of it a queue, which a broadcast reads
//! with a cursor for each subscriber. Moves bytes and knows no trees.
//!
//! Any process may be killed at any instruction, so the shared state is split in two:
//!
//! - **Facts** are the block descriptors, the member slots, the fault log and what each subscriber
//!   has seen. Each change to them takes effect with one store, made after the fields that it depends on.
//! - **Derived state** is the queue order, the free lists and the counters. It changes under one
//!   lock, and whoever takes that lock from a dead owner rebuilds it from the facts.
//!
//! A process is alive while it holds a kernel lock on the byte of the file that its *serial number*
//! numbers. Nothing depends on process IDs, a server or a background thread.
//!
//! The operating system shows only in `sys`, `futex`, `bell`, `fork` and `named`.

#![cfg(target_os = "linux")]

mod backing;
mod bell;
mod endpoint;
mod error;
mod faults;
mod fork;
mod futex;
mod gate;
mod layout;
mod lease;
mod lock;
mod locked;
mod member;
mod named;
mod peers;
mod pool;
mod private;
mod producer;
mod queue;
mod region;
mod repair;
mod reservation;
mod sys;
#[cfg(test)]
mod tests;
mod topic;
mod transfer;
mod views;
mod wait;

pub use backing::Backing;
pub use bell::Bell;
pub use endpoint::{Endpoint, Settings};
pub use error::{Error, Result};
pub use fork::{prepare_to_exit, report_failure};
pub use layout::MAX_MEMBERS;
pub use lease::{Draft, Lease, PrivateView, Ticket};
pub use member::Invitation;
pub use producer::Producer;
pub use repair::Usage;
pub use reservation::Reservation;
pub use transfer::Direction;
pub use wait::Wait;
