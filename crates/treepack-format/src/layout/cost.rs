//! What decoding costs, in bytes of memory, and the limit on it.
//!
//! The figures are near the sizes of CPython's objects. The reader charges them before it builds
//! anything and the writer adds up the same ones, so whatever is written opens by default. Raising
//! one, or lowering the default, could lock out frames that are already stored.

use crate::{BlobKind, Error, Result, SequenceKind};

const FLOOR: usize = 64 << 20;
const MULTIPLE: usize = 256;

/// Each visit to a column, which bounds the time that empty ones can take.
pub(crate) const VISIT: usize = 64;
/// An item that needs no object of its own.
pub(crate) const SLOT: usize = 16;
pub(crate) const NUMBER: usize = 48;
pub(crate) const CUSTOM: usize = 256;
pub(crate) const REFERENCE: usize = 64;
const OBJECT: usize = 64;
const DICT: usize = 192;
const HASHED_ENTRY: usize = 48;

pub fn default_limit(frame_length: usize) -> usize {
    frame_length.saturating_mul(MULTIPLE).saturating_add(FLOOR)
}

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

/// What one read may still spend.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    limit: usize,
    spent: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        // Nothing larger can be allocated, and a saturated cost must never fit.
        Self { limit: limit.min(isize::MAX as usize), spent: 0 }
    }

    #[inline]
    pub fn charge(&mut self, cost: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(cost);
        if self.spent > self.limit { Err(Error::TooLarge { limit: self.limit }) } else { Ok(()) }
    }

    /// As [`Budget::charge`], but nothing is spent if it does not fit.
    #[inline(always)]
    pub fn try_charge(&mut self, cost: usize) -> bool {
        let spent = self.spent.saturating_add(cost);
        let fits = spent <= self.limit;
        if fits {
            self.spent = spent;
        }
        fits
    }

    /// Undoes [`Budget::try_charge`].
    pub(crate) fn refund(&mut self, cost: usize) {
        self.spent -= cost;
    }

    pub fn left(&self) -> usize {
        self.limit.saturating_sub(self.spent)
    }

    pub fn is_exceeded(&self) -> bool {
        self.spent > self.limit
    }

    pub fn spent(&self) -> usize {
        self.spent
    }
}
