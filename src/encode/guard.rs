//! Refusing trees that would blow up: a container is written again each time that it is met, so a
//! few lists that hold each other twice can stand for more than any memory.

use foldhash::HashMap;

use super::job::{Job, Sharing};
use crate::errors::{Result, out_of_memory, refusal};
use crate::raw::{self, Object};

/// Weights are in items. A tree lighter than this is never looked at.
const WATCHED_FROM: usize = 1 << 20;
/// Repeats may weigh this much, and this many times what is not a repeat.
const ALLOWANCE: usize = 1 << 24;
const MULTIPLE: usize = 64;

pub const CONTAINER_WEIGHT: usize = 4;
pub const CUSTOM_WEIGHT: usize = 16;
/// A string weighs one item for this many bytes.
pub const BYTES_PER_ITEM: usize = 256;

#[derive(Default)]
pub struct Guard<'py> {
    total: usize,
    unique: usize,
    repeats: usize,
    /// What the repeats weighed when a cycle was last looked for.
    searched: usize,
    /// Holds each object, so that its address is not used again.
    seen: HashMap<usize, Object<'py>>,
}

impl<'py> Guard<'py> {
    /// Adds `weight` to the tree. If this returns true, each of its parts must go to `count`.
    #[inline]
    pub fn is_watching(&mut self, weight: usize) -> bool {
        self.total = self.total.saturating_add(weight);
        self.total > WATCHED_FROM
    }

    /// Counts `weight` that was not watched, but is known to be no repeat.
    #[inline]
    pub fn credit(&mut self, weight: usize) {
        self.unique += weight;
    }

    /// True each time the repeats have doubled: they may come from a cycle.
    pub fn suspects_cycle(&mut self) -> bool {
        let has_doubled = self.repeats > 2 * self.searched;
        self.searched = if has_doubled { self.repeats } else { self.searched };
        has_doubled
    }

    /// Returns whether `item` is a repeat.
    pub fn count(&mut self, item: &Object<'py>, weight: usize, job: &Job) -> Result<bool> {
        self.seen.try_reserve(1).map_err(out_of_memory)?;
        let may_repeat = job.may_repeat() || raw::is_aliased(item);
        if !may_repeat || self.seen.insert(item.as_ptr().addr(), item.clone()).is_none() {
            // Below a repeat, what looks new is a state that a hook has made again.
            self.unique += if job.sharing == Sharing::Yes { 0 } else { weight };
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
