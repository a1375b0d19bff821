//! The callbacks through which a walk reports columns, and the cost of each visit.

use crate::cost::{self, Budget};
use crate::dtype::Plain;
use crate::{Column, Error, Flavor, Form, Reader, Result, Role, Span};

/// The highest rank of a [`Single::Array`].
pub(crate) const MAX_RANK: usize = 4;

/// One leaf value, already parsed, for [`Visitor::single`].
#[derive(Debug, Clone, Copy)]
pub enum Single<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float([u8; 8]),
    /// A string that has not been validated as UTF-8.
    Str(&'a [u8]),
    /// A NumPy array in C order, whose shape is the first `rank` of `dims`.
    Array {
        dtype: Plain,
        rank: u8,
        dims: [usize; MAX_RANK],
        bytes: &'a [u8],
    },
}

/// A container whose content is the last values that the visitor received.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    List(usize),
    Tuple(usize),
    /// A dict with this many entries. Its keys come first, and then its values.
    Record(usize),
}

impl Group {
    /// The number of values that the container takes from the visitor's stack.
    pub fn values(self) -> usize {
        match self {
            Self::List(count) | Self::Tuple(count) => count,
            Self::Record(width) => 2 * width,
        }
    }
}

/// A span of items to visit, and its context in the tree.
#[derive(Debug, Clone, Copy)]
pub struct Visit {
    pub span: Span,
    pub role: Role,
    /// Whether the items are part of the private state of a custom type.
    pub in_custom: bool,
}

/// Items of a custom column whose states are a tuple column or a record column.
#[derive(Debug, Clone, Copy)]
pub struct Objects<'w> {
    pub flavor: Flavor,
    /// The position of the type's name.
    pub name: usize,
    pub visit: Visit,
    /// The type and width of each state.
    pub group: Group,
    /// The children of the states.
    pub parts: &'w [Visit],
    /// How many of the first `parts` the walk skipped, because the visitor reads them directly.
    pub unread: usize,
}

/// Receives columns in post-order. A visitor that builds values keeps them on a stack: each call
/// leaves one value for each item of its span.
pub trait Visitor {
    type Error: From<Error>;

    /// Visits a column that has no children.
    fn leaf(
        &mut self,
        column: &Column,
        visit: Visit,
        budget: &mut Budget,
    ) -> Result<(), Self::Error>;

    /// A faster [`Visitor::leaf`] for one value. If this returns false, the walk calls `leaf`
    /// instead.
    fn single(&mut self, _value: Single, _role: Role) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// A faster [`Visitor::branch`] for one container. If this returns false, the walk calls
    /// `branch` instead.
    fn group(&mut self, _: Group) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// A faster [`Visitor::branch`] for one object of the custom type with the given flavor and
    /// name. Its state is the last value or, if a group is given, that group, which has not been
    /// built. If this returns false, the walk calls `branch` instead.
    fn object(
        &mut self,
        _type: (Flavor, &[u8]),
        _group: Option<Group>,
        _: &mut Budget,
    ) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Returns how many of the objects' first parts the visitor reads directly from the frame. The
    /// walk skips those parts, which must be leaves.
    fn parts_read_directly(&mut self, _: &Objects) -> Result<usize, Self::Error> {
        Ok(0)
    }

    /// Builds the objects directly from their parts, which have just been visited. If this returns
    /// false, the walk calls [`Visitor::branch`] for the states, and then for the objects.
    fn objects(&mut self, _: &Objects, _: &mut Budget) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Visits a column whose `children` have just been visited, in that order. For a reference
    /// column, and for a mixed column if [`Mixed::is_picked`](crate::Mixed::is_picked), there is
    /// one child for each item.
    fn branch(
        &mut self,
        _: &Column,
        _: Visit,
        _children: &[Visit],
        _: &mut Budget,
    ) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Called instead of visiting the target of a reference a second time.
    fn revisit(&mut self, _target: Visit, _: &mut Budget) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// The cost of visiting `span` of `column`, not counting its children.
#[inline]
pub(crate) fn cost_of(reader: &Reader, column: &Column, span: Span) -> Result<usize> {
    let count = span.count();
    Ok(cost::VISIT.saturating_add(match &column.form {
        Form::None | Form::Bool(_) | Form::Coded { .. } => cost::each(count, cost::SLOT),
        Form::Int(_) | Form::Float { .. } => cost::each(count, cost::NUMBER),
        Form::Blobs(blobs) => {
            cost::blobs(blobs.kind, count, blobs.ranges(reader, span.items())?.extent.len())
        }
        Form::Arrays(arrays) => {
            cost::arrays(count, arrays.style.rank.into(), arrays.description(reader)?.len())
        }
        Form::Sequence { kind, offsets, .. } => {
            cost::sequences(*kind, count, offsets.load(reader, span.items())?.extent.len())
        }
        Form::Tuple(links) => cost::tuples(count, links.count),
        Form::Record(links) => cost::records(count, links.count / 2),
        Form::Map { offsets, .. } => {
            cost::dicts(count, offsets.load(reader, span.items())?.extent.len())
        }
        Form::Mixed(mixed) if mixed.is_picked(reader, count) => cost::mixed(count, 0),
        Form::Mixed(mixed) => cost::mixed(count, mixed.variants.count),
        Form::Custom { name, .. } => cost::each(count, cost::CUSTOM)
            .saturating_add(reader.first_blob(*name, crate::BlobKind::Str)?.len()),
        Form::Reference { .. } => cost::each(count, cost::REFERENCE),
    }))
}
