//! The state of a traversal: the columns and the containers in rows that are being visited.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::{Column, Flavor, SequenceKind, Span, Visit};

/// A column whose children are being visited.
#[derive(Debug)]
pub(crate) struct Open {
    pub column: Column,
    pub visit: Visit,
    /// The index in `pending` of the column's first child. Its children end where those of the next
    /// open column begin.
    pub first: usize,
    /// The index in `pending` of the next child to visit.
    pub next: usize,
    /// How many children were skipped, because the visitor reads them directly.
    pub unread: usize,
    pub depth: usize,
    /// The height of the tallest child visited so far.
    pub height: usize,
}

/// The stacks of a traversal. Reusing a `Walk` reuses their allocations.
#[derive(Debug, Default)]
pub struct Walk {
    /// The columns that have been entered and not finished, outermost first.
    pub(crate) open: Vec<Open>,
    /// The children of every open column.
    pub(crate) pending: Vec<Visit>,
    /// Like `open`, for the lists, dicts and objects that are stored inside a row column. Each is
    /// one level of nesting.
    pub(crate) levels: SmallVec<[Level; 6]>,
    /// The height of each reference target visited so far. A target is visited once, but its height
    /// counts towards the depth limit at every reference.
    pub(crate) heights: Option<HashMap<Span, usize>>,
}

/// A container in a row, whose children are being read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Level {
    pub container: Container,
    /// How many children it has, and how many of those have not been started.
    pub count: u32,
    pub left: u32,
    /// The depth of its children.
    pub depth: u16,
    pub in_custom: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Container {
    /// Not a container: the values that the walk was asked to visit.
    Visit,
    Sequence(SequenceKind),
    /// Its items are in a column, which is visited as one child.
    LinkedList(usize),
    /// The position and the size of its keys.
    Dict(usize, u32),
    /// With the position and the size of its type's name. If its state is a tuple, that tuple's
    /// items are its children, and the tuple itself is not built.
    Object {
        name: usize,
        size: u32,
        flavor: Flavor,
        is_tuple: bool,
    },
    Record {
        template: usize,
        mask: u64,
    },
}
