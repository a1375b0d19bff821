//! What is on the encoder's stacks: columns yet to be written, and those that are open.

use std::ops::Range;

use treepack_format::{Flavor, Group, SequenceKind};

/// Some adjacent objects on the stack, to be written as one column.
#[derive(Debug, Clone, Copy, Default)]
pub struct Job {
    pub start: usize,
    pub end: usize,
    /// How many levels of the tree are above them.
    pub depth: usize,
    pub sharing: Sharing,
    pub stage: Stage,
    pub role: Role,
}

/// Whether something above a job's objects is in the tree twice, and so they are too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    #[default]
    No,
    Maybe,
    Yes,
}

/// What has been done with a job's objects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Fresh,
    /// By class.
    Sorted,
    /// By the guard, and sorted too.
    Counted,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Items,
    /// The values of dicts, which nobody reads as the rows of one array.
    Unrelated,
    /// Arrays that stand in for NumPy scalars.
    Scalars,
    /// One shared object, to be written where references can name it.
    Target,
    /// One shared object, inside the wrapper that references name.
    Wrapped,
    /// The distinct values of a coded column.
    Words,
}

impl Job {
    #[inline]
    pub fn items(&self) -> Range<usize> {
        self.start..self.end
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn may_repeat(&self) -> bool {
        self.sharing != Sharing::No
    }

    /// The job of what its objects hold, less its range.
    #[inline]
    pub fn below(&self, sharing: Sharing) -> Self {
        Self { depth: self.depth + 1, sharing: self.sharing.max(sharing), ..Self::default() }
    }

    #[inline]
    pub fn of(self, items: Range<usize>) -> Self {
        Self { start: items.start, end: items.end, ..self }
    }
}

/// The form of a column that has children.
#[derive(Debug, Clone, Copy)]
pub enum Branch {
    Sequence(SequenceKind),
    Tuple,
    Record,
    Map,
    Mixed,
    Custom {
        flavor: Flavor,
        name: usize,
        /// If its children are not the states, but their parts.
        group: Option<Group>,
    },
    /// Its child is the distinct items.
    Coded,
    /// References, to a child for each item.
    Shared,
    /// No column of its own: its one child holds stand-ins for its items.
    Replaced,
}

impl Branch {
    /// How many levels of the tree it is: none if it only says where its items are.
    #[inline]
    pub fn levels(self) -> usize {
        match self {
            Self::Mixed | Self::Coded | Self::Shared | Self::Replaced => 0,
            Self::Custom { group: Some(_), .. } => 2,
            _ => 1,
        }
    }
}

/// The heights of the stacks when a job began. What lies above them is the job's.
#[derive(Debug, Clone, Copy)]
pub struct Marks {
    pub items: usize,
    pub sizes: usize,
    pub links: usize,
    pub jobs: usize,
}

/// A column whose children are being written.
#[derive(Debug)]
pub struct Open {
    pub job: Job,
    pub branch: Branch,
    pub marks: Marks,
    /// Its next child in `jobs`.
    pub next: usize,
    /// The depth of the deepest level below it so far.
    pub deepest: usize,
}
