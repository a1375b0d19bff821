//! Writes few or unlike values in one pass, as the tagged values of a row column.
//!
//! Where a value is better stored in a column, such as a long list, the row encoder pauses. The
//! column encoder writes that value, and the row continues with a link to it. Both keep their
//! objects on one stack, and neither recurses.

mod choice;
mod containers;
mod objects;

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray};
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, MAX_DEPTH, RowWriter, SequenceKind};

pub use self::choice::prefers_row;
use self::objects::Classes;
use super::builder::FrameBuilder;
use super::forms::HELD_AT_MOST;
use super::guard::BYTES_PER_ITEM;
use super::job::{Job, Sharing};
use super::survey::Findings;
use crate::errors::{Result, too_deep};
use crate::raw::{self, Array, Builtin, Object, Spare, Text};

/// A string up to this size is always written in the row.
const SHORT_STRING: usize = 255;
/// A longer string goes in a column, which copies it straight from its object to the frame.
const MAX_STRING: usize = 16 << 10;

// A lazy reader finds a value by skipping those before it. To bound that work, a container is moved
// to a row column of its own if it is large, or if its parent has grown large.
const MAX_INLINE: usize = 2 << 10;
const LARGE_PARENT: usize = 32 << 10;
const MAX_INLINE_IN_LARGE_PARENT: usize = 128;

static BUFFER: Spare<u8> = Spare::new();
static LEVELS: Spare<Level> = Spare::new();

pub struct RowEncoder<'py> {
    out: RowWriter,
    /// The open containers, outermost first. Each row that is being written starts with one whose
    /// `holder` is [`Holder::Row`].
    levels: Vec<Level>,
    classes: Classes<'py>,
}

/// A container whose children are being written.
#[derive(Clone, Copy)]
pub struct Level {
    pub holder: Holder,
    /// Its children are `first..end` on the stack of items, and `next` is the first not yet begun.
    pub first: usize,
    pub next: usize,
    pub end: usize,
    /// Where its tag is in the buffer.
    start: usize,
    /// The depth of its children, and whether they may appear twice in the tree.
    depth: usize,
    sharing: Sharing,
}

/// What holds the children of a [`Level`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// No container: they are the values of a row column.
    Row,
    Sequence,
    Dict,
    /// The fields of a record. `mask` has a bit for each that is written.
    Record {
        class: u32,
        mask: u64,
    },
    /// The parts of a built-in value or an enum, which have no path of their own.
    Value,
}

/// Why [`RowEncoder::resume`] returned.
pub enum Pause {
    /// The row is finished, and is the column at this position.
    Finished(usize),
    /// The caller must write this job's one object as a column, and pass that to
    /// [`RowEncoder::link`].
    NeedsColumn(Job),
}

/// What the row encoder shares with the column encoder.
pub struct Context<'a, 'py> {
    pub frame: &'a mut FrameBuilder<'py>,
    pub items: &'a mut Vec<Object<'py>>,
    pub findings: Option<&'a Findings<'py>>,
    /// The greatest depth reached.
    pub deepest: usize,
}

/// What became of a value that is not a plain scalar.
enum Outcome {
    Written,
    /// Its tag is written, and its children are on the stack.
    Opened(Level),
    NeedsColumn,
}

impl<'py> RowEncoder<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>) -> Self {
        let out = RowWriter::new(BUFFER.take(py));
        Self { out, levels: LEVELS.take(py), classes: Classes::default() }
    }

    /// Keeps its allocations for the next call.
    #[inline(always)]
    pub fn release(self, py: Python) {
        BUFFER.give(py, self.out.finish().unwrap_or_default());
        LEVELS.give(py, self.levels);
    }

    /// Starts a row column of the job's objects.
    #[inline(always)]
    pub fn begin(&mut self, job: Job) -> Result {
        let Job { start: first, end, depth, sharing, .. } = job;
        let start = self.out.size();
        let level = Level { holder: Holder::Row, first, next: first, end, start, depth, sharing };
        Ok(self.levels.add(level)?)
    }

    /// Writes the value that needed a column.
    pub fn link(&mut self, position: usize) {
        self.out.link(position);
    }

    /// The index of the object that is being written. After an error, that is the one to blame.
    pub fn current(&self) -> usize {
        self.levels.last().map_or(0, |level| level.next.saturating_sub(1))
    }

    /// The levels of each row that is being written, starting with the innermost row.
    pub fn open_rows(&self) -> impl Iterator<Item = &[Level]> {
        self.levels.chunk_by(|_, next| next.holder != Holder::Row).rev()
    }

    /// Continues the row that was begun last.
    #[inline(never)]
    pub fn resume(&mut self, context: &mut Context<'_, 'py>) -> Result<Pause> {
        loop {
            let Some(level) = self.levels.last_mut() else { unreachable!("a row is open") };
            let mut children = context.items[level.next..level.end].iter();
            let other = children.position(|child| !write_plain_scalar(&mut self.out, child));
            let Some(other) = other else {
                match self.close(context) {
                    Some(position) => return Ok(Pause::Finished(position)),
                    None => continue,
                }
            };
            let index = level.next + other;
            level.next = index + 1;
            let parent = *level;
            match self.write_other(context, index, &parent)? {
                Outcome::Written => {}
                Outcome::Opened(level) => self.levels.add(level)?,
                Outcome::NeedsColumn => {
                    return Ok(Pause::NeedsColumn(parent.job(index..index + 1)));
                }
            }
        }
    }

    /// Pops the innermost level. If that ends the row, returns the position of its column.
    #[inline(always)]
    fn close(&mut self, context: &mut Context<'_, 'py>) -> Option<usize> {
        let Level { holder, first, end, start, .. } = self.levels.pop()?;
        if holder == Holder::Row {
            return Some(context.frame.writer.row(&mut self.out, start, end - first));
        }
        context.items.truncate(first);
        let size = self.out.size() - start;
        if size > MAX_INLINE_IN_LARGE_PARENT
            && let Some(parent) = self.levels.last()
            && (size > MAX_INLINE || start - parent.start > LARGE_PARENT)
            && !(parent.holder == Holder::Row && parent.end - parent.first == 1)
        {
            let position = context.frame.writer.row(&mut self.out, start, 1);
            self.out.link(position);
        }
        None
    }

    #[inline(always)]
    fn write_other(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        parent: &Level,
    ) -> Result<Outcome> {
        match raw::builtin(&context.items[index]) {
            Builtin::Dict => self.dict(context, index, parent),
            Builtin::List => self.sequence(context, index, parent, SequenceKind::List),
            Builtin::Tuple => self.sequence(context, index, parent, SequenceKind::Tuple),
            Builtin::Other => self.object(context, index, parent),
            Builtin::Array => self.array(context, index, parent),
            Builtin::Set => self.set(context, index, parent, SequenceKind::Set),
            Builtin::FrozenSet => self.set(context, index, parent, SequenceKind::FrozenSet),
            _ => self.unusual_scalar(context, index, parent),
        }
    }

    /// Writes a large int, a bytearray, or a string that is long or not ASCII.
    #[inline(never)]
    fn unusual_scalar(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        parent: &Level,
    ) -> Result<Outcome> {
        let (item, frame) = (&context.items[index], &mut *context.frame);
        if let Some(unsigned) = raw::int_value(item).and_then(|int| u64::try_from(int).ok()) {
            self.out.unsigned(unsigned);
            return Ok(Outcome::Written);
        }
        if let Ok(array) = item.cast_exact::<PyByteArray>()
            && array.len() <= SHORT_STRING
            && let content = array.to_vec()
            && content.len() <= SHORT_STRING
        {
            self.out.blob(BlobKind::ByteArray, &content);
            return Ok(Outcome::Written);
        }
        let Some(text) = Text::stored(item) else { return Ok(Outcome::NeedsColumn) };
        let size = text.bytes.len();
        if size > SHORT_STRING {
            if size > MAX_STRING
                || self.out.size() - parent.start > LARGE_PARENT
                || frame.writer.buffered() >= HELD_AT_MOST
            {
                return Ok(Outcome::NeedsColumn);
            }
            if frame.guard.is_watching(size / BYTES_PER_ITEM) {
                frame.guard.count(item, size / BYTES_PER_ITEM, parent.sharing)?;
            }
        }
        if text.is_wide() {
            let mark = frame.writer.wide_text(text.width);
            self.out.begin_blob(BlobKind::Str, mark.len() + size);
            self.out.append(mark);
            self.out.append(text.bytes);
        } else {
            let is_str = raw::builtin(item) == Builtin::Str;
            write_text(&mut self.out, if is_str { BlobKind::Str } else { BlobKind::Bytes }, text);
        }
        Ok(Outcome::Written)
    }

    /// Writes the column of a plain NumPy array, and a link to it.
    #[inline(never)]
    fn array(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        parent: &Level,
    ) -> Result<Outcome> {
        let item = &context.items[index];
        let may_repeat =
            parent.depth > 0 && (parent.sharing != Sharing::No || raw::is_aliased(item));
        let written = Array::of(item).map(|array| context.frame.write_array(array, may_repeat));
        Ok(self.link_if_written(written.transpose()?.flatten()))
    }

    #[inline(always)]
    fn link_if_written(&mut self, position: Option<usize>) -> Outcome {
        position.map_or(Outcome::NeedsColumn, |position| {
            self.out.link(position);
            Outcome::Written
        })
    }

    /// Checks the limits for the container at `index`, which adds `levels` to the depth and `weight`
    /// to the guard's count. Returns its level, with no children yet.
    #[inline(always)]
    fn enter(
        &self,
        context: &mut Context<'_, 'py>,
        (index, parent): (usize, &Level),
        (levels, weight): (usize, usize),
    ) -> Result<Level> {
        let depth = context.reach(parent.depth + levels)?;
        let (item, guard) = (&context.items[index], &mut context.frame.guard);
        // Another reference to the root is either outside the tree or part of a cycle.
        let is_aliased = parent.depth > 0 && raw::is_aliased(item);
        let mut sharing = parent.sharing.max(if is_aliased { Sharing::Maybe } else { Sharing::No });
        if guard.is_watching(weight) {
            if guard.count(item, weight, parent.sharing)? {
                sharing = Sharing::Yes;
            }
        } else if parent.sharing == Sharing::No {
            guard.credit(weight);
        }
        context.frame.interrupts.check(weight)?;
        let (first, start) = (context.items.len(), self.out.size());
        Ok(Level {
            holder: Holder::Sequence,
            first,
            next: first,
            end: first,
            start,
            depth,
            sharing,
        })
    }
}

impl Level {
    /// The job of some of its children.
    fn job(&self, items: Range<usize>) -> Job {
        Job { depth: self.depth, sharing: self.sharing, ..Job::default() }.of(items)
    }

    /// The level, with all the objects that were pushed since it was entered as its children.
    #[inline(always)]
    fn opened(self, holder: Holder, items: &[Object]) -> Outcome {
        Outcome::Opened(Self { holder, end: items.len(), ..self })
    }
}

impl Context<'_, '_> {
    /// Records that the tree reaches `depth`, and fails if that is over the limit.
    #[inline(always)]
    fn reach(&mut self, depth: usize) -> Result<usize> {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        self.deepest = self.deepest.max(depth);
        Ok(depth)
    }
}

/// Writes `item` and returns true, if it is `None`, a bool, a number or a short ASCII string.
#[inline(always)]
fn write_plain_scalar(out: &mut RowWriter, item: &Object) -> bool {
    match raw::builtin(item) {
        Builtin::Str => match Text::of(item) {
            Some(text) if text.is_plain() && text.bytes.len() <= SHORT_STRING => {
                out.blob(BlobKind::Str, text.bytes);
            }
            _ => return false,
        },
        Builtin::Int => match raw::small_int(item) {
            Some(value) => out.int(value),
            None => return false,
        },
        Builtin::Float => out.float(raw::float_bits(item).unwrap_or_default()),
        Builtin::None => out.none(),
        Builtin::Bool => out.bool(item.is(PyBool::new(item.py(), true))),
        _ => return false,
    }
    true
}

/// Writes a string as UTF-8, or bytes as they are.
#[inline(always)]
fn write_text(out: &mut RowWriter, kind: BlobKind, text: Text) {
    out.begin_blob(kind, text.encoded_size());
    text.encode(|bytes| out.append(bytes));
}
