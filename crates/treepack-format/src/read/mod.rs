//! The validating reader. Every position, count and size in a frame is checked before it is used.

pub mod arrays;
pub mod children;
pub mod column;
pub mod fields;
pub mod frame;
pub mod mixed;
pub mod path;
pub mod reader;
pub mod single;
pub mod value;
pub mod values;
pub mod vectors;
pub mod verify;
pub mod visitor;
pub mod walk;
