//! The state of a traversal: the columns and the containers in rows that are being visited.

use foldhash::HashMap;

use crate::{Column, Flavor, Group, RowObject, SequenceKind, Span, Visit};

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
    /// Like `open`, for the lists, dicts and objects in which a row has been paused.
    pub(crate) levels: Vec<Level>,
    /// The height of each reference target visited so far. A target is visited once, but its height
    /// counts towards the depth limit at every reference.
    pub(crate) heights: Option<Box<HashMap<Span, usize>>>,
}

/// A container in a row, whose children are being read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Level {
    pub container: Container,
    /// How many children it has, and how many of those have not been started.
    pub count: usize,
    pub left: usize,
    /// The depth of its children.
    pub depth: usize,
    pub in_custom: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Container {
    /// Not a container: the values that the walk was asked to visit.
    Visit,
    Sequence(SequenceKind),
    /// Its items are in a column, which is visited as one child.
    LinkedList(usize),
    /// The position and the size of its keys.
    Dict {
        keys: usize,
        size: usize,
    },
    /// `name` is the position of its type's name. The rest is as in [`RowObject`].
    Object {
        name: usize,
        flavor: Flavor,
        group: Option<Group>,
        stacked: usize,
    },
    Record {
        template: usize,
        mask: u64,
    },
}

impl Container {
    #[inline(always)]
    pub fn object(name: usize, &RowObject { flavor, group, stacked, .. }: &RowObject) -> Self {
        Self::Object { name, flavor, group, stacked }
    }
}
