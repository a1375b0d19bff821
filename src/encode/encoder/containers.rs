//! Columns of lists, tuples, sets and dicts.

use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::grow::Grow;
use treepack_format::{MAX_TUPLE_WIDTH, SequenceKind};

use super::Encoder;
use super::classes::content_signature;
use crate::encode::forms::KEYS_PER_DICT;
use crate::encode::guard::CONTAINER_WEIGHT;
use crate::encode::job::{Branch, Job, Marks, Role, Sharing, Stage};
use crate::encode::names::is_name;
use crate::errors::{Result, changed_size};
use crate::key_work;
use crate::raw::{self, Builtin, Object, Sequence};

impl<'py> Encoder<'_, 'py> {
    pub fn sequences(&mut self, job: Job, kind: SequenceKind) -> Result {
        if kind == SequenceKind::List
            && job.stage == Stage::Fresh
            && job.count() > 1
            && self.have_different_contents(job)?
        {
            return self.sort(job);
        }
        let marks = self.marks();
        let child = self.measure(job, |item| Sequence::of(item).map_or(0, Sequence::len))?;
        let ends = &self.sizes[marks.sizes..];
        let (count, width, total) = (job.count(), ends[0], ends[ends.len() - 1]);
        let are_rows = kind == SequenceKind::Tuple
            && count > 1
            && (1..=MAX_TUPLE_WIDTH).contains(&width)
            && ends.iter().zip(1..).all(|(&end, row)| end == row * width);
        if are_rows {
            self.items.checked_reserve(total)?;
            for field in 0..width {
                for row in job.items() {
                    self.frame.interrupts.check(1)?;
                    let value = Sequence::of(&self.items[row]).and_then(|row| row.get(field));
                    self.items.extend(value);
                }
                self.jobs.add(child.of(self.items.len() - count..self.items.len()))?;
            }
            self.open(job, Branch::Tuple, marks);
        } else if let Some(inner) = self.inner_numbers(job, marks, total)? {
            self.links.add(inner)?;
            self.open(job, Branch::Sequence(kind), marks);
        } else {
            self.items.checked_reserve(total)?;
            if !self.for_each_chunk(job, marks, |sequence, chunk, items, _| {
                sequence.append_items(chunk, items)
            })? {
                return Err(changed_size(self.py));
            }
            self.open_sequence(job, kind, child, marks)?;
        }
        Ok(())
    }

    fn have_different_contents(&self, job: Job) -> Result<bool> {
        let mut first = None;
        for chunk in self.frame.interrupts.chunks(job.items()) {
            let mut signatures = self.items[chunk?].iter().filter_map(content_signature);
            if signatures.any(|signature| signature != *first.get_or_insert(signature)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Calls `take` with each chunk of each sequence, and the stacks of items and numbers, until it
    /// returns false. A signal handler can change a sequence between chunks.
    #[inline(always)]
    fn for_each_chunk(
        &mut self,
        job: Job,
        marks: Marks,
        take: impl Fn(Sequence<'_, 'py>, Range<usize>, &mut Vec<Object<'py>>, &mut Vec<i64>) -> bool,
    ) -> Result<bool> {
        let mut start = 0;
        for (index, &end) in job.items().zip(&self.sizes[marks.sizes..]) {
            let item = self.items[index].clone();
            for chunk in self.frame.interrupts.chunks(0..end - start) {
                let chunk = chunk?;
                let Some(sequence) =
                    Sequence::of(&item).filter(|sequence| sequence.len() == end - start)
                else {
                    self.culprit = index;
                    return Err(changed_size(self.py));
                };
                if !take(sequence, chunk, &mut self.items, &mut self.frame.numbers) {
                    return Ok(false);
                }
            }
            start = end;
        }
        Ok(true)
    }

    pub fn sets(&mut self, job: Job, kind: SequenceKind) -> Result {
        let marks = self.marks();
        let child = self.measure(job, |set| set.len().unwrap_or(0))?;
        // Creating an iterator can start a garbage collection, whose destructors can change any
        // set.
        for (index, end) in job.items().zip(marks.sizes..) {
            self.culprit = index;
            let start = self.items.len();
            for member in self.items[index].try_iter()? {
                self.items.add(member?)?;
                self.frame.interrupts.check(1)?;
            }
            self.frame.writer.charge(key_work::of(&self.items[start..], &self.frame.interrupts)?);
            self.sizes[end] = self.items.len() - marks.items;
        }
        self.open_sequence(job, kind, child, marks)
    }

    pub fn dicts(&mut self, job: Job) -> Result {
        let marks = self.marks();
        let child = self.measure(job, raw::dict_len)?;
        if self.records(job, child, marks)? {
            return Ok(());
        }
        if job.stage == Stage::Fresh && job.count() > 1 {
            self.sizes.truncate(marks.sizes);
            let sharing = if child.sharing == Sharing::Yes { Sharing::Yes } else { job.sharing };
            // The guard has counted these dicts. Mark them, so that the variants do not count them
            // as repeats.
            return self.sort(Job { stage: Stage::Counted, sharing, ..job });
        }
        let total = self.sizes[self.sizes.len() - 1];
        let mut values = Vec::new();
        values.checked_reserve(total)?;
        self.items.checked_reserve(2 * total)?;
        for (index, &end) in job.items().zip(&self.sizes[marks.sizes..]) {
            let (dict, length) = (self.items[index].clone(), end - values.len());
            for (key, value) in raw::entries(&dict)?.take(length) {
                self.items.push(key);
                values.push(value);
                self.frame.interrupts.check(1)?;
            }
            if values.len() != end || raw::dict_len(&dict) != length {
                self.culprit = index;
                return Err(changed_size(self.py));
            }
        }
        self.items.append(&mut values);
        // Hash the keys only after all the dicts are read, since a key's `__hash__` can change any
        // dict.
        let mut start = marks.items;
        for (index, &end) in job.items().zip(&self.sizes[marks.sizes..]) {
            self.culprit = index;
            self.frame.writer.charge(key_work::of(
                &self.items[start..marks.items + end],
                &self.frame.interrupts,
            )?);
            start = marks.items + end;
        }
        let middle = marks.items + total;
        self.jobs.add(child.of(marks.items..middle))?;
        self.jobs.add(Job { role: Role::Unrelated, ..child.of(middle..middle + total) })?;
        self.open(job, Branch::Map, marks);
        Ok(())
    }

    /// Opens the dicts as a record column, if they have the same keys and there are not too many.
    #[inline]
    fn records(&mut self, job: Job, child: Job, marks: Marks) -> Result<bool> {
        let (first, count) = (self.items[job.start].clone(), job.count());
        let width = raw::dict_len(&first);
        if width > KEYS_PER_DICT * count {
            return Ok(false);
        }
        if count == 1 {
            return self.one_record(job, child, marks);
        }
        let ends = &self.sizes[marks.sizes..];
        if ends.iter().zip(1..).any(|(&end, row)| end != row * width) {
            return Ok(false);
        }
        self.items.checked_reserve(width)?;
        self.items.extend(raw::entries(&first)?.map(|(key, _)| key).take_while(is_name));
        let keys = marks.items..self.items.len();
        if keys.len() != width
            || !raw::spread_values(
                &mut self.items,
                job.items(),
                keys.clone(),
                &self.frame.interrupts,
            )?
        {
            self.items.truncate(marks.items);
            return Ok(false);
        }
        for (field, key) in keys.clone().enumerate() {
            let position = self.names.position(&mut self.frame.writer, &self.items[key])?;
            self.links.add(position)?;
            let start = keys.end + field * count;
            self.jobs.add(child.of(start..start + count))?;
        }
        self.open(job, Branch::Record, marks);
        Ok(true)
    }

    /// Like [`Encoder::records`], for a single dict, in one pass.
    #[inline]
    fn one_record(&mut self, job: Job, child: Job, marks: Marks) -> Result<bool> {
        for (key, value) in raw::entries(&self.items[job.start].clone())? {
            if !is_name(&key) {
                self.items.truncate(marks.items);
                self.links.truncate(marks.links);
                self.jobs.truncate(marks.jobs);
                return Ok(false);
            }
            let (position, index) =
                (self.names.position(&mut self.frame.writer, &key)?, self.items.len());
            self.links.add(position)?;
            self.items.add(value)?;
            self.jobs.add(child.of(index..index + 1))?;
        }
        self.open(job, Branch::Record, marks);
        Ok(true)
    }

    /// Writes the inner column straight from the sequences, if they hold just ints or just floats.
    fn inner_numbers(&mut self, job: Job, marks: Marks, total: usize) -> Result<Option<usize>> {
        let first = self.items[job.items()].iter().find_map(|item| Sequence::of(item)?.get(0));
        let Some(kind @ (Builtin::Int | Builtin::Float)) = first.as_ref().map(raw::builtin) else {
            return Ok(None);
        };
        self.frame.numbers.clear();
        self.frame.numbers.checked_reserve(total)?;
        Ok(if kind == Builtin::Int {
            self.for_each_chunk(job, marks, |sequence, chunk, _, out| {
                sequence.append_ints(chunk, out)
            })?
            .then(|| self.frame.writer.ints(&self.frame.numbers, false))
        } else {
            self.for_each_chunk(job, marks, |sequence, chunk, _, out| {
                sequence.append_floats(chunk, out)
            })?
            .then(|| self.frame.writer.floats(&self.frame.numbers))
        })
    }

    fn open_sequence(&mut self, job: Job, kind: SequenceKind, child: Job, marks: Marks) -> Result {
        self.jobs.add(child.of(marks.items..self.items.len()))?;
        self.open(job, Branch::Sequence(kind), marks);
        Ok(())
    }

    /// Pushes each container's end offset onto `sizes`, and checks the limits. Returns a job for
    /// their contents, whose range the caller sets.
    #[inline]
    fn measure(&mut self, job: Job, length: impl Fn(&Object) -> usize) -> Result<Job> {
        self.reach(job.depth + 1)?;
        let (mut total, mut aliased) = (0, false);
        self.sizes.checked_reserve(job.count())?;
        for chunk in self.frame.interrupts.chunks(job.items()) {
            self.sizes.extend(self.items[chunk?].iter().map(|item| {
                let length = length(item);
                aliased |= length > 0 && raw::is_aliased(item);
                total += length;
                total
            }));
        }
        // Another reference to the root is either outside the tree or part of a cycle, so it is not
        // a repeat.
        let aliased = aliased && job.depth > 0;
        let mut child = job.below(if aliased { Sharing::Maybe } else { Sharing::No });
        let weight =
            if job.stage == Stage::Counted { 0 } else { total + CONTAINER_WEIGHT * job.count() };
        if weight > 0 && self.frame.guard.is_watching(weight) {
            for index in job.items() {
                self.frame.interrupts.check(1)?;
                if self.count(index, length(&self.items[index]) + CONTAINER_WEIGHT, &job)? {
                    child.sharing = Sharing::Yes;
                }
            }
        } else if !job.may_repeat() && (job.count() == 1 || !aliased) {
            self.frame.guard.credit(weight);
        }
        Ok(child)
    }
}
