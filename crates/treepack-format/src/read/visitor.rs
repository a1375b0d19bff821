//! What a walk tells its visitor, and what each visit costs.

use crate::cost::{self, Budget};
use crate::dtype::Plain;
use crate::{Column, Error, Flavor, Form, Reader, Result, Role, Span};

pub(crate) const MAX_RANK: usize = 4;

#[derive(Debug, Clone, Copy)]
pub enum Single<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float([u8; 8]),
    /// Not yet checked to be UTF-8.
    Str(&'a [u8]),
    /// A NumPy array in C order, whose shape is the first `rank` of `dims`.
    Array {
        dtype: Plain,
        rank: u8,
        dims: [usize; MAX_RANK],
        bytes: &'a [u8],
    },
}

/// A value that is made of those that the visitor was given last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    List(usize),
    Tuple(usize),
    /// That many keys, then as many values.
    Record(usize),
}

impl Group {
    pub fn values(self) -> usize {
        match self {
            Self::List(count) | Self::Tuple(count) => count,
            Self::Record(width) => 2 * width,
        }
    }
}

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
    /// What each state is.
    pub group: Group,
    /// The children of the states.
    pub parts: &'w [Visit],
    /// How many of those were left to the visitor.
    pub unread: usize,
}

/// Receives columns in post-order. A visitor that builds values keeps them on a stack: each call
/// leaves one value for each item of its span.
pub trait Visitor {
    type Error: From<Error>;

    /// A column with no children.
    fn leaf(
        &mut self,
        column: &Column,
        visit: Visit,
        budget: &mut Budget,
    ) -> Result<(), Self::Error>;

    /// A quicker [`Visitor::leaf`]. Where this returns false, that is called after all.
    fn single(&mut self, _value: Single, _role: Role) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// A quicker [`Visitor::branch`], for one container. Likewise.
    fn group(&mut self, _: Group) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// Likewise, for one object of the custom type of that flavor and name. Its state is the last
    /// value, or else a `group` that has not been made.
    fn object(
        &mut self,
        _type: (Flavor, &[u8]),
        _group: Option<Group>,
        _: &mut Budget,
    ) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// How many of the first parts of `objects` it will read by itself. They must be leaves.
    fn reads_itself(&mut self, _: &Objects) -> Result<usize, Self::Error> {
        Ok(0)
    }

    /// Makes `objects` straight from their parts, which have just been visited. Where this returns
    /// false, [`Visitor::branch`] is called for the states and then for the objects.
    fn objects(&mut self, _: &Objects, _: &mut Budget) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// A column whose `children` have just been visited, in that order. Those of a reference
    /// column, and of a mixed one that [`Mixed::is_picked`](crate::Mixed::is_picked), are its items.
    fn branch(
        &mut self,
        _: &Column,
        _: Visit,
        _children: &[Visit],
        _: &mut Budget,
    ) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Stands in for a visit to a reference's target that has been visited before.
    fn revisit(&mut self, _target: Visit, _: &mut Budget) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// Of one visit.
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
