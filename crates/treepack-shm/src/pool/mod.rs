//! The blocks of shared memory that hold messages: allocating, mapping and lending them.

pub mod allocator;
pub mod backing;
pub mod lease;
pub mod received;
pub mod region;
pub mod views;
