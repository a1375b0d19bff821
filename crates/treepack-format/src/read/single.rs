//! A short cut for columns of one item, which is all that a small or uneven tree is made of.
//!
//! It accepts only what the general walk accepts, at the same cost. Where it meets anything else
//! it stops, and the walk goes on from that very place.

use crate::cost::{self, Budget};
use crate::dtype::Plain;
use crate::layout::terms::kind;
use crate::read::arrays::{BUFFER_ALIGNMENT, STACKED};
use crate::read::fields::Fields;
use crate::read::visitor::{MAX_RANK, cost_of};
use crate::{
    BlobKind, Flavor, Group, HEADER_SIZE, Library, MAX_DEPTH, Reader, Role, SequenceKind, Single,
    Span, Visit, Visitor,
};

/// It recurses, and a thread's stack may be small.
const MAX_LEVELS: usize = 24;

/// A column that the short cut left open.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Unfinished {
    /// How many of its children were visited.
    pub done: usize,
    /// How many items those have.
    pub values: usize,
    /// The most levels in those.
    pub height: usize,
}

/// Each step returns how many levels its value has, or `None` if it stopped.
pub(crate) struct ShortCut<'a, 'r, V: Visitor> {
    reader: &'r Reader<'a>,
    structure: &'a [u8],
    budget: &'r mut Budget,
    visitor: &'r mut V,
    /// After a stop, the columns around that place, innermost first.
    pub unfinished: Vec<Unfinished>,
    /// Set if the visitor failed there.
    pub error: Option<V::Error>,
}

#[derive(Clone, Copy)]
struct Place {
    role: Role,
    in_custom: bool,
    /// How many more levels may be entered.
    levels: u8,
}

impl Place {
    #[inline(always)]
    fn below(self) -> Option<Self> {
        Some(Self { role: Role::Value, levels: self.levels.checked_sub(1)?, ..self })
    }
}

impl<'a, 'r, V: Visitor> ShortCut<'a, 'r, V> {
    #[inline(always)]
    pub fn new(reader: &'r Reader<'a>, budget: &'r mut Budget, visitor: &'r mut V) -> Self {
        Self {
            reader,
            structure: reader.structure,
            budget,
            visitor,
            unfinished: Vec::new(),
            error: None,
        }
    }

    /// `visit` is of the first item of its column, which is `depth` levels down.
    #[inline(always)]
    pub fn run(&mut self, visit: Visit, depth: usize) -> Option<usize> {
        let levels = MAX_LEVELS.min(MAX_DEPTH - depth) as u8;
        let place = Place { role: visit.role, in_custom: visit.in_custom, levels };
        (visit.span.column >= HEADER_SIZE).then_some(())?;
        self.value(visit.span.column, place)
    }

    /// Only the loop over links has its own copy of [`ShortCut::inlined_value`].
    #[inline(never)]
    fn value(&mut self, position: usize, place: Place) -> Option<usize> {
        self.inlined_value(position, place)
    }

    #[inline(always)]
    fn inlined_value(&mut self, position: usize, place: Place) -> Option<usize> {
        let (kind, mut fields) = self.fields(position, 1)?;
        match kind {
            kind::STR => match fields.string(self.structure) {
                Some(bytes) => {
                    let cost = cost::blobs(BlobKind::Str, 1, bytes.len());
                    self.single(Single::Str(bytes), cost, position, place)
                }
                None => self.leaf(position, 1, place),
            },
            kind::INT => {
                let zigzag = fields.constant()? as i64;
                let int = Single::Int((zigzag >> 1) ^ -(zigzag & 1));
                self.single(int, cost::NUMBER, position, place)
            }
            kind::FLOAT => self.single(
                Single::Float(*fields.rest.first_chunk()?),
                cost::NUMBER,
                position,
                place,
            ),
            kind::NONE => self.single(Single::None, cost::SLOT, position, place),
            kind::BOOL => match fields.constant()? {
                zigzag @ (0 | 2) => {
                    self.single(Single::Bool(zigzag == 2), cost::SLOT, position, place)
                }
                _ => None,
            },
            kind::SEQUENCE | kind::TUPLE | kind::RECORD => self.container(kind, position, place),
            kind::CUSTOM => self.custom(position, place.below()?),
            _ => self.array(position, place),
        }
    }

    #[inline(always)]
    fn single(&mut self, value: Single, cost: usize, at: usize, place: Place) -> Option<usize> {
        if !self.budget.try_charge(cost::VISIT + cost) {
            return None;
        }
        match self.visitor.single(value, place.role) {
            Ok(true) => Some(0),
            Ok(false) => {
                self.budget.refund(cost::VISIT + cost);
                self.leaf(at, 1, place)
            }
            Err(error) => self.fail(error),
        }
    }

    /// Or any other leaf.
    #[inline(never)]
    fn array(&mut self, position: usize, place: Place) -> Option<usize> {
        if let (kind::ARRAY, fields) = self.fields(position, 1)?
            && let Some((array, cost)) = fields.array(self.reader)
        {
            return self.single(array, cost, position, place);
        }
        self.leaf(position, 1, place)
    }

    #[inline(never)]
    fn container(&mut self, kind: u8, position: usize, place: Place) -> Option<usize> {
        let (_, fields) = self.fields(position, 1)?;
        let (group, cost, members) = self.members(kind, fields, place.below()?)?;
        if self.budget.try_charge(cost) {
            match self.visitor.group(group) {
                Ok(true) => return Some(members.height + 1),
                Ok(false) => self.budget.refund(cost),
                Err(error) => return self.fail(error),
            }
        }
        self.stop(members)
    }

    /// Visits the children of a container, and returns what is left to charge for.
    #[inline(always)]
    fn members(
        &mut self,
        kind: u8,
        mut fields: Fields<'a>,
        place: Place,
    ) -> Option<(Group, usize, Unfinished)> {
        if kind != kind::SEQUENCE {
            let width = usize::from(fields.byte().filter(|&width| width < 0x80)?);
            let (group, cost, keys) = match kind {
                kind::RECORD => (Group::Record(width), cost::records(1, width), width),
                _ => (Group::Tuple(width), cost::tuples(1, width), 0),
            };
            let (done, height) = (keys + width, self.links(fields, keys, keys + width, place)?);
            return Some((group, cost::VISIT + cost, Unfinished { done, values: done, height }));
        }
        let (form, inner, count) = (fields.byte()?, fields.link()?, fields.constant()?);
        let group = match form {
            0 => Group::List(count),
            1 => Group::Tuple(count),
            _ => return None,
        };
        let height = match count {
            0 => Some(0),
            1 => self.value(inner, place),
            _ => self.items(inner, count, place),
        };
        let Some(height) = height else { return self.stop(Unfinished::default()) };
        let cost = cost::VISIT + cost::sequences(SequenceKind::List, 1, count);
        Some((group, cost, Unfinished { done: 1, values: count, height }))
    }

    /// A leaf, or a mixed column that has a variant for each item.
    #[inline(always)]
    fn items(&mut self, position: usize, count: usize, place: Place) -> Option<usize> {
        let Some((kind::MIXED, mut fields)) = self.fields(position, count) else {
            return self.leaf(position, count, place);
        };
        let (&[variants, 1], tags) = fields.rest.split_off(..2 + count)?.split_first_chunk()?
        else {
            return None;
        };
        if usize::from(variants) != count || tags.iter().zip(0..).any(|(&tag, it)| tag != it) {
            return None;
        }
        fields.constant()?;
        let height = self.links(fields, 0, count, place)?;
        if self.budget.try_charge(cost::VISIT + cost::mixed(count, count)) {
            return Some(height);
        }
        self.stop(Unfinished { done: count, values: count, height })
    }

    /// Visits the first item of `count` columns, the first of which are `keys`.
    #[inline(never)]
    fn links(
        &mut self,
        mut fields: Fields<'a>,
        keys: usize,
        count: usize,
        place: Place,
    ) -> Option<usize> {
        let (mut done, mut height) = (0, 0);
        while done < keys
            && let Some(key) = fields.link()
            && let Some((kind::STR, string)) = self.fields(key, 1)
            && let Some(bytes) = string.string(self.structure)
        {
            let (cost, place) =
                (cost::blobs(BlobKind::Str, 1, bytes.len()), Place { role: Role::Key, ..place });
            if self.single(Single::Str(bytes), cost, key, place).is_none() {
                break;
            }
            done += 1;
        }
        while (keys..count).contains(&done)
            && let Some(child) = fields.link()
            && let Some(own) = self.inlined_value(child, place)
        {
            (done, height) = (done + 1, height.max(own));
        }
        if done == count {
            Some(height)
        } else {
            self.stop(Unfinished { done, values: done, height })
        }
    }

    #[inline(never)]
    fn custom(&mut self, position: usize, place: Place) -> Option<usize> {
        let (_, mut fields) = self.fields(position, 1)?;
        let flavor = Flavor::from_code(fields.byte()?).filter(|&it| it != Flavor::Container)?;
        let (name, state) = (fields.link()?, fields.link()?);
        let name = self.fields(name, 1).filter(|it| it.0 == kind::STR)?.1.string(self.structure)?;
        let place = if flavor.has_fields() {
            place
        } else {
            Place { role: Role::State, in_custom: true, ..place }
        };
        let (group, cost, parts) = match (self.fields(state, 1), place.below()) {
            (Some((kind @ (kind::TUPLE | kind::RECORD), fields)), Some(place)) => {
                self.members(kind, fields, place).map(|(it, cost, parts)| (Some(it), cost, parts))
            }
            _ => self
                .value(state, place)
                .map(|height| (None, 0, Unfinished { done: 1, values: 1, height })),
        }
        .or_else(|| self.stop(Unfinished::default()))?;
        let cost = cost + cost::VISIT + cost::CUSTOM + name.len();
        let mut charged = *self.budget;
        if charged.try_charge(cost) {
            match self.visitor.object((flavor, name), group, &mut charged) {
                Ok(true) => {
                    *self.budget = charged;
                    return Some(parts.height + 1 + usize::from(group.is_some()));
                }
                Ok(false) => {}
                Err(error) => return self.fail(error),
            }
        }
        self.stop::<()>(parts);
        group.and_then(|_| self.stop(Unfinished::default()))
    }

    /// The first `count` items of a column with no children, in the general way.
    #[inline(never)]
    fn leaf(&mut self, position: usize, count: usize, place: Place) -> Option<usize> {
        let span = Span::new(position, 0..count);
        let column = self.reader.column(span).ok().filter(|column| column.form.is_leaf())?;
        self.budget.try_charge(cost_of(self.reader, &column, span).ok()?).then_some(())?;
        let visit = Visit { span, role: place.role, in_custom: place.in_custom };
        let result = self.visitor.leaf(&column, visit, self.budget);
        result.map_or_else(|error| self.fail(error), |()| Some(0))
    }

    #[cold]
    #[inline(never)]
    fn stop<T>(&mut self, column: Unfinished) -> Option<T> {
        self.unfinished.push(column);
        None
    }

    #[cold]
    #[inline(never)]
    fn fail<T>(&mut self, error: V::Error) -> Option<T> {
        self.error = Some(error);
        None
    }

    /// The kind and the fields of the column at `position`, if it has just `count` items.
    #[inline(always)]
    fn fields(&self, position: usize, count: usize) -> Option<(u8, Fields<'a>)> {
        let &[kind, own @ 0..0x80, ref rest @ ..] = self.structure.get(position..)? else {
            return None;
        };
        (usize::from(own) == count).then_some((kind, Fields { origin: position, rest }))
    }
}

impl<'a> Fields<'a> {
    #[inline(always)]
    fn string(mut self, structure: &'a [u8]) -> Option<&'a [u8]> {
        let size = match *self.rest {
            [size @ 0..0x80, 0, end, ..] if size == end => size.into(),
            _ => match (self.varint()?, self.constant()?) {
                (size, end) if size == end => size,
                _ => return None,
            },
        };
        if size > self.origin - HEADER_SIZE {
            return None;
        }
        structure.get(self.origin - size..self.origin)
    }

    /// With what it costs.
    #[inline(always)]
    fn array(mut self, reader: &Reader<'a>) -> Option<(Single<'a>, usize)> {
        const NUMPY: u8 = Library::NUMPY.0;
        let &[STACKED, NUMPY, 0, code, rank @ 1..=4] = self.rest.split_off(..5)? else {
            return None;
        };
        let dtype = Plain::from_code(code)?;
        let base = self.varint().filter(|base| base.is_multiple_of(BUFFER_ALIGNMENT))?;
        let mut dims = [1; MAX_RANK];
        let trailing = &mut dims[1..rank.into()];
        match self.byte()? {
            0 => trailing.fill(self.varint().filter(|zigzag| zigzag & 1 == 0)? / 2),
            1 => trailing
                .iter_mut()
                .try_for_each(|dim| self.byte().map(|byte| *dim = byte.into()))?,
            _ => return None,
        }
        dims[0] = self.constant()?;
        // Empty arrays have a bound of their own to keep.
        let size = dims.iter().try_fold(dtype.item_size(), |size, &dim| {
            size.checked_mul(dim).filter(|&size| size > 0)
        })?;
        let bytes = reader.data(base..base.checked_add(size)?).ok()?;
        Some((Single::Array { dtype, rank, dims, bytes }, cost::arrays(1, rank.into(), 0)))
    }
}
