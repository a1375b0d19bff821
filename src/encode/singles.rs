//! A short cut for a few small values, which have no use for long columns: each gets its own.
//!
//! It recurses and keeps no path. Where it meets anything unusual it takes back what it wrote, and
//! the encoder does the work, or finds the error.

use pyo3::prelude::*;
use pyo3::types::PyBool;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, LONG_STRING, MAX_DEPTH, SequenceKind, Writer};

use super::blank::Blank;
use super::builder::{Data, FrameBuilder};
use super::forms::{HELD_AT_MOST, KEYS_PER_DICT, MAX_TUPLE_WIDTH, append_text, write_states};
use super::guard::{CONTAINER_WEIGHT, CUSTOM_WEIGHT};
use crate::raw::{self, Array, Builtin, Object, Sequence, Text};
use crate::types::{Splits, StateParts};

/// Longer lists are better off as columns, unless they hold just ints or just floats.
const MAX_ITEMS: usize = 15;
const MAX_NUMBERS: usize = 4096;
const MAX_STRING: usize = 16 << 10;
/// Long strings and arrays are each compared with those before, to find repeats.
const MAX_COMPARED: usize = 32;
/// A thread's stack may be small.
const MAX_LEVELS: usize = 24;
/// In the guard's units. It takes less time than a signal handler may have to wait.
const MAX_WEIGHT: usize = 1 << 19;

pub struct Singles<'s, 'py> {
    frame: &'s mut FrameBuilder<'py>,
    /// Only when it has the whole tree can it tell that an array is not tied to another.
    takes_arrays: bool,
    max_depth: usize,
    parts: Vec<Object<'py>>,
    /// How many objects of a kind it has met. Only they run Python code.
    objects: usize,
    long_strings: Vec<Object<'py>>,
    pub weight: usize,
    pub deepest: usize,
    /// If the guard is watching: what may be in the tree twice, each with its own weight.
    pub watched: Option<Vec<(Object<'py>, usize)>>,
    /// After it gave up, the addresses of the containers around that place.
    pub refused: Vec<usize>,
    urgent: Option<PyErr>,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub depth: usize,
    pub may_repeat: bool,
}

impl<'s, 'py> Singles<'s, 'py> {
    #[inline(always)]
    pub fn new(frame: &'s mut FrameBuilder<'py>, depth: usize, is_watched: bool) -> Self {
        Self {
            frame,
            takes_arrays: depth == 0,
            max_depth: MAX_DEPTH.min(depth + MAX_LEVELS),
            parts: Vec::new(),
            objects: 0,
            long_strings: Vec::new(),
            weight: 0,
            deepest: depth,
            watched: is_watched.then(Vec::new),
            refused: Vec::new(),
            urgent: None,
        }
    }

    /// Writes a column of `items`, or else nothing.
    #[inline(always)]
    pub fn run(&mut self, items: &[Object<'py>], place: Place) -> PyResult<Option<usize>> {
        let (checkpoint, links) = (self.frame.writer.checkpoint(), self.frame.links.len());
        let position = match items {
            [only] => self.value(only, place),
            _ => self.several(items, place),
        };
        if position.is_none() {
            let frame = &mut *self.frame;
            frame.writer.roll_back(checkpoint);
            frame.names.forget_from(frame.writer.position());
            frame.links.truncate(links);
            if self.takes_arrays {
                frame.data = Data::default();
            }
        }
        self.urgent.take().map_or(Ok(position), Err)
    }

    #[inline(never)]
    fn several(&mut self, items: &[Object<'py>], place: Place) -> Option<usize> {
        let mark = self.each(items.len(), place, |index| items.get(index).cloned())?;
        Some(self.close(mark, column_of))
    }

    #[inline(always)]
    pub fn into_refused(self) -> Vec<usize> {
        self.refused
    }

    /// Only the loops over items have their own copies of [`Singles::inlined_value`].
    #[inline(never)]
    fn value(&mut self, item: &Object<'py>, place: Place) -> Option<usize> {
        self.inlined_value(item, place)
    }

    #[inline(always)]
    fn inlined_value(&mut self, item: &Object<'py>, place: Place) -> Option<usize> {
        let writer = &mut self.frame.writer;
        let position = match raw::builtin(item) {
            Builtin::Str => return self.string(item, Text::of(item)?, BlobKind::Str, place),
            Builtin::Int => return Some(writer.one_int(raw::small_int(item)?)),
            Builtin::Float => return Some(writer.one_float(raw::float_bits(item)?)),
            Builtin::None => return Some(writer.nones(1)),
            Builtin::Bool => return Some(writer.one_bool(item.is(PyBool::new(item.py(), true)))),
            Builtin::Bytes => return self.bytes(item, place),
            Builtin::Array if self.takes_arrays => return self.array(item),
            Builtin::Dict => self.dict(item, place),
            Builtin::List => self.sequence(item, SequenceKind::List, place),
            Builtin::Tuple => self.sequence(item, SequenceKind::Tuple, place),
            Builtin::Other => self.object(item, place),
            _ => return None,
        };
        if position.is_none() {
            self.refuse(item);
        }
        position
    }

    #[cold]
    #[inline(never)]
    fn refuse(&mut self, container: &Object) {
        self.refused.push(container.as_ptr().addr());
    }

    #[inline(never)]
    fn bytes(&mut self, item: &Object<'py>, place: Place) -> Option<usize> {
        self.string(item, Text::stored(item)?, BlobKind::Bytes, place)
    }

    #[inline(always)]
    fn string(
        &mut self,
        item: &Object<'py>,
        text: Text,
        kind: BlobKind,
        place: Place,
    ) -> Option<usize> {
        if text.bytes.len() >= LONG_STRING {
            self.admit_long(item, text, place)?;
        }
        let writer = &mut self.frame.writer;
        let size = append_text(writer, text);
        Some(writer.one_blob(kind, size))
    }

    #[inline(never)]
    fn admit_long(&mut self, item: &Object<'py>, text: Text, place: Place) -> Option<()> {
        let is_same = |known| Text::stored(known).is_some_and(|known| known.equals(text));
        if text.bytes.len() >= MAX_STRING
            || self.frame.writer.buffered() >= HELD_AT_MOST
            || self.long_strings.len() == MAX_COMPARED
            || self.long_strings.iter().any(is_same)
        {
            return None;
        }
        self.weigh(item, text.bytes.len() / LONG_STRING, place)?;
        self.long_strings.add(item.clone()).ok()
    }

    #[inline(never)]
    fn dict(&mut self, dict: &Object<'py>, place: Place) -> Option<usize> {
        let width = Some(raw::dict_len(dict)).filter(|&width| width <= KEYS_PER_DICT)?;
        let place = self.enter(dict, width + CONTAINER_WEIGHT, place)?;
        let (mark, mut entries) = (self.make_links(2 * width)?, raw::entries(dict).ok()?);
        let objects = self.objects;
        for field in mark..mark + width {
            let (key, value) = entries.next()?;
            let FrameBuilder { names, writer, links, .. } = &mut *self.frame;
            links[field] = names.of_key(writer, &key).ok()??;
            self.frame.links[field + width] = self.inlined_value(&value, place)?;
        }
        // Another thread may have added a key since it was measured.
        (cfg!(not(Py_GIL_DISABLED)) || entries.next().is_none()).then_some(())?;
        if self.objects != objects {
            // The dict may have been reordered meanwhile, and have shown a key twice.
            let keys = &self.frame.links[mark..mark + width];
            let are_distinct = (1..width).all(|field| !keys[..field].contains(&keys[field]));
            (are_distinct && raw::dict_len(dict) == width).then_some(())?;
        }
        Some(self.close(mark, |writer, links| writer.records(1, links)))
    }

    #[inline(never)]
    fn sequence(&mut self, item: &Object<'py>, kind: SequenceKind, place: Place) -> Option<usize> {
        let sequence = Sequence::of(item)?;
        let count = sequence.len();
        let place = self.enter(item, count + CONTAINER_WEIGHT, place)?;
        let is_row = kind == SequenceKind::Tuple && (1..=MAX_TUPLE_WIDTH).contains(&count);
        let inner = if count == 0 {
            self.frame.writer.nones(0)
        } else if let Some(numbers) =
            (!is_row && count > 1).then(|| self.numbers(sequence, count)).flatten()
        {
            numbers
        } else {
            (is_row || count <= MAX_ITEMS).then_some(())?;
            let mark = self.each(count, place, |index| sequence.get(index))?;
            if is_row {
                return Some(self.close(mark, |writer, links| writer.tuples(1, links)));
            }
            self.close(mark, column_of)
        };
        (sequence.len() == count).then_some(())?;
        Some(self.frame.writer.sequences(kind, inner, &[count]))
    }

    #[inline(always)]
    fn numbers(&mut self, sequence: Sequence, count: usize) -> Option<usize> {
        let FrameBuilder { writer, numbers, .. } = &mut *self.frame;
        let first = sequence.get(0)?;
        if count > MAX_NUMBERS || sequence.get(count - 1)?.get_type_ptr() != first.get_type_ptr() {
            return None;
        }
        numbers.clear();
        match raw::builtin(&first) {
            Builtin::Int
                if numbers.checked_reserve(count).is_ok()
                    && sequence.append_ints(0..count, numbers) =>
            {
                Some(writer.ints(numbers, false))
            }
            Builtin::Float
                if numbers.checked_reserve(count).is_ok()
                    && sequence.append_floats(0..count, numbers) =>
            {
                Some(writer.floats(numbers))
            }
            _ => None,
        }
    }

    /// Pushes a link for each item, and returns where they start.
    #[inline(always)]
    fn each(
        &mut self,
        count: usize,
        place: Place,
        get: impl Fn(usize) -> Option<Object<'py>>,
    ) -> Option<usize> {
        let (mark, before) = (self.frame.links.len(), self.frame.data.pieces.len());
        let mut arrays = before;
        for index in 0..count {
            let position = self.inlined_value(&get(index)?, place)?;
            self.frame.links.add(position).ok()?;
            // The arrays of rows must lie side by side, for a view to give them as one.
            if self.frame.data.pieces.len() > arrays {
                (arrays == before).then_some(())?;
                arrays = self.frame.data.pieces.len();
            }
        }
        Some(mark)
    }

    #[inline(never)]
    fn array(&mut self, item: &Object<'py>) -> Option<usize> {
        let FrameBuilder { writer, data, .. } = &mut *self.frame;
        if data.pieces.len() > MAX_COMPARED || data.pieces.iter().any(|piece| piece.is_of(item)) {
            return None;
        }
        data.write_array(writer, Array::of(item)?)
    }

    #[inline(never)]
    fn object(&mut self, object: &Object<'py>, place: Place) -> Option<usize> {
        // The encoder knows those, and the registry does not.
        (!raw::is_numpy_scalar(object)).then_some(())?;
        if self.frame.allows_blanks
            && let Ok(blank) = object.cast_exact::<Blank>()
        {
            let FrameBuilder { writer, data, .. } = &mut *self.frame;
            return self
                .takes_arrays
                .then(|| data.write_blank(object.py(), writer, blank.get()))?;
        }
        self.objects += 1;
        let (py, kind) = (object.py(), self.frame.kinds.of(object));
        let kind = self.defer(kind)?;
        let (Some(native), Splits::States(flavor), false) = (
            kind.native(),
            kind.splits,
            kind.shared || (kind.has_identity && !self.frame.is_surveyed),
        ) else {
            return None;
        };
        let (shape, start, mut numbers) = (&native.shape, self.parts.len(), Default::default());
        let mut place = self.enter(object, CUSTOM_WEIGHT + shape.objects(), place)?;
        if shape.group.is_some() {
            place = self.below(place)?;
        }
        let split = native.split_one(object, &mut numbers, &mut self.parts, &self.frame.interrupts);
        self.defer(split.map_err(PyErr::from))?;
        let (mark, frame) = (self.frame.links.len(), &mut *self.frame);
        frame.writer.charge(native.cost(StateParts::single(&self.parts[start..])));
        frame.links.checked_reserve(shape.names.len() + shape.numbers).ok()?;
        for name in &shape.names {
            frame.links.push(frame.names.position(&mut frame.writer, name.bind(py)).ok()?);
        }
        for &number in &numbers[..shape.numbers] {
            frame.links.push(frame.writer.one_int(number));
        }
        for index in start..self.parts.len() {
            let position = self.value(&self.parts[index].clone(), place)?;
            self.frame.links.add(position).ok()?;
        }
        self.parts.truncate(start);
        let state = self.close(mark, |writer, links| write_states(writer, shape.group, 1, links));
        let FrameBuilder { writer, names, .. } = &mut *self.frame;
        let name = names.position(writer, kind.name.bind(py)).ok()?;
        writer.require(kind.feature);
        Some(writer.customs(1, flavor, name, &[state]))
    }

    /// The place of what `container` holds.
    #[inline(always)]
    fn enter(&mut self, container: &Object<'py>, weight: usize, place: Place) -> Option<Place> {
        let may_repeat = self.weigh(container, weight, place)?;
        self.below(Place { may_repeat, ..place })
    }

    #[inline(always)]
    fn below(&mut self, place: Place) -> Option<Place> {
        let depth = place.depth + 1;
        self.deepest = self.deepest.max(depth);
        (depth <= self.max_depth).then_some(Place { depth, ..place })
    }

    /// Returns whether the guard must look at what `item` holds.
    #[inline(always)]
    fn weigh(&mut self, item: &Object<'py>, weight: usize, place: Place) -> Option<bool> {
        self.weight += weight;
        (self.weight <= MAX_WEIGHT).then_some(())?;
        match &mut self.watched {
            Some(watched) if place.may_repeat || raw::is_aliased(item) => {
                watched.add((item.clone(), weight)).ok().map(|()| true)
            }
            _ => Some(false),
        }
    }

    #[inline(always)]
    fn make_links(&mut self, count: usize) -> Option<usize> {
        let (mark, links) = (self.frame.links.len(), &mut self.frame.links);
        links.checked_reserve(count).ok()?;
        links.resize(mark + count, 0);
        Some(mark)
    }

    /// Has `write` write a column of the links from `mark` on, and pops them.
    #[inline(always)]
    fn close(&mut self, mark: usize, write: impl FnOnce(&mut Writer, &[usize]) -> usize) -> usize {
        let position = write(&mut self.frame.writer, &self.frame.links[mark..]);
        self.frame.links.truncate(mark);
        position
    }

    #[inline(always)]
    fn defer<T>(&mut self, result: PyResult<T>) -> Option<T> {
        self.frame.interrupts.defer(result).unwrap_or_else(|urgent| {
            self.urgent = Some(urgent);
            None
        })
    }
}

#[inline(always)]
fn column_of(writer: &mut Writer, items: &[usize]) -> usize {
    if let [only] = *items { only } else { writer.one_by_one(items) }
}
