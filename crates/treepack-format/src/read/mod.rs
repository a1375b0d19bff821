//! The validating reader. Every position, count and size in a frame is checked before it is used.
//!
//! [`reader`] gives bounds-checked access to the bytes, and [`column`] parses one column. On top of
//! those, [`walk`] visits a whole subtree, and [`value`] follows links to a single value.

pub mod arrays;
pub mod children;
pub mod column;
pub mod frame;
pub mod links;
pub mod mixed;
pub mod path;
pub mod reader;
pub mod row_object;
pub mod rows;
pub mod stacks;
pub mod template;
pub mod tokens;
pub mod value;
pub mod values;
pub mod vectors;
pub mod verify;
pub mod visitor;
pub mod walk;
pub mod walk_rows;
