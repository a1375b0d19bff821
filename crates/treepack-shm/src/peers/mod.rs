//! The processes that share a channel: how they join, fork, fail and die, and who is told.

pub mod departures;
pub mod failures;
pub mod local;
pub mod producer;
pub mod registry;
