//! Writes columns of objects that have a kind, and columns of NumPy scalars.

use std::sync::Arc;

use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use treepack_format::grow::Grow;
use treepack_format::{Extensions, Flavor};

use super::Encoder;
use super::classes::Class;
use super::path::CYCLE;
use crate::encode::guard::CUSTOM_WEIGHT;
use crate::encode::job::{Branch, Job, Open, Role, Sharing, Stage};
use crate::encode::state::Written;
use crate::errors::{Result, final_refusal, out_of_memory, refusal, tolerate};
use crate::raw::{self, Array, Object, Source};
use crate::types::{Kind, Splits};

/// An `encode` hook that keeps returning more objects of its own type may never stop. Since columns
/// are expanded breadth first, they would fill the memory long before the depth limit. So in such a
/// column of more objects than this, the first object is followed to its end before the others.
const DEPTH_FIRST_FROM: usize = 256;

impl Encoder<'_, '_> {
    /// Starts a job whose objects all have the same type, which is not one of the plain built-ins.
    pub fn others(&mut self, job: Job) -> Result {
        if raw::is_numpy_scalar(&self.items[job.start]) && self.scalars(job)? {
            return Ok(());
        }
        let kind = self.kind(job.start)?;
        if self.needs_survey(&kind) {
            return self.survey_and_enter(job);
        }
        if let Some(native) = kind.native()
            && kind.repeats
            && job.role != Role::Words
            && job.count() > 1
            && self.coded_values(job, native)?
        {
            return Ok(());
        }
        self.frame.writer.require(kind.feature);
        match kind.splits {
            Splits::Arrays => self.foreign_arrays(job, &kind),
            Splits::Replacements => self.replace(job, &kind),
            Splits::Pieces => self.joined_bytes(job, &kind),
            Splits::States(_) if kind.shared => self.open_shared(job),
            Splits::States(Flavor::Registered)
                if job.count() > DEPTH_FIRST_FROM && self.is_inside_own_type(job) =>
            {
                self.sort_by(job, |_, index| Ok(Class::Other((index > job.start).into())))
            }
            Splits::States(flavor) => self.states(job, flavor, &kind),
        }
    }

    /// Whether the kind's objects must keep their identity, and the survey that finds the repeated
    /// ones has not run yet.
    fn needs_survey(&self, kind: &Kind) -> bool {
        !self.frame.is_surveyed
            && (kind.has_identity || kind.splits == Splits::States(Flavor::Registered))
    }

    /// Whether the job's objects came from the `encode` hook of their own type, and the first of
    /// them has not already been split off to be written alone.
    fn is_inside_own_type(&self, job: Job) -> bool {
        let class = self.items[job.start].get_type_ptr();
        let has_same_class = |open: &Open| self.items[open.job.start].get_type_ptr() == class;
        let is_after_split = |open: &Open| {
            matches!(open.branch, Branch::Mixed)
                && open.job.items() == (job.start - 1..job.end)
                && has_same_class(open)
        };
        !self.open.last().is_some_and(is_after_split)
            && self
                .open
                .iter()
                .any(|open| matches!(open.branch, Branch::Custom { .. }) && has_same_class(open))
    }

    /// Opens a column of references to the job's objects. Each object is written as a separate
    /// column, because it may contain another object of the same job.
    pub fn open_shared(&mut self, job: Job) -> Result {
        self.jobs.checked_reserve(job.count())?;
        let marks = self.marks();
        self.jobs.extend(
            job.items().map(|index| Job { role: Role::Target, ..job.of(index..index + 1) }),
        );
        self.open(job, Branch::Shared, marks);
        Ok(())
    }

    /// Handles the target of a reference, which is the job's only object. It is written the first
    /// time that it is met, and only linked to after that.
    pub fn target(&mut self, job: Job) -> Result {
        let object = &self.items[job.start];
        let targets = self.customs.targets.get_or_insert_default();
        if let Some(&(_, written)) = targets.get(&object.as_ptr().addr()) {
            let Written { position, height } = written.ok_or_else(|| refusal(CYCLE))?;
            self.links.add(position)?;
            return self.reach(job.depth + height);
        }
        targets.try_reserve(1).map_err(out_of_memory)?;
        targets.insert(object.as_ptr().addr(), (object.clone(), None));
        let kind = if let Some(kind) = self.diverted(job.start) {
            kind.clone()
        } else if Array::of(object).is_some() {
            Kind::of_array(object)?
        } else {
            self.kind(job.start)?
        };
        match kind.splits {
            Splits::States(flavor) => self.states(job, flavor, &kind),
            _ => Err(final_refusal(self.py, "the object's type changed while it was being packed")
                .into()),
        }
    }

    /// Converts the job's objects to their states, and queues those as a column. A container's
    /// extras, such as the `maxlen` of each deque, are queued as a second column.
    fn states(&mut self, job: Job, flavor: Flavor, kind: &Kind) -> Result {
        self.reach(job.depth + 1)?;
        // A kind may return objects that also appear elsewhere in the tree.
        let (marks, mut child) = (self.marks(), job.below(Sharing::Maybe));
        if self.frame.guard.is_watching(CUSTOM_WEIGHT * job.count()) {
            for index in job.items() {
                self.frame.interrupts.check(1)?;
                if self.count(index, CUSTOM_WEIGHT, &job)? {
                    child.sharing = Sharing::Yes;
                }
            }
        }
        self.frame.writer.require(kind.feature);
        let name = kind.name.bind(self.py);
        if let Some(native) = kind.native() {
            return self.native_states(job, child, (flavor, name), native);
        }
        for hook in [&kind.split].into_iter().chain(&kind.extras) {
            self.culprit = job.start;
            self.items.checked_reserve(job.count())?;
            let mut next = self.split(hook, job.items())?;
            for index in job.items() {
                self.culprit = index;
                self.frame.interrupts.check(CUSTOM_WEIGHT)?;
                self.items.push(next()?);
            }
        }
        if let Some(mut next) = kind.costs(&self.items[marks.items..], kind.extras.is_some())? {
            for index in job.items() {
                self.culprit = index;
                self.frame.interrupts.check(4)?;
                self.frame.writer.charge(next()?);
            }
        }
        for start in (marks.items..self.items.len()).step_by(job.count()) {
            // The kind that only marks a value as shared returns that same value as its state.
            let is_wrapped = job.role == Role::Target
                && self.items[start].is(&self.items[job.start])
                && kind.feature == Extensions::SHARED_VALUES;
            let role = if is_wrapped { Role::Wrapped } else { child.role };
            self.jobs.add(Job { role, ..child.of(start..start + job.count()) })?;
        }
        let name = self.names.position(&mut self.frame.writer, name)?;
        self.open(job, Branch::Custom { flavor, name, group: None }, marks);
        Ok(())
    }

    /// Packs what the kind returns in place of each object. An object that appears again gets the
    /// same replacement, so that the encoder still sees it as repeated.
    fn replace(&mut self, job: Job, kind: &Kind) -> Result {
        let marks = self.marks();
        for index in job.items() {
            self.culprit = index;
            self.frame.interrupts.check(CUSTOM_WEIGHT)?;
            let item = self.items[index].clone();
            let address = item.as_ptr().addr();
            let known = self.customs.replacements.get_or_insert_default().get(&address);
            let replacement = if let Some((_, known)) = known {
                known.clone()
            } else {
                if item.is_exact_instance_of::<PyMemoryView>() {
                    // Record the memory that the replacement copies. A strided view has no single
                    // address range, so use that of the object that it views.
                    for buffer in [item.clone(), item.getattr("obj")?] {
                        if let Some(source) = tolerate(self.py, Source::new(&buffer))? {
                            self.frame.data.copied.add(source.addresses())?;
                            break;
                        }
                    }
                }
                let replacement = self.split(&kind.split, index..index + 1)?()?;
                let known = self.customs.replacements.get_or_insert_default();
                known.try_reserve(1).map_err(out_of_memory)?;
                known.insert(address, (item, replacement.clone()));
                replacement
            };
            self.items.add(replacement)?;
        }
        self.jobs.add(Job {
            sharing: job.sharing.max(Sharing::Maybe),
            stage: Stage::Fresh,
            ..job.of(marks.items..self.items.len())
        })?;
        self.open(job, Branch::Replaced, marks);
        Ok(())
    }

    /// Writes NumPy scalars as arrays of rank 0. Returns `false`, having done nothing, if none of
    /// them can be stored that way.
    fn scalars(&mut self, job: Job) -> Result<bool> {
        let marks = self.marks();
        self.items.checked_reserve(job.count())?;
        for index in job.items() {
            self.culprit = index;
            let array = plain_scalar(&self.items[index])?;
            self.items.extend(array);
            self.frame.interrupts.check(4)?;
        }
        let arrays = marks.items..self.items.len();
        if arrays.len() == job.count() {
            self.jobs.add(Job { role: Role::Scalars, stage: Stage::Fresh, ..job.of(arrays) })?;
            self.open(job, Branch::Replaced, marks);
        } else if !arrays.is_empty() {
            self.items.truncate(marks.items);
            self.sort_by(job, |this, index| {
                Ok(Class::Other(plain_scalar(&this.items[index])?.is_some().into()))
            })?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn kind(&mut self, index: usize) -> PyResult<Arc<Kind>> {
        self.culprit = index;
        self.frame.kinds.of(&self.items[index])
    }
}

/// `scalar` as an array of rank 0, unless it holds objects or is a string. As an array, a string
/// would lose its trailing NUL characters.
fn plain_scalar<'py>(scalar: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(raw::scalar_to_array(scalar)?.filter(|array| {
        Array::of(array)
            .map(Array::dtype)
            .is_some_and(|dtype| !dtype.has_object() && !matches!(dtype.kind(), b'S' | b'U'))
    }))
}
