//! The one traversal of a frame: depth first over columns, with no recursion, within the limits.

use foldhash::HashMap;

use crate::cost::{self, Budget};
use crate::grow::{Grow, no_memory};
use crate::{Column, Error, Form, MAX_DEPTH, Reader, Result, Role, Single, Span};

#[derive(Debug, Clone, Copy)]
pub struct Visit {
    pub span: Span,
    pub role: Role,
    /// Whether the items are part of the private state of a custom type.
    pub in_custom: bool,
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
    fn again(&mut self, _target: Visit, _: &mut Budget) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// A column whose children are being visited.
#[derive(Debug)]
pub(crate) struct Open {
    pub column: Column,
    pub visit: Visit,
    /// Its children are `pending[first..]`, up to those of the next open column.
    pub first: usize,
    pub next: usize,
    depth: usize,
    /// The most levels below it so far.
    height: usize,
}

/// The state of a traversal. Reusing one saves its allocations.
#[derive(Debug, Default)]
pub struct Walk {
    pub(crate) open: Vec<Open>,
    pub(crate) pending: Vec<Visit>,
    /// The height of each reference target visited so far, which counts again at each use.
    heights: Option<HashMap<Span, usize>>,
}

impl Walk {
    /// With room for a small tree.
    pub fn new() -> Self {
        Self { open: Vec::with_capacity(4), pending: Vec::with_capacity(32), heights: None }
    }

    /// Visits each of `roots` and all below it. After an error, [`Walk::trail`] tells where.
    pub fn run<V: Visitor>(
        &mut self,
        reader: &Reader,
        roots: &[Span],
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        self.open.clear();
        self.pending.clear();
        self.heights = None;
        for &span in roots.iter().filter(|span| span.start != span.end) {
            self.enter(
                reader,
                Visit { span, role: Role::Value, in_custom: false },
                0,
                budget,
                visitor,
            )?;
            while let Some(top) = self.open.last_mut() {
                let mut unvisited = None;
                for child in &self.pending[top.next..] {
                    top.next += 1;
                    // A part of the tree must not depend on columns that hold nothing of it.
                    if child.span.start != child.span.end
                        && !take_single(reader, child, budget, visitor)?
                    {
                        unvisited = Some(*child);
                        break;
                    }
                }
                if let Some(child) = unvisited {
                    let depth = top.depth;
                    self.enter(reader, child, depth, budget, visitor)?;
                } else {
                    let result =
                        visitor.branch(&top.column, top.visit, &self.pending[top.first..], budget);
                    let (visit, height) = (top.visit, top.height + levels(&top.column.form));
                    self.pending.truncate(top.first);
                    self.open.truncate(self.open.len() - 1);
                    result?;
                    self.finished(visit, height)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn enter<V: Visitor>(
        &mut self,
        reader: &Reader,
        visit: Visit,
        depth: usize,
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        if visit.role == Role::Shared
            && let Some(&height) =
                self.heights.as_ref().and_then(|heights| heights.get(&visit.span))
        {
            if depth + height > MAX_DEPTH {
                return Err(Error::TooDeep.into());
            }
            self.finished(visit, height)?;
            return visitor.again(visit, budget);
        }
        let column = reader.column(visit.span)?;
        budget.charge(cost::VISIT.saturating_add(cost_of(reader, &column, visit.span)?))?;
        if let Form::None
        | Form::Bool(_)
        | Form::Int(_)
        | Form::Float { .. }
        | Form::Blobs(_)
        | Form::Arrays(_) = column.form
        {
            visitor.leaf(&column, visit, budget)?;
            if visit.role == Role::Shared {
                self.finished(visit, 0)?;
            }
            return Ok(());
        }
        let depth = depth + levels(&column.form);
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep.into());
        }
        let first = self.pending.len();
        column.for_each_child(reader, visit.span.items(), budget, |span, role| {
            self.pending.add(Visit {
                span,
                role,
                in_custom: visit.in_custom || role == Role::State,
            })
        })?;
        let open = Open { column, visit, first, next: first, depth, height: 0 };
        Ok(self.open.add(open).map_err(Error::from)?)
    }

    fn finished(&mut self, visit: Visit, height: usize) -> Result<()> {
        if visit.role == Role::Shared {
            let heights = self.heights.get_or_insert_default();
            heights.try_reserve(1).map_err(no_memory)?;
            heights.insert(visit.span, height);
        }
        if let Some(parent) = self.open.last_mut() {
            parent.height = parent.height.max(height);
        }
        Ok(())
    }
}

#[inline(always)]
fn take_single<V: Visitor>(
    reader: &Reader,
    visit: &Visit,
    budget: &mut Budget,
    visitor: &mut V,
) -> Result<bool, V::Error> {
    if visit.span.end == 1
        && visit.role != Role::Shared
        && let Some((value, cost)) = reader.single(visit.span.column)
    {
        let mut charged = *budget;
        if charged.charge(cost::VISIT + cost).is_ok() && visitor.single(value, visit.role)? {
            *budget = charged;
            return Ok(true);
        }
    }
    Ok(false)
}

/// How many levels of the tree a column is: none if it only says where its items are.
fn levels(form: &Form) -> usize {
    usize::from(!matches!(form, Form::Coded { .. } | Form::Mixed(_) | Form::Reference { .. }))
}

#[inline]
fn cost_of(reader: &Reader, column: &Column, span: Span) -> Result<usize> {
    let count = span.count();
    Ok(match &column.form {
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
    })
}
