//! The treepack frame, as `docs/format.md` defines it: its layout, a writer and a validating reader.
//!
//! The crate knows nothing about Python. A [`Writer`] takes columns, children before parents. A
//! [`Reader`] parses one column at a time, and a [`Walk`] takes a [`Visitor`] through a subtree
//! without recursion, within the limits on depth and size.

#![forbid(unsafe_code)]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("treepack needs a 64-bit little-endian target");

mod arrays;
pub mod blocks;
mod column;
pub mod cost;
pub mod dtype;
mod error;
pub mod grow;
mod header;
mod mixed;
mod out;
mod reader;
mod single;
pub mod text;
mod trail;
mod vectors;
mod verify;
mod walk;
mod writer;

pub use arrays::{ArrayStyle, Arrays, Library, MAX_RANK, Placement, Shape};
pub use column::{BlobKind, Blobs, Column, Flavor, Form, SequenceKind, Span};
pub use error::{Error, Result};
pub use header::{
    CHECKSUM_SIZE, Codec, Extensions, FRAME_ALIGNMENT, HEADER_SIZE, Header, LARGE_BUFFER,
};
pub use mixed::{Bookmarks, Mixed};
pub use reader::{Links, Pager, Reader};
pub use single::Single;
pub use trail::Step;
pub use vectors::{IntSlice, Ints, Offsets, Ranges};
pub use verify::verify;
pub use walk::{MAX_DEPTH, Role, Visit, Visitor, Walk};
pub use writer::{DtypeField, Layout, Writer};
