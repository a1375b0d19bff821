//! Refuses trees that expand exponentially. A container is written each time that it is met, so a
//! chain of lists that each hold the next twice can outgrow any memory.

use foldhash::HashMap;

use super::job::Sharing;
use crate::errors::{Result, out_of_memory, refusal};
use crate::raw::{self, Object};

/// A *weight* estimates the work of writing a value, in units of one item of a container. Repeats
/// are tracked only once the tree weighs more than this.
const WATCHED_FROM: usize = 1 << 20;
/// Repeated containers may weigh `ALLOWANCE`, plus `MULTIPLE` times the rest of the tree.
const ALLOWANCE: usize = 1 << 24;
const MULTIPLE: usize = 64;

pub const CONTAINER_WEIGHT: usize = 4;
pub const CUSTOM_WEIGHT: usize = 16;
/// A string weighs one item for this many bytes.
pub const BYTES_PER_ITEM: usize = 256;

#[derive(Default)]
pub struct Guard<'py> {
    /// The weight of all that has been met so far.
    total: usize,
    /// The counted weight of objects that were met for the first time.
    unique: usize,
    /// The counted weight of objects that were met again.
    repeats: usize,
    /// The value of `repeats` at the last search for a cycle.
    searched: usize,
    /// The objects seen, by address. Each is kept alive, so that its address is not reused.
    seen: Option<Box<HashMap<usize, Object<'py>>>>,
}

impl<'py> Guard<'py> {
    /// Adds `weight` to the total. If this returns true, the caller must pass each object to
    /// `count`.
    #[inline]
    pub fn is_watching(&mut self, weight: usize) -> bool {
        self.total = self.total.saturating_add(weight);
        self.total > WATCHED_FROM
    }

    /// Counts weight that was not passed to `count`, but is known not to be repeated.
    #[inline]
    pub fn credit(&mut self, weight: usize) {
        self.unique += weight;
    }

    /// Returns true each time the repeats have doubled, when it is worth searching for a cycle.
    pub fn suspects_cycle(&mut self) -> bool {
        let has_doubled = self.repeats > 2 * self.searched;
        self.searched = if has_doubled { self.repeats } else { self.searched };
        has_doubled
    }

    /// Returns whether `item` is a repeat.
    #[inline(never)]
    pub fn count(&mut self, item: &Object<'py>, weight: usize, sharing: Sharing) -> Result<bool> {
        let seen = self.seen.get_or_insert_default();
        seen.try_reserve(1).map_err(out_of_memory)?;
        let may_repeat = sharing != Sharing::No || raw::is_aliased(item);
        if !may_repeat || seen.insert(item.as_ptr().addr(), item.clone()).is_none() {
            // Inside a repeated object, a new address is just a state that a hook has built again.
            self.unique += if sharing == Sharing::Yes { 0 } else { weight };
            return Ok(false);
        }
        self.repeats += weight;
        if self.repeats > ALLOWANCE + MULTIPLE * self.unique {
            return Err(refusal(
                "the tree would blow up: it holds the same containers or long strings many times \
                 over, and they are written by value; store them once, or as an array or a type \
                 registered with shared=True",
            )
            .into());
        }
        Ok(true)
    }
}
