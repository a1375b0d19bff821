//! Estimates of the memory that decoding takes, in bytes, and the limit on that memory.
//!
//! The figures are close to the sizes of CPython's objects. The reader charges them against a
//! [`Budget`] before it builds anything. The writer adds up the same figures, and pads a frame
//! until its default limit covers them, so every frame that is written opens by default. Raising a
//! figure, or lowering the default limit, could make stored frames unreadable.

use crate::{BlobKind, Error, Result, SequenceKind};

const FLOOR: usize = 64 << 20;
const MULTIPLE: usize = 256;

/// The cost of each visit to a column. It bounds the time that a frame of empty columns can take.
pub(crate) const VISIT: usize = 64;
/// The cost of an item that needs no new object, such as `None`.
pub(crate) const SLOT: usize = 16;
pub(crate) const NUMBER: usize = 48;
pub(crate) const CUSTOM: usize = 256;
pub(crate) const REFERENCE: usize = 64;
const OBJECT: usize = 64;
const DICT: usize = 192;
const HASHED_ENTRY: usize = 48;
/// The cost of each value in a row. A string or a container costs more besides.
pub(crate) const ROW_VALUE: usize = NUMBER;
pub(crate) const ROW_OBJECT: usize = CUSTOM + ROW_VALUE;
/// The two objects and two tuples of `timezone.utc`, with the objects' names.
pub(crate) const ROW_UTC: usize = 2 * (ROW_OBJECT + 2 * OBJECT) + 4 * (ROW_VALUE + 17);

/// The `max_size` that applies to a frame of this length if the caller gives none.
pub fn default_limit(frame_length: usize) -> usize {
    frame_length.saturating_mul(MULTIPLE).saturating_add(FLOOR)
}

/// The length that a frame needs for its default limit to cover `cost`.
pub(crate) fn shortest_frame(cost: usize) -> usize {
    cost.saturating_sub(FLOOR).div_ceil(MULTIPLE)
}

pub(crate) fn each(count: usize, cost: usize) -> usize {
    count.saturating_mul(cost)
}

pub(crate) fn blobs(kind: BlobKind, count: usize, size: usize) -> usize {
    // One wide character makes every character of a string take four bytes.
    let per_byte = if kind == BlobKind::Str { 4 } else { 1 };
    each(count, OBJECT).saturating_add(each(size, per_byte))
}

pub(crate) fn arrays(count: usize, rank: usize, description_size: usize) -> usize {
    each(count, 2 * OBJECT + 16 * rank).saturating_add(each(description_size, OBJECT))
}

pub(crate) fn sequences(kind: SequenceKind, count: usize, members: usize) -> usize {
    match kind {
        SequenceKind::List | SequenceKind::Tuple => each(count, OBJECT),
        SequenceKind::Set | SequenceKind::FrozenSet => dicts(count, members),
    }
}

pub(crate) fn dicts(count: usize, entries: usize) -> usize {
    each(count, DICT).saturating_add(each(entries, HASHED_ENTRY))
}

pub(crate) fn tuples(count: usize, width: usize) -> usize {
    each(count, OBJECT).saturating_add(each(width, VISIT))
}

pub(crate) fn records(count: usize, width: usize) -> usize {
    dicts(count, each(count, width)).saturating_add(each(width, 2 * VISIT))
}

pub(crate) fn mixed(count: usize, variants: usize) -> usize {
    each(count, SLOT).saturating_add(each(variants, 2 * VISIT))
}

// The counts in a row are below 2^21, so these sums cannot overflow.

#[inline(always)]
pub(crate) fn row_blob(kind: BlobKind, size: usize) -> usize {
    OBJECT + size * if kind == BlobKind::Str { 4 } else { 1 }
}

#[inline(always)]
pub(crate) fn row_sequence(kind: SequenceKind, count: usize) -> usize {
    match kind {
        SequenceKind::List | SequenceKind::Tuple => OBJECT + count * ROW_VALUE,
        SequenceKind::Set | SequenceKind::FrozenSet => DICT + count * (HASHED_ENTRY + ROW_VALUE),
    }
}

#[inline(always)]
pub(crate) fn row_dict(entries: usize) -> usize {
    DICT + entries * (HASHED_ENTRY + ROW_VALUE)
}

/// The keys of a dict, which take `size` bytes with their tags.
#[inline(always)]
pub(crate) fn row_keys(count: usize, size: usize) -> usize {
    count * OBJECT + 4 * size
}

/// A record of `width` fields, whose template takes `size` bytes.
#[inline(always)]
pub(crate) fn row_record(width: usize, size: usize) -> usize {
    CUSTOM + row_dict(width) + row_keys(width, size)
}

/// The memory limit of one read, and how much has been charged against the limit.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    limit: usize,
    left: usize,
    is_exceeded: bool,
}

impl Budget {
    #[inline]
    pub fn new(limit: usize) -> Self {
        // No allocation can exceed `isize::MAX`. The cap also ensures that a cost which saturated
        // at `usize::MAX` never fits.
        let limit = limit.min(isize::MAX as usize);
        Self { limit, left: limit, is_exceeded: false }
    }

    #[inline(always)]
    pub fn charge(&mut self, cost: usize) -> Result<()> {
        let Some(left) = self.left.checked_sub(cost) else {
            (self.left, self.is_exceeded) = (0, true);
            return Err(Error::TooLarge { limit: self.limit });
        };
        self.left = left;
        Ok(())
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded
    }

    pub fn spent(&self) -> usize {
        self.limit - self.left
    }
}
