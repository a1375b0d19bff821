//! The part of a walk that reads the tagged values of a row column, in one pass.
//!
//! It descends by recursion, which is fastest, but only for a few levels. Below those, and at a
//! link to a column that has children, the row is *paused*: each call saves its [`Level`] as it
//! returns, and the walk continues from them later. So rows and columns can nest to any depth
//! without using up the thread's stack.

use crate::cost::{self, Budget};
use crate::grow::Grow;
use crate::layout::tags;
use crate::layout::terms::kind;
use crate::read::row_object::MAX_NUMBERS;
use crate::read::stacks::{Container, Level, Open};
use crate::read::visitor::cost_of;
use crate::{
    BlobKind, Column, Error, Flavor, Form, Keys, MAX_DEPTH, Reader, Result, Role, Row, RowObject,
    Scalar, SequenceKind, Span, Template, Token, Tokens, Visit, Visitor, Walk,
};

/// How many levels of the tree are read by recursion before the row is paused.
const MAX_RECURSION: usize = 24;

impl Walk {
    /// Visits the values of `visit`, of which the first is at `tokens`. It may leave the row paused.
    #[inline(always)]
    pub(crate) fn begin_row<'a, V: Visitor>(
        &mut self,
        reader: &Reader<'a>,
        tokens: Tokens<'a>,
        (visit, depth): (Visit, usize),
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        let count = visit.span.count();
        budget.charge(cost::VISIT + count * cost::ROW_VALUE)?;
        visitor.begin_values(count);
        let mut row = RowWalk::new(self, reader, budget, visitor, tokens.end);
        row.go_to(depth, visit.in_custom);
        let saved = row.walk.levels.len();
        if row.values(tokens.rest, count).is_none() {
            row.save(Container::Visit, count);
            return row.pause(saved);
        }
        row.end_visit();
        Ok(())
    }

    /// Continues the `row` that was paused last. Any column that it linked to has been visited.
    pub(crate) fn resume_row<V: Visitor>(
        &mut self,
        reader: &Reader,
        row: Row,
        budget: &mut Budget,
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        let Tokens { mut rest, end } = Tokens::at(reader, row.first)?;
        let Some(paused) = self.open.pop() else { return Ok(()) };
        self.pending.truncate(paused.first);
        let mut row = RowWalk::new(self, reader, budget, visitor, end);
        row.deepest = paused.depth + paused.height;
        while let Some(level) = row.walk.levels.pop() {
            let saved = row.walk.levels.len();
            row.go_to(level.depth, level.in_custom);
            let Some(after) = row.values(rest, level.left) else {
                row.save(level.container, level.count);
                return row.pause(saved);
            };
            if matches!(level.container, Container::Visit) {
                break;
            }
            row.in_custom = row.walk.levels.last().is_some_and(|parent| parent.in_custom);
            if row.end_saved(level).is_none() {
                return row.pause(saved);
            }
            rest = after;
        }
        row.end_visit();
        Ok(())
    }
}

/// Reads one row until it ends or stops.
///
/// Its methods take the bytes that are left of the row, and return what they leave of them, which
/// keeps the cursor in registers. They return `None` if the row has stopped, and `stop` says why.
struct RowWalk<'w, 'a, V: Visitor> {
    walk: &'w mut Walk,
    reader: &'w Reader<'a>,
    budget: &'w mut Budget,
    visitor: &'w mut V,
    /// The position of the row column.
    row: usize,
    /// The depth of the values that are being read, and whether they are in a custom type's state.
    depth: usize,
    in_custom: bool,
    /// The greatest depth that the row has reached, and that recursion may reach.
    deepest: usize,
    depth_limit: usize,
    /// The last template that was parsed, which the next record is likely to share.
    template: Option<Template<'a>>,
    stop: Option<Stop<'a, V::Error>>,
    /// After a stop: how many of the innermost container's children have not been started.
    left: usize,
}

enum Stop<'a, E> {
    /// The row continues at these bytes, after the visit of any linked column.
    Paused(&'a [u8], Option<Visit>),
    Failed(E),
}

impl<'w, 'a, V: Visitor> RowWalk<'w, 'a, V> {
    #[inline(always)]
    fn new(
        walk: &'w mut Walk,
        reader: &'w Reader<'a>,
        budget: &'w mut Budget,
        visitor: &'w mut V,
        row: usize,
    ) -> Self {
        Self {
            walk,
            reader,
            budget,
            visitor,
            row,
            depth: 0,
            in_custom: false,
            deepest: 0,
            depth_limit: 0,
            template: None,
            stop: None,
            left: 0,
        }
    }

    /// Sets the place in the tree at which recursion starts.
    #[inline(always)]
    fn go_to(&mut self, depth: usize, in_custom: bool) {
        (self.depth, self.in_custom) = (depth, in_custom);
        self.deepest = self.deepest.max(depth);
        self.depth_limit = MAX_DEPTH.min(depth + MAX_RECURSION);
    }

    /// Visits the next `left` values.
    #[inline(never)]
    fn values(&mut self, mut rest: &'a [u8], mut left: usize) -> Option<&'a [u8]> {
        while left > 0 {
            left -= 1;
            let visited = self.tokens(rest).with_token(
                #[inline(always)]
                |token, after| self.value(token, after.rest),
            );
            let Some(Some(after)) = visited else {
                self.left = left;
                return visited.unwrap_or_else(|| self.fail(self.tokens(&[]).impossible()));
            };
            rest = after;
        }
        Some(rest)
    }

    /// Visits the value that starts with `token`.
    #[inline(always)]
    fn value(&mut self, token: Token<'a>, rest: &'a [u8]) -> Option<&'a [u8]> {
        match token {
            Token::Scalar(scalar) => {
                match scalar {
                    Scalar::Str(text) => self.charge(cost::row_blob(BlobKind::Str, text.len()))?,
                    Scalar::Bytes(bytes) | Scalar::ByteArray(bytes) => {
                        self.charge(cost::row_blob(BlobKind::Bytes, bytes.len()))?;
                    }
                    _ => {}
                }
                let visited = self.visitor.scalar(scalar, self.row);
                self.check(visited).map(|()| rest)
            }
            Token::Sequence(kind, count) => self.sequence(rest, kind, count),
            Token::Dict(count) => self.dict(rest, count),
            Token::Record { template, mask } => self.record(rest, template, mask),
            Token::Object(flavor) => self.object(rest, flavor),
            Token::Link(column) => self.link(rest, column, 1),
            Token::LinkedList { column, count } => self.linked_list(rest, column, count),
        }
    }

    #[inline(never)]
    fn sequence(&mut self, rest: &'a [u8], kind: SequenceKind, count: usize) -> Option<&'a [u8]> {
        self.charge(cost::row_sequence(kind, count))?;
        let takes_ints = self.begin(|visitor| visitor.begin_sequence(kind, count))?.unwrap_or(true);
        let (rest, ints) =
            if count >= 8 && takes_ints { self.leading_ints(rest, count)? } else { (rest, 0) };
        let rest = self.children(rest, 1, (count, count - ints), || Container::Sequence(kind))?;
        self.end_sequence(kind, count).map(|()| rest)
    }

    /// Visits up to `count` ints that are not negative, such as token ids, in a tighter loop than
    /// that of any values. Returns how many there were.
    #[inline(never)]
    fn leading_ints(&mut self, rest: &'a [u8], count: usize) -> Option<(&'a [u8], usize)> {
        let (mut tokens, row, visitor) = (self.tokens(rest), self.row, &mut *self.visitor);
        for visited in 0..count {
            let Some(int) = tokens.natural() else { return Some((tokens.rest, visited)) };
            if let Err(error) = visitor.scalar(Scalar::Int(int.into()), row) {
                return self.fail(error);
            }
        }
        Some((tokens.rest, count))
    }

    #[inline(always)]
    fn end_sequence(&mut self, kind: SequenceKind, count: usize) -> Option<()> {
        let visited = self.visitor.sequence(kind, count, self.row, self.budget);
        self.check(visited)
    }

    #[inline(never)]
    fn dict(&mut self, rest: &'a [u8], count: usize) -> Option<&'a [u8]> {
        let (mut tokens, row) = (self.tokens(rest), self.row);
        let bytes = self.check(tokens.keys(count))?;
        self.charge(cost::row_dict(count) + cost::row_keys(count, bytes.len()))?;
        self.begin(|visitor| visitor.begin_dict(Keys { bytes, count, row }))?;
        let container = || Container::Dict { keys: row - rest.len(), size: bytes.len() };
        let rest = self.children(tokens.rest, 1, (count, count), container)?;
        let visited = self.visitor.dict(Keys { bytes, count, row: self.row });
        self.check(visited).map(|()| rest)
    }

    #[inline(never)]
    fn record(&mut self, rest: &'a [u8], template: usize, mask: u64) -> Option<&'a [u8]> {
        let count = mask.count_ones() as usize;
        let parsed = self.template_at(template, mask)?;
        self.begin(|visitor| visitor.begin_record(&parsed, mask))?;
        let container = || Container::Record { template, mask };
        let rest = self.children(rest, 2, (count, count), container)?;
        self.end_record(&parsed, (mask, count)).map(|()| rest)
    }

    #[inline(always)]
    fn template_at(&mut self, position: usize, mask: u64) -> Option<Template<'a>> {
        match self.template {
            Some(last) if last.position() == position && last.has_fields(mask) => Some(last),
            _ => {
                let template = self.check(Template::at(self.reader, position, mask))?;
                Some(*self.template.insert(template))
            }
        }
    }

    #[inline(always)]
    fn end_record(&mut self, template: &Template, fields: (u64, usize)) -> Option<()> {
        self.charge(cost::row_record(template.width, template.bytes().len()))?;
        let visited = self.visitor.record(template, fields, self.in_custom, self.budget);
        self.check(visited)
    }

    #[inline(never)]
    fn object(&mut self, rest: &'a [u8], flavor: Flavor) -> Option<&'a [u8]> {
        if flavor == Flavor::Value
            && self.depth + tags::UTC_LEVELS <= MAX_DEPTH
            && let Some(rest) = rest.strip_prefix(&tags::UTC[2..])
        {
            self.deepest = self.deepest.max(self.depth + tags::UTC_LEVELS);
            self.charge(cost::ROW_UTC)?;
            let visited = self.visitor.utc();
            return self.check(visited).map(|()| rest);
        }
        let (mut tokens, mut numbers) = (self.tokens(rest), [0; MAX_NUMBERS]);
        let (name, in_custom) = (tokens.position(), self.in_custom);
        let object = RowObject::parse(&mut tokens, flavor, V::TAKES_PARTS.then_some(&mut numbers));
        let object = self.check(object)?;
        self.charge(object.cost())?;
        self.begin(|visitor| visitor.begin_object(&object))?;
        let (count, stacked) = (object.numbers.len() + object.stacked, object.stacked);
        let (has_group, container) = (object.group.is_some(), Container::object(name, &object));
        self.in_custom |= !flavor.has_fields();
        let levels = 1 + usize::from(has_group);
        let rest = self.children(tokens.rest, levels, (count, stacked), || container);
        // If the row has stopped, the containers around the object are saved with this too.
        self.in_custom = in_custom;
        let rest = rest?;
        self.end_object(&object).map(|()| rest)
    }

    #[inline(always)]
    fn end_object(&mut self, object: &RowObject) -> Option<()> {
        let visited = self.visitor.object(object, self.in_custom, self.budget);
        self.check(visited)
    }

    #[inline(never)]
    fn linked_list(&mut self, rest: &'a [u8], column: usize, count: usize) -> Option<&'a [u8]> {
        self.charge(cost::row_sequence(SequenceKind::List, 0))?;
        if self.depth == MAX_DEPTH {
            return self.fail(Error::TooDeep);
        }
        self.begin(|visitor| visitor.begin_sequence(SequenceKind::List, count))?;
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        let is_visited = count == 0 || self.link(rest, column, count).is_some();
        if !is_visited {
            self.left = 0;
            self.save(Container::LinkedList(count), 0);
        }
        self.depth -= 1;
        is_visited.then(|| self.end_sequence(SequenceKind::List, count))?.map(|()| rest)
    }

    /// Visits the first `count` items of a column that has no children. For any other, it pauses.
    #[inline(never)]
    fn link(&mut self, rest: &'a [u8], column: usize, count: usize) -> Option<&'a [u8]> {
        let (reader, span) = (self.reader, Span::new(column, 0..count));
        let visit = Visit { span, role: Role::Value, in_custom: self.in_custom };
        let kind = self.check(reader.kind_at(column))?;
        if !matches!(kind, kind::NONE..=kind::BYTE_ARRAY | kind::ARRAY) {
            self.stop = Some(Stop::Paused(rest, Some(visit)));
            return None;
        }
        let visited = reader.with_column(
            span,
            #[inline(always)]
            |column| {
                if !column.form.is_leaf() {
                    return Err(column.changed());
                }
                self.budget.charge(cost_of(reader, &column, span)?)?;
                Ok(self.visitor.leaf(&column, visit, self.budget))
            },
        );
        let visited = self.check(visited)?;
        self.check(visited).map(|()| rest)
    }

    /// Visits the last `left` of the `count` children of a container, which adds `levels` to the
    /// depth. If the row stops, this saves the `container`.
    #[inline(always)]
    fn children(
        &mut self,
        rest: &'a [u8],
        levels: usize,
        (count, left): (usize, usize),
        container: impl FnOnce() -> Container,
    ) -> Option<&'a [u8]> {
        self.depth += levels;
        self.deepest = self.deepest.max(self.depth);
        let rest = if self.depth <= self.depth_limit {
            self.values(rest, left)
        } else {
            self.defer(rest, left)
        };
        if rest.is_none() {
            self.save(container(), count);
        }
        self.depth -= levels;
        rest
    }

    /// Stops before `left` values that are past the limit of recursion.
    #[cold]
    fn defer(&mut self, rest: &'a [u8], left: usize) -> Option<&'a [u8]> {
        if self.depth > MAX_DEPTH {
            return self.fail(Error::TooDeep);
        }
        (self.stop, self.left) = (Some(Stop::Paused(rest, None)), left);
        None
    }

    /// Saves a container in which the row has stopped. The calls return from the innermost one, so
    /// the levels are pushed in reverse, until [`Self::pause`] puts them in order.
    #[cold]
    fn save(&mut self, container: Container, count: usize) {
        let Self { left, depth, in_custom, .. } = *self;
        // A container that is too deep is itself the value to blame.
        if depth <= MAX_DEPTH {
            let saved = self.walk.levels.add(Level { container, count, left, depth, in_custom });
            self.check(saved.map_err(Error::from));
        }
    }

    /// Ends a container that was saved, now that its children have been visited.
    fn end_saved(&mut self, Level { container, count, .. }: Level) -> Option<()> {
        match container {
            Container::Visit => Some(()),
            Container::Sequence(kind) => self.end_sequence(kind, count),
            Container::LinkedList(count) => self.end_sequence(SequenceKind::List, count),
            Container::Record { template, mask } => {
                let template = self.template_at(template, mask)?;
                self.end_record(&template, (mask, count))
            }
            Container::Dict { keys, size } => {
                let bytes = self.check(self.reader.read(keys, size))?;
                let visited = self.visitor.dict(Keys { bytes, count, row: self.row });
                self.check(visited)
            }
            Container::Object { name, flavor, .. } => {
                let rest = self.check(self.reader.read(name, self.row - name))?;
                let (mut tokens, mut numbers) = (self.tokens(rest), [0; MAX_NUMBERS]);
                let numbers = V::TAKES_PARTS.then_some(&mut numbers);
                let object = self.check(RowObject::parse(&mut tokens, flavor, numbers))?;
                if Container::object(name, &object) != container {
                    return self.fail(tokens.changed());
                }
                self.end_object(&object)
            }
        }
    }

    /// Tells the column that holds the row how tall the visited values were.
    #[inline(always)]
    fn end_visit(&mut self) {
        if let Some(parent) = self.walk.open.last_mut() {
            parent.height = parent.height.max(self.deepest - self.depth);
        }
    }

    /// Leaves the stopped row on the walk as an open column, whose one child is any linked column.
    /// `saved` is the number of levels that the walk had before the calls that have just returned.
    #[inline(never)]
    fn pause(&mut self, saved: usize) -> Result<(), V::Error> {
        let Walk { open, pending, levels, .. } = self.walk;
        levels[saved..].reverse();
        let (rest, linked, result) = match self.stop.take() {
            Some(Stop::Paused(rest, linked)) => (rest, linked, Ok(())),
            Some(Stop::Failed(error)) => (&[][..], None, Err(error)),
            None => unreachable!("the row has stopped"),
        };
        let depth = levels.last().map_or(0, |level| level.depth);
        let form = Form::Row(Row { first: Tokens { rest, end: self.row }.address() });
        let paused = Open {
            column: Column { position: self.row, count: 0, form },
            visit: Visit { span: Span::new(self.row, 0..0), role: Role::Value, in_custom: false },
            first: pending.len(),
            next: pending.len(),
            unread: 0,
            depth,
            height: self.deepest - depth,
        };
        open.add(paused).map_err(Error::from)?;
        linked.map_or(Ok(()), |linked| pending.add(linked)).map_err(Error::from)?;
        result
    }

    /// Announces a container, if the visitor wants that.
    #[inline(always)]
    #[expect(clippy::option_option, reason = "the outer one says whether the row has stopped")]
    fn begin<T>(&mut self, call: impl FnOnce(&mut V) -> Result<T, V::Error>) -> Option<Option<T>> {
        let result = V::LOOKS_AHEAD.then(|| call(self.visitor)).transpose();
        self.check(result)
    }

    #[inline(always)]
    fn tokens(&self, rest: &'a [u8]) -> Tokens<'a> {
        Tokens { rest, end: self.row }
    }

    #[inline(always)]
    fn charge(&mut self, cost: usize) -> Option<()> {
        let charged = self.budget.charge(cost);
        self.check(charged)
    }

    /// Stops the row if `result` is an error.
    #[inline(always)]
    fn check<T>(&mut self, result: Result<T, impl Into<V::Error>>) -> Option<T> {
        result.map_or_else(|error| self.fail(error), Some)
    }

    #[inline(always)]
    fn fail<T>(&mut self, error: impl Into<V::Error>) -> Option<T> {
        self.set_error(error);
        None
    }

    #[cold]
    #[inline(never)]
    fn set_error(&mut self, error: impl Into<V::Error>) {
        self.stop = Some(Stop::Failed(error.into()));
    }
}
