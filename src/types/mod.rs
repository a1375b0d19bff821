//! How values of types other than the plain built-ins are stored.
//!
//! A *kind* splits objects of one type into *states*, which are simpler trees, and joins states
//! into objects again. Each kind is written either in Python or here, as a [`Native`]. The Python
//! package holds the table that says which kind a class has.

mod cache;
mod constructors;
mod converter;
mod enums;
mod functions;
mod kind;
mod messages;
mod native;
mod pickler;
mod records;
mod row_form;
mod times;
mod uuids;

pub use cache::{KindCache, forget_kinds};
pub use converter::{Numbers, Runs, StateParts};
pub use kind::{Kind, Splits, UNSTORED_FLAVORS};
pub use native::Native;
pub use pickler::{Pickler, Reduced};
pub use row_form::new_empty;
