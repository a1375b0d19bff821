//! Columns of lists, tuples, sets and dicts.

use pyo3::prelude::*;
use treepack_format::SequenceKind;

use super::classes::content_signature;
use super::encoder::{Branch, Encoder, Job, Marks};
use super::guard::CONTAINER_WEIGHT;
use super::names::is_name;
use crate::errors::out_of_memory;
use crate::key_work;
use crate::raw::{self, Kind, Object, Sequence};

/// Longer tuples are taken to be sequences, and not rows.
const MAX_TUPLE_WIDTH: usize = 16;
/// A column for each key pays when there are few keys, or many dicts.
const KEYS_PER_DICT: usize = 32;
const HUGE: usize = 1 << 22;

impl Encoder<'_> {
    pub fn sequences(&mut self, job: Job, kind: SequenceKind) -> PyResult<()> {
        if kind == SequenceKind::List && !job.sorted && job.count() > 1 {
            let mut signatures = self.items[job.items()].iter().filter_map(content_signature);
            if signatures.next().is_some_and(|first| signatures.any(|other| other != first)) {
                return self.sort(job);
            }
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
            self.items.reserve(total);
            for field in 0..width {
                for row in job.items() {
                    let value = Sequence::of(&self.items[row]).and_then(|row| row.get(field));
                    self.items.extend(value);
                }
                self.jobs.push(child.of(self.items.len() - count..self.items.len()));
            }
            self.open(job, Branch::Tuple, marks);
        } else if let Some(inner) = self.inner_numbers(job, total) {
            self.links.push(inner);
            self.open(job, Branch::Sequence(kind), marks);
        } else {
            self.items.reserve(total);
            for index in job.items() {
                let item = self.items[index].clone();
                Sequence::of(&item).inspect(|sequence| sequence.append_items(&mut self.items));
            }
            self.open_sequence(job, kind, child, marks);
        }
        Ok(())
    }

    pub fn sets(&mut self, job: Job, kind: SequenceKind) -> PyResult<()> {
        let marks = self.marks();
        let child = self.measure(job, |set| set.len().unwrap_or(0))?;
        self.ran_python = true;
        // Making an iterator can start a collection, whose destructors can change any set.
        for (index, end) in job.items().zip(marks.sizes..) {
            self.culprit = index;
            let start = self.items.len();
            for member in self.items[index].try_iter()? {
                self.items.push(member?);
            }
            self.writer.charge(key_work::of(&self.items[start..])?);
            self.sizes[end] = self.items.len() - marks.items;
        }
        self.open_sequence(job, kind, child, marks);
        Ok(())
    }

    pub fn dicts(&mut self, job: Job) -> PyResult<()> {
        let marks = self.marks();
        let child = self.measure(job, raw::dict_len)?;
        if self.records(job, child, marks) {
            return Ok(());
        }
        if !job.sorted && job.count() > 1 {
            self.sizes.truncate(marks.sizes);
            // The variants must not count the same dicts as repeats.
            return self.sort(Job { counted: true, repeated: child.repeated, ..job });
        }
        let total = self.sizes[self.sizes.len() - 1];
        let mut values = Vec::with_capacity(total);
        self.items.reserve(2 * total);
        for index in job.items() {
            for (key, value) in raw::entries(&self.items[index].clone()) {
                self.items.push(key);
                values.push(value);
            }
        }
        self.items.append(&mut values);
        // Only now, since a key's own `__hash__` can change any dict.
        let mut start = marks.items;
        for (index, &end) in job.items().zip(&self.sizes[marks.sizes..]) {
            self.culprit = index;
            self.writer.charge(key_work::of(&self.items[start..marks.items + end])?);
            start = marks.items + end;
        }
        let middle = marks.items + total;
        self.jobs.push(child.of(marks.items..middle));
        self.jobs.push(Job { unrelated: true, ..child.of(middle..middle + total) });
        self.open(job, Branch::Map, marks);
        Ok(())
    }

    /// Opens the dicts as a record column, if they have the same keys and that pays.
    #[inline]
    fn records(&mut self, job: Job, child: Job, marks: Marks) -> bool {
        let (first, count) = (self.items[job.start].clone(), job.count());
        let width = raw::dict_len(&first);
        if width > KEYS_PER_DICT * count {
            return false;
        }
        if count == 1 {
            return self.one_record(job, child, marks);
        }
        self.items.extend(raw::entries(&first).map(|(key, _)| key).take_while(is_name));
        let keys = marks.items..self.items.len();
        if keys.len() != width || !raw::spread_values(&mut self.items, job.items(), keys.clone()) {
            self.items.truncate(marks.items);
            return false;
        }
        for (field, key) in keys.clone().enumerate() {
            let position = self.names.position(&mut self.writer, self.items[key].clone());
            self.links.push(position);
            let start = keys.end + field * count;
            self.jobs.push(child.of(start..start + count));
        }
        self.open(job, Branch::Record, marks);
        true
    }

    /// As [`Encoder::records`], in one pass.
    #[inline]
    fn one_record(&mut self, job: Job, child: Job, marks: Marks) -> bool {
        for (key, value) in raw::entries(&self.items[job.start].clone()) {
            if !is_name(&key) {
                self.items.truncate(marks.items);
                self.links.truncate(marks.links);
                self.jobs.truncate(marks.jobs);
                return false;
            }
            let (position, index) = (self.names.position(&mut self.writer, key), self.items.len());
            self.links.push(position);
            self.items.push(value);
            self.jobs.push(child.of(index..index + 1));
        }
        self.open(job, Branch::Record, marks);
        true
    }

    /// Writes the inner column straight from the sequences, if they hold just ints or just floats.
    fn inner_numbers(&mut self, job: Job, total: usize) -> Option<usize> {
        let mut sequences = self.items[job.items()].iter().filter_map(Sequence::of);
        let kind = raw::kind(&sequences.clone().find_map(|sequence| sequence.get(0))?);
        if !matches!(kind, Kind::Int | Kind::Float) {
            return None;
        }
        let numbers = &mut self.numbers;
        numbers.clear();
        numbers.reserve(total);
        if kind == Kind::Int {
            sequences
                .all(|sequence| sequence.append_ints(numbers))
                .then(|| self.writer.ints(numbers, false))
        } else {
            sequences
                .all(|sequence| sequence.append_floats(numbers))
                .then(|| self.writer.floats(numbers))
        }
    }

    fn open_sequence(&mut self, job: Job, kind: SequenceKind, child: Job, marks: Marks) {
        self.jobs.push(child.of(marks.items..self.items.len()));
        self.open(job, Branch::Sequence(kind), marks);
    }

    /// Pushes where each container ends on `sizes`, checks the limits, and returns the job of
    /// their contents, less its range.
    #[inline]
    fn measure(&mut self, job: Job, length: impl Fn(&Object) -> usize) -> PyResult<Job> {
        self.reach(job.depth + 1)?;
        let (mut total, mut aliased) = (0, false);
        self.sizes.extend(self.items[job.items()].iter().map(|item| {
            let length = length(item);
            aliased |= length > 0 && raw::is_aliased(item);
            total += length;
            total
        }));
        // Whatever else holds the root is outside the tree, or makes a cycle.
        let aliased = job.aliased || (aliased && job.depth > 0);
        let mut child =
            Job { depth: job.depth + 1, aliased, repeated: job.repeated, ..Job::default() };
        let weight = if job.counted { 0 } else { total + CONTAINER_WEIGHT * job.count() };
        if weight > 0 && self.guard.is_watching(weight) {
            for index in job.items() {
                child.repeated |=
                    self.count(index, length(&self.items[index]) + CONTAINER_WEIGHT, &job)?;
            }
        } else if !job.aliased && (job.count() == 1 || !aliased) {
            self.guard.credit(weight);
        }
        // Repeats can pass the guard and still be more than the memory holds.
        if total >= HUGE {
            self.items.try_reserve(2 * total).map_err(out_of_memory)?;
            self.numbers.clear();
            self.numbers.try_reserve(total).map_err(out_of_memory)?;
        }
        Ok(child)
    }
}
