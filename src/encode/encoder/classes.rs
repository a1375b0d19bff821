//! Columns of mixed objects. They are sorted into classes, each of which can be written as one
//! column.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::DtypeField;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::job::{Branch, Job, Stage};
use crate::errors::{Result, out_of_memory};
use crate::raw::{self, Array, Builtin, Object, Order, Sequence};

/// At most this many [`Class::Shaped`] classes get their own child of a mixed column. After that,
/// dicts of any new shape share one child, and so do such lists.
const MAX_SHAPES: usize = 32;
/// A list's first item is taken to predict the type of the rest only if the list has at least this
/// many items.
const PREDICTIVE_LENGTH: usize = 16;
/// With more classes than this, they are looked up in a hash table and not scanned.
const SCANNED_CLASSES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    Of(Builtin),
    /// Ints from 2^63 to 2^64.
    Unsigned,
    BigInt,
    /// Dicts with the same keys, or lists with the same type of content, identified by a hash.
    Shaped(Builtin, u64),
    Array {
        dtype: DtypeField,
        rank: u8,
        order: Order,
    },
    /// Objects of any other type, identified by the type's address. Callers of `sort_by` also use
    /// it with numbers of their own, to split a job into groups.
    Other(usize),
}

/// Gives each class a tag, in the order met.
#[derive(Default)]
struct Tags {
    counts: SmallVec<[usize; 16]>,
    /// For each `Builtin`, the tag of its `Class::Of` plus 1, or 0 if it has no tag yet.
    of_kind: [usize; Builtin::Other as usize + 1],
    few: SmallVec<[(Class, usize); SCANNED_CLASSES]>,
    many: Option<HashMap<Class, usize>>,
    shapes: usize,
}

impl Tags {
    #[inline(always)]
    fn count(&mut self, class: Class) -> Result<usize> {
        let tag = match class {
            Class::Of(kind) => self.of_kind(kind),
            _ => self.find(class)?,
        };
        self.counts[tag] += 1;
        Ok(tag)
    }

    #[inline]
    fn of_kind(&mut self, kind: Builtin) -> usize {
        if self.of_kind[kind as usize] == 0 {
            self.counts.push(0);
            self.of_kind[kind as usize] = self.counts.len();
        }
        self.of_kind[kind as usize] - 1
    }

    fn find(&mut self, class: Class) -> Result<usize> {
        let known = match &self.many {
            Some(many) => many.get(&class).copied(),
            None => self.few.iter().find(|entry| entry.0 == class).map(|entry| entry.1),
        };
        if let Some(tag) = known {
            return Ok(tag);
        }
        if let Class::Shaped(kind, _) = class {
            if self.shapes == MAX_SHAPES {
                return Ok(self.of_kind(kind));
            }
            self.shapes += 1;
        }
        let tag = self.counts.len();
        // Reserve for the `Class::Of` tags too, which are pushed without a check.
        self.counts
            .try_reserve(1 + if tag < 16 { 0 } else { self.of_kind.len() })
            .map_err(out_of_memory)?;
        self.counts.push(0);
        if self.few.len() < SCANNED_CLASSES {
            self.few.push((class, tag));
        } else {
            let many = self.many.get_or_insert_with(|| self.few.iter().copied().collect());
            many.try_reserve(1).map_err(out_of_memory)?;
            many.insert(class, tag);
        }
        Ok(tag)
    }
}

impl Encoder<'_, '_> {
    /// Sorts the job's objects by class, and opens a mixed column with one child (a *variant*) for
    /// each class. If there is only one class, the job is written as an ordinary column.
    pub fn sort(&mut self, job: Job) -> Result {
        self.sort_by(job, Self::class_of)
    }

    pub fn sort_by(
        &mut self,
        job: Job,
        class_of: impl Fn(&mut Self, usize) -> Result<Class>,
    ) -> Result {
        let (marks, job) = (self.marks(), Job { stage: job.stage.max(Stage::Sorted), ..job });
        let mut tags = Tags::default();
        self.sizes.checked_reserve(job.count())?;
        for index in job.items() {
            let tag = tags.count(class_of(self, index)?)?;
            self.frame.interrupts.check(1)?;
            self.sizes.push(tag);
        }
        if tags.counts.len() == 1 {
            self.sizes.truncate(marks.sizes);
            return self.enter(job);
        }
        let (mut next, mut start) = (tags.counts, 0);
        for next in &mut next {
            self.jobs.add(job.of(job.start + start..job.start + start + *next))?;
            (*next, start) = (start, start + *next);
        }
        let (items, tags) = (&mut self.items[job.items()], &self.sizes[marks.sizes..]);
        raw::sort_by_tag(items, tags, &mut next, &mut self.frame.numbers)?;
        self.open(job, Branch::Mixed, marks);
        Ok(())
    }

    #[inline]
    fn class_of(&mut self, index: usize) -> Result<Class> {
        let item = &self.items[index];
        Ok(match raw::builtin(item) {
            Builtin::Int if raw::small_int(item).is_some() => Class::Of(Builtin::Int),
            Builtin::Int => match raw::int_value(item) {
                Some(value) if u64::try_from(value).is_ok() => Class::Unsigned,
                _ => Class::BigInt,
            },
            Builtin::Dict => Class::Shaped(Builtin::Dict, key_signature(item)?),
            Builtin::List => content_signature(item)
                .map_or(Class::Of(Builtin::List), |hash| Class::Shaped(Builtin::List, hash)),
            Builtin::Array => {
                self.culprit = index;
                self.array_class(index)?
            }
            Builtin::Other => Class::Other(item.get_type_ptr().addr()),
            kind => Class::Of(kind),
        })
    }
}

#[inline]
fn key_signature(dict: &Object) -> Result<u64> {
    Ok(raw::entries(dict)?.fold(0, |hash: u64, (key, _)| {
        (hash.rotate_left(23) ^ raw::key_hash(&key))
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }))
}

/// A hash of what a list seems to hold. Lists are grouped by it, so that each group's inner column
/// needs no tag per item. `None` if the list is too short to tell.
#[inline]
pub fn content_signature(list: &Object) -> Option<u64> {
    let list = Sequence::of(list).filter(|list| list.len() > 1)?;
    let first = list.get(0)?;
    match Array::of(&first) {
        Some(first) => Some(array_signature(first, &list.get(list.len() - 1)?)),
        None => (list.len() >= PREDICTIVE_LENGTH).then(|| first.get_type_ptr().addr() as u64),
    }
}

fn array_signature(first: Array, last: &Object) -> u64 {
    let trailing = Array::of(last).and_then(|last| first.common_trailing(last));
    FixedState::default().hash_one((
        raw::plain_dtype(&first.dtype()),
        first.signature().1,
        trailing,
    ))
}
