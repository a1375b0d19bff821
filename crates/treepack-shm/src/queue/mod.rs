//! The order of messages, sending and receiving them, and waiting until that is possible.

pub mod broadcast;
pub mod event;
pub mod order;
pub mod reservation;
pub mod transfer;
pub mod wait;
pub mod wake_list;
