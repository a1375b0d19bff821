//! The entries of the encoder's stacks: columns waiting to be written, and columns in progress.

use std::ops::Range;

use treepack_format::{Flavor, Group, SequenceKind};

/// A range of objects on the encoder's stack, to be written as one column.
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

/// Whether an ancestor of a job's objects appears twice in the tree, which repeats them too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    #[default]
    No,
    Maybe,
    Yes,
}

/// How far a job's objects have been processed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Fresh,
    /// Sorted by class.
    Sorted,
    /// Sorted by class, and counted by the guard against repeats.
    Counted,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Items,
    /// The values of a map. Arrays among them are not stacked into one, since no reader takes them
    /// as the rows of a single array.
    Unrelated,
    /// Arrays of rank 0 that represent NumPy scalars.
    Scalars,
    /// One shared object, which gets a column of its own for references to point to.
    Target,
    /// One shared object, inside the wrapper that references point to.
    Wrapped,
    /// The distinct values of a coded column.
    Words,
}

impl Job {
    pub const fn root() -> Self {
        let (sharing, stage, role) = (Sharing::No, Stage::Fresh, Role::Items);
        Self { start: 0, end: 1, depth: 0, sharing, stage, role }
    }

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

    /// A job for the children of these objects. The caller sets its range with `of`.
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
        /// The byte offset in the frame of the column that holds the type's name.
        name: usize,
        /// Set if there is a child column for each part of the states, such as each field of a
        /// dataclass. `None` if a child holds whole states.
        group: Option<Group>,
    },
    /// Dictionary-coded: its child holds the distinct values.
    Coded,
    /// References to shared objects, with one child for each item.
    Shared,
    /// Writes no column itself: its one child holds replacements for its items.
    Replaced,
    /// Tagged values, which the row encoder writes. The columns that they link to are its children.
    Row,
}

impl Branch {
    /// How many levels the column adds to the tree's depth. One that only redirects to other
    /// columns adds none.
    #[inline]
    pub fn levels(self) -> usize {
        match self {
            Self::Mixed | Self::Coded | Self::Shared | Self::Replaced | Self::Row => 0,
            Self::Custom { group: Some(_), .. } => 2,
            _ => 1,
        }
    }
}

/// The lengths of the encoder's stacks when a job began. Entries above them belong to the job.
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
    /// The index in `jobs` of the next child to write.
    pub next: usize,
    /// The greatest depth reached below this column so far.
    pub deepest: usize,
}
