//! Writing a frame.

pub mod out;
pub mod writer;
