//! Writes few or unlike values in one pass, as the tagged values of a row column.
//!
//! Where a value is better stored in a column, such as a long list, the row encoder pauses. The
//! column encoder writes that value, and the row continues with a link to it. Both keep their
//! objects on one stack, and neither recurses.

mod choice;
mod containers;
mod objects;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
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
use crate::raw::{self, Array, Builtin, Kept, Object, Rest, SHORT_STRING, Text};

/// A longer string goes in a column, which copies it straight from its object to the frame.
const MAX_STRING: usize = 16 << 10;

// A lazy reader finds a value by skipping those before it. To bound that work, a container is moved
// to a row column of its own if it is large, or if its parent has grown large.
const MAX_INLINE: usize = 2 << 10;
const LARGE_PARENT: usize = 32 << 10;
const MAX_INLINE_IN_LARGE_PARENT: usize = raw::MAX_TINY_SIZE;

/// A larger buffer is freed, and not kept for the next call.
const MAX_KEPT: usize = 1 << 20;
static BUFFERS: Kept<Buffers> = Kept::new();

pub struct RowEncoder<'py> {
    buffers: Box<Buffers>,
    classes: Classes<'py>,
}

#[derive(Default)]
struct Buffers {
    out: RowWriter,
    /// The open containers, outermost first. Each row that is being written starts with one whose
    /// `holder` is [`Holder::Row`].
    levels: Vec<Level>,
}

/// A container whose children are being written.
#[derive(Clone, Copy)]
pub struct Level {
    pub holder: Holder,
    /// Its children are `first..end` on the stack of items, and `next` is the first not yet begun.
    pub first: usize,
    pub next: usize,
    pub end: usize,
    /// How many scalars came before those, and were written without being put on the stack.
    pub skipped: usize,
    /// Where its tag is in the buffer.
    start: usize,
    children: Place,
}

/// Where in the tree a value is.
#[derive(Clone, Copy)]
struct Place {
    depth: u32,
    /// Whether an ancestor may appear twice in the tree.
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
#[derive(Clone, Copy)]
pub enum Pause {
    /// The row is finished, and is the column at this position.
    Finished(usize),
    /// The caller must write [`RowEncoder::waiting_job`] as a column, and pass that column to
    /// [`RowEncoder::link`].
    NeedsColumn,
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
#[derive(PartialEq, Eq)]
enum Outcome {
    /// It is written, or its level is open.
    Written,
    NeedsColumn,
}

impl<'py> RowEncoder<'py> {
    #[inline(always)]
    pub fn new(py: Python<'py>) -> Self {
        Self { buffers: BUFFERS.take(py).unwrap_or_else(new_buffers), classes: Classes::default() }
    }

    /// Keeps the buffers for the next call. Every row must be finished.
    #[inline(always)]
    pub fn release(self, py: Python) {
        if self.buffers.out.capacity() <= MAX_KEPT && self.buffers.out.size() == 0 {
            BUFFERS.give(py, self.buffers);
        }
    }

    /// Starts a row column of the job's objects.
    #[inline(always)]
    pub fn begin(&mut self, job: Job) -> Result {
        let (Job { start: first, end, .. }, start) = (job, self.buffers.out.size());
        let (holder, children) =
            (Holder::Row, Place { depth: job.depth as u32, sharing: job.sharing });
        Ok(self.buffers.levels.add(Level {
            holder,
            first,
            next: first,
            end,
            skipped: 0,
            start,
            children,
        })?)
    }

    /// Writes the value that needed a column.
    pub fn link(&mut self, position: usize) {
        self.buffers.out.link(position);
    }

    /// The job of the object that is being written. After an error, that is the one to blame.
    pub fn waiting_job(&self) -> Job {
        self.buffers.levels.last().map_or_else(Job::root, |level| {
            let Place { depth, sharing } = level.children;
            let items = level.next.saturating_sub(1)..level.next;
            Job { depth: depth as usize, sharing, ..Job::default() }.of(items)
        })
    }

    /// The levels of each row that is being written, starting with the innermost row.
    pub fn open_rows(&self) -> impl Iterator<Item = &[Level]> {
        self.buffers.levels.chunk_by(|_, next| next.holder != Holder::Row).rev()
    }

    /// Continues the row that was begun last.
    #[inline(always)]
    pub fn resume(&mut self, context: &mut Context<'_, 'py>) -> Result<Pause> {
        loop {
            let Buffers { out, levels } = &mut *self.buffers;
            let Some(level) = levels.last_mut() else { unreachable!("a row is open") };
            let (index, place) = (level.next, level.children);
            if index == level.end {
                let Level { holder, first, start, .. } = *level;
                levels.pop();
                if holder == Holder::Row {
                    return Ok(Pause::Finished(context.frame.writer.row(
                        out,
                        start,
                        index - first,
                    )));
                }
                context.items.truncate(first);
                self.end_container(context, start);
                continue;
            }
            level.next += 1;
            let outcome = match raw::builtin(&context.items[index]) {
                Builtin::Dict => self.dict(context, index, place),
                Builtin::List | Builtin::Tuple => self.sequence(context, index, place),
                Builtin::Other => self.object(context, index, place),
                Builtin::Array => self.array(context, index, place),
                Builtin::Set => self.set(context, index, place, SequenceKind::Set),
                Builtin::FrozenSet => self.set(context, index, place, SequenceKind::FrozenSet),
                _ => match write_scalars(out, &context.items[index..level.end]) {
                    0 => self.unusual_scalar(context, index, place),
                    written => {
                        level.next = index + written;
                        continue;
                    }
                },
            };
            if outcome? == Outcome::NeedsColumn {
                return Ok(Pause::NeedsColumn);
            }
        }
    }

    /// Ends a container whose tag is at `start`, if all its children are written. Otherwise opens a
    /// level for the children that are on the stack from `first` on, of which `next` is the first
    /// not yet written. `skipped` others came before them.
    #[inline(always)]
    fn continue_container(
        &mut self,
        context: &mut Context<'_, 'py>,
        (holder, start, children): (Holder, usize, Place),
        (first, next, skipped): (usize, usize, usize),
    ) -> Result<Outcome> {
        let end = context.items.len();
        if next < end {
            self.buffers.levels.add(Level {
                holder,
                first,
                next,
                end,
                skipped,
                start,
                children,
            })?;
        } else {
            context.items.truncate(first);
            self.end_container(context, start);
        }
        Ok(Outcome::Written)
    }

    /// Like [`Self::continue_container`], for a container whose children are all on the stack.
    #[inline(always)]
    fn write_children(
        &mut self,
        context: &mut Context<'_, 'py>,
        container: (Holder, usize, Place),
        first: usize,
    ) -> Result<Outcome> {
        let next = first + write_scalars(&mut self.buffers.out, &context.items[first..]);
        self.continue_container(context, container, (first, next, 0))
    }

    #[inline(always)]
    fn end_container(&mut self, context: &mut Context<'_, 'py>, start: usize) {
        let end = self.buffers.out.size();
        if end > MAX_INLINE && end - start > MAX_INLINE_IN_LARGE_PARENT {
            self.move_out_if_large(context, start);
        }
    }

    /// Moves the container at `start`, which is finished, to a row column of its own if it is large.
    #[inline(never)]
    fn move_out_if_large(&mut self, context: &mut Context<'_, 'py>, start: usize) {
        let Buffers { out, levels } = &mut *self.buffers;
        if let Some(parent) = levels.last()
            && (out.size() - start > MAX_INLINE || start - parent.start > LARGE_PARENT)
        {
            let position = context.frame.writer.row(out, start, 1);
            out.link(position);
        }
    }

    /// Writes a large int, a bytearray, or a string that is long or not ASCII.
    #[inline(never)]
    fn unusual_scalar(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
    ) -> Result<Outcome> {
        let (item, frame) = (&context.items[index], &mut *context.frame);
        if let Some(unsigned) = raw::int_value(item).and_then(|int| u64::try_from(int).ok()) {
            self.buffers.out.unsigned(unsigned);
            return Ok(Outcome::Written);
        }
        if let Ok(array) = item.cast_exact::<PyByteArray>()
            && array.len() <= SHORT_STRING
            && let content = array.to_vec()
            && content.len() <= SHORT_STRING
        {
            self.buffers.out.blob(BlobKind::ByteArray, &content);
            return Ok(Outcome::Written);
        }
        let Some(text) = Text::stored(item) else { return Ok(Outcome::NeedsColumn) };
        let size = text.bytes.len();
        if size > SHORT_STRING {
            if size > MAX_STRING
                || self
                    .buffers
                    .levels
                    .last()
                    .is_some_and(|parent| self.buffers.out.size() - parent.start > LARGE_PARENT)
                || frame.writer.buffered() >= HELD_AT_MOST
            {
                return Ok(Outcome::NeedsColumn);
            }
            if frame.guard.is_watching(size / BYTES_PER_ITEM) {
                frame.guard.count(item, size / BYTES_PER_ITEM, place.sharing)?;
            }
        }
        if text.is_wide() {
            let mark = frame.writer.wide_text(text.width);
            self.buffers.out.begin_blob(BlobKind::Str, mark.len() + size);
            self.buffers.out.append(mark);
            self.buffers.out.append(text.bytes);
        } else {
            let is_str = raw::builtin(item) == Builtin::Str;
            raw::write_text(
                &mut self.buffers.out,
                if is_str { BlobKind::Str } else { BlobKind::Bytes },
                text,
            );
        }
        Ok(Outcome::Written)
    }

    /// Writes the column of a plain NumPy array, and a link to it.
    #[inline(never)]
    fn array(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
    ) -> Result<Outcome> {
        let item = &context.items[index];
        let may_repeat = place.depth > 0 && (place.sharing != Sharing::No || raw::is_aliased(item));
        let written = Array::of(item).map(|array| context.frame.write_array(array, may_repeat));
        Ok(self.link_if_written(written.transpose()?.flatten()))
    }

    #[inline(always)]
    fn link_if_written(&mut self, position: Option<usize>) -> Outcome {
        position.map_or(Outcome::NeedsColumn, |position| {
            self.buffers.out.link(position);
            Outcome::Written
        })
    }
}

impl<'py> Context<'_, 'py> {
    /// Where to put the children of a container, which are at `depth`.
    ///
    /// A tiny list among them is written without [`Self::enter`]. Its depth needs no check if the
    /// tree has already gone deeper. The guard need not count it, since it is as small as a string.
    #[inline(always)]
    fn rest(&mut self, depth: u32) -> Rest<'_, 'py> {
        let writes_tiny = (depth as usize) < self.deepest && !self.frame.will_be_gathered;
        Rest { stack: self.items, writes_tiny }
    }

    /// Checks the limits for the container at `index`, which adds `levels` to the depth and `weight`
    /// to the guard's count. Returns the place of its children. It runs no Python code.
    #[inline(always)]
    fn enter(&mut self, index: usize, place: Place, levels: u32, weight: usize) -> Result<Place> {
        let depth = self.reach(place.depth + levels)?;
        let (item, guard) = (&self.items[index], &mut self.frame.guard);
        // Another reference to the root is either outside the tree or part of a cycle.
        let is_aliased = place.depth > 0 && raw::is_aliased(item);
        let mut sharing = place.sharing.max(if is_aliased { Sharing::Maybe } else { Sharing::No });
        if guard.is_watching(weight) {
            if guard.count(item, weight, place.sharing)? {
                sharing = Sharing::Yes;
            }
        } else if place.sharing == Sharing::No {
            guard.credit(weight);
        }
        Ok(Place { depth, sharing })
    }

    /// Records that the tree reaches `depth`, and fails if that is over the limit.
    #[inline(always)]
    fn reach(&mut self, depth: u32) -> Result<u32> {
        if depth as usize > MAX_DEPTH {
            return Err(too_deep());
        }
        self.deepest = self.deepest.max(depth as usize);
        Ok(depth)
    }
}

#[cold]
#[expect(clippy::unnecessary_box_returns, reason = "the allocation belongs on the cold path")]
fn new_buffers() -> Box<Buffers> {
    Box::default()
}

/// Writes the leading `items` that are plain scalars, and returns how many there were.
#[inline(never)]
fn write_scalars(out: &mut RowWriter, items: &[Object]) -> usize {
    let is_other = |item| raw::plain_scalar(item).map(|scalar| out.scalar(scalar)).is_none();
    items.iter().position(is_other).unwrap_or(items.len())
}
