//! The part of a walk that reads the tagged values of a row column, in one pass.
//!
//! At a link to a column that has children, the row is paused and the walk visits that column. So
//! rows and columns can nest to any depth without using the thread's stack.

use crate::cost::{self, Budget};
use crate::grow::{Grow, no_memory};
use crate::layout::tags;
use crate::layout::terms::kind;
use crate::read::stacks::{Container, Level, Open};
use crate::read::visitor::cost_of;
use crate::{
    BlobKind, Column, Error, Flavor, Form, Keys, MAX_DEPTH, Reader, Result, Role, Row, RowObject,
    Scalar, SequenceKind, Span, Template, Token, Tokens, Visit, Visitor, Walk,
};

impl Walk {
    /// Visits the values of `visit`, of which the first is at `tokens`. It may leave the row paused.
    #[inline(always)]
    pub(crate) fn begin_row<V: Visitor>(
        &mut self,
        reader: &Reader,
        tokens: Tokens,
        (visit, depth): (Visit, usize),
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        let (count, depth) = (visit.span.count() as u32, depth as u16);
        budget.charge(cost::VISIT + count as usize * cost::ROW_VALUE)?;
        let (container, in_custom) = (Container::Visit, visit.in_custom);
        let level = Level { container, count, left: count, depth, in_custom };
        self.read_row(reader, tokens, level, depth, budget, visitor)
    }

    /// Continues the `row` that was paused last, now that the column it links to has been visited.
    pub(crate) fn resume_row<V: Visitor>(
        &mut self,
        reader: &Reader,
        row: Row,
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        let tokens = Tokens::at(reader, row.first)?;
        let (Some(paused), Some(level)) = (self.open.pop(), self.levels.pop()) else {
            return Ok(());
        };
        self.pending.truncate(paused.first);
        let deepest = (paused.depth + paused.height) as u16;
        self.read_row(reader, tokens, level, deepest, budget, visitor)
    }

    /// `deepest` is the greatest depth that the row has reached so far.
    #[inline(never)]
    fn read_row<V: Visitor>(
        &mut self,
        reader: &Reader,
        mut tokens: Tokens,
        mut level: Level,
        mut deepest: u16,
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        // Like `?`, but first saves the place in the row, for the error's path.
        macro_rules! check {
            ($result:expr) => {
                match $result {
                    Ok(value) => value,
                    Err(error) => {
                        self.pause(tokens, level, deepest, None)?;
                        return Err(error.into());
                    }
                }
            };
        }
        loop {
            while level.left > 0 {
                let scalars = visit_scalars(tokens, level.left, budget, visitor);
                (tokens.rest, level.left) = (scalars.rest, scalars.left);
                check!(scalars.result);
                if level.left == 0 {
                    break;
                }
                level.left -= 1;
                let (mut levels, mut in_custom) = (1, level.in_custom);
                let (container, count, cost) = match check!(tokens.token()) {
                    Token::Scalar(_) => {
                        check!(Err(tokens.damaged("it changed while it was being read")))
                    }
                    Token::Link(column) => {
                        let child = level.visit(Span::item(column, 0));
                        if check!(visit_if_leaf(reader, child, budget, visitor)) {
                            continue;
                        }
                        return Ok(self.pause(tokens, level, deepest, Some(child))?);
                    }
                    Token::Sequence(kind, count) => {
                        (Container::Sequence(kind), count, cost::row_sequence(kind, count))
                    }
                    Token::Dict(count) => {
                        let (start, keys) = (tokens.position(), check!(tokens.keys(count)));
                        let cost = cost::row_dict(count) + cost::row_keys(count, keys.len());
                        (Container::Dict(start, keys.len() as u32), count, cost)
                    }
                    Token::Record { template, mask } => {
                        levels = 2;
                        (Container::Record { template, mask }, mask.count_ones() as usize, 0)
                    }
                    Token::Object(Flavor::Value)
                        if level.has_space_for_utc() && tokens.skip_utc() =>
                    {
                        deepest = deepest.max(level.depth + tags::UTC_LEVELS as u16);
                        check!(budget.charge(cost::ROW_UTC));
                        check!(visitor.utc());
                        continue;
                    }
                    Token::Object(flavor) => {
                        let size = check!(tokens.name()).len();
                        let (name, mut state) = (tokens.position() - size, tokens);
                        let mut cost = cost::ROW_OBJECT + cost::row_blob(BlobKind::Str, size);
                        let mut count = 1;
                        if let Ok(Token::Sequence(SequenceKind::Tuple, parts)) = state.token() {
                            (tokens, count, levels) = (state, parts, 2);
                            cost += cost::row_sequence(SequenceKind::Tuple, parts);
                        }
                        in_custom |= !flavor.has_fields();
                        let (size, is_tuple) = (size as u32, levels == 2);
                        (Container::Object { name, size, flavor, is_tuple }, count, cost)
                    }
                    Token::LinkedList { column, count } => {
                        check!(budget.charge(cost::row_sequence(SequenceKind::List, 0)));
                        let depth = check!(level.depth_below(1, &mut deepest));
                        check!(self.push_level(level));
                        let container = Container::LinkedList(count);
                        level = Level { container, count: 0, left: 0, depth, in_custom };
                        let child = level.visit(Span::new(column, 0..count));
                        if count == 0 || check!(visit_if_leaf(reader, child, budget, visitor)) {
                            continue;
                        }
                        return Ok(self.pause(tokens, level, deepest, Some(child))?);
                    }
                };
                check!(budget.charge(cost));
                let depth = check!(level.depth_below(levels, &mut deepest));
                check!(self.push_level(level));
                level =
                    Level { container, count: count as u32, left: count as u32, depth, in_custom };
            }
            if matches!(level.container, Container::Visit) {
                if let Some(parent) = self.open.last_mut() {
                    parent.height = parent.height.max((deepest - level.depth).into());
                }
                return Ok(());
            }
            let Some(&Level { in_custom, .. }) = self.levels.last() else {
                unreachable!("every container is inside a visit");
            };
            let built = level.build(reader, tokens.end, in_custom, budget, visitor);
            level = self.levels.pop().unwrap_or(level);
            check!(built);
        }
    }

    #[inline(always)]
    fn push_level(&mut self, level: Level) -> Result<()> {
        if self.levels.len() == self.levels.capacity() {
            self.levels.try_reserve(1).map_err(no_memory)?;
        }
        self.levels.push(level);
        Ok(())
    }

    /// Saves the place in a row as an open column, whose one child is the `linked` column.
    #[inline(never)]
    fn pause(
        &mut self,
        tokens: Tokens,
        level: Level,
        deepest: u16,
        linked: Option<Visit>,
    ) -> Result<()> {
        self.open.checked_reserve(1)?;
        self.pending.checked_reserve(1)?;
        self.push_level(level)?;
        let form = Form::Row(Row { first: tokens.address() });
        self.open.push(Open {
            column: Column { position: tokens.end, count: 0, form },
            visit: level.visit(Span::new(tokens.end, 0..0)),
            first: self.pending.len(),
            next: self.pending.len(),
            unread: 0,
            depth: level.depth.into(),
            height: (deepest - level.depth).into(),
        });
        self.pending.extend(linked);
        Ok(())
    }
}

impl Level {
    #[inline(always)]
    fn visit(&self, span: Span) -> Visit {
        Visit { span, role: Role::Value, in_custom: self.in_custom }
    }

    /// The depth of the children of a child that has `levels` levels.
    #[inline(always)]
    fn depth_below(&self, levels: u16, deepest: &mut u16) -> Result<u16> {
        let depth = self.depth + levels;
        if usize::from(depth) > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        *deepest = depth.max(*deepest);
        Ok(depth)
    }

    #[inline(always)]
    fn has_space_for_utc(&self) -> bool {
        usize::from(self.depth) + tags::UTC_LEVELS <= MAX_DEPTH
    }

    /// Has the visitor build the container from its children. `row` is its row's position, and
    /// `in_custom` is whether the container itself is inside a custom type's state.
    #[inline(always)]
    fn build<V: Visitor>(
        &self,
        reader: &Reader,
        row: usize,
        in_custom: bool,
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        let count = self.count as usize;
        match self.container {
            Container::Visit => Ok(()),
            Container::Sequence(kind) => visitor.sequence(kind, count, row, budget),
            Container::LinkedList(count) => {
                visitor.sequence(SequenceKind::List, count, row, budget)
            }
            Container::Dict(start, size) => {
                visitor.dict(Keys { bytes: reader.read(start, size as usize)?, count, row })
            }
            Container::Object { name, size, flavor, is_tuple } => {
                let (name, tuple) = (reader.read(name, size as usize)?, is_tuple.then_some(count));
                visitor.object(RowObject { flavor, name, tuple, in_custom, row }, budget)
            }
            Container::Record { template, mask } => {
                let template = Template::at(reader, template, mask)?;
                budget.charge(cost::row_record(template.width, template.bytes().len()))?;
                visitor.record(&template, mask, in_custom, budget)
            }
        }
    }
}

impl Tokens<'_> {
    /// Moves past the rest of `timezone.utc`, if the object that was just begun is that.
    #[inline(always)]
    fn skip_utc(&mut self) -> bool {
        self.rest.strip_prefix(&tags::UTC[2..]).map(|rest| self.rest = rest).is_some()
    }
}

/// Where [`visit_scalars`] stopped.
struct Scalars<'a, E> {
    rest: &'a [u8],
    /// How many of the values have not been started.
    left: u32,
    result: Result<(), E>,
}

/// Visits the next values for as long as they are scalars, but no more than `left`. It is a
/// function of its own so that its few variables stay in registers.
#[inline(never)]
fn visit_scalars<'a, V: Visitor>(
    mut tokens: Tokens<'a>,
    mut left: u32,
    budget: &mut Budget,
    visitor: &mut V,
) -> Scalars<'a, V::Error> {
    while left > 0
        && let Some(scalar) = tokens.next_if_scalar()
    {
        left -= 1;
        let charged = charge_blob(scalar, budget).map_err(V::Error::from);
        if let Err(error) = charged.and_then(|()| visitor.scalar(scalar, tokens.end)) {
            return Scalars { rest: tokens.rest, left, result: Err(error) };
        }
    }
    Scalars { rest: tokens.rest, left, result: Ok(()) }
}

#[inline(always)]
fn charge_blob(scalar: Scalar, budget: &mut Budget) -> Result<()> {
    match scalar {
        Scalar::Str(text) => budget.charge(cost::row_blob(BlobKind::Str, text.len())),
        Scalar::Bytes(bytes) | Scalar::ByteArray(bytes) => {
            budget.charge(cost::row_blob(BlobKind::Bytes, bytes.len()))
        }
        _ => Ok(()),
    }
}

/// Visits a linked column if it has no children. Returns whether it did.
#[inline(never)]
fn visit_if_leaf<V: Visitor>(
    reader: &Reader,
    visit: Visit,
    budget: &mut Budget,
    visitor: &mut V,
) -> Result<bool, V::Error> {
    if !matches!(reader.kind_at(visit.span.column)?, kind::NONE..=kind::BYTE_ARRAY | kind::ARRAY) {
        return Ok(false);
    }
    let column = reader.column(visit.span)?;
    if !column.form.is_leaf() {
        return Err(column.changed().into());
    }
    budget.charge(cost_of(reader, &column, visit.span)?)?;
    visitor.leaf(&column, visit, budget).map(|()| true)
}
