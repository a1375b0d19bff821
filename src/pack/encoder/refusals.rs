//! Values that their own kind refuses, and another takes: sparse tensors, and what is pickled.

use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use treepack_format::grow;

use super::Encoder;
use super::classes::Class;
use crate::errors::{self, Done, PackError, out_of_memory};
use crate::kinds::Kind;
use crate::pack::job::{Job, Marks, Role};
use crate::pack::sheet::Sheet;
use crate::raw::Object;

/// Each start finds one more value to pickle. After this many, the tree is pickled whole.
const MOST_STARTS: usize = 8;

/// Libraries refuse with these too.
pub fn may_be_refusal(py: Python, error: &PyErr) -> bool {
    error.is_instance_of::<PyTypeError>(py)
        || error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyBufferError>(py)
}

impl<'py> Encoder<'_, 'py> {
    #[inline]
    pub fn enter_or_divert(&mut self, job: Job) -> Done {
        let marks = self.marks();
        self.enter(job).or_else(|fault| self.recover(job, marks, fault.into()))
    }

    /// Enters the job again, if other kinds take some of its objects.
    #[cold]
    fn recover(&mut self, job: Job, marks: Marks, error: PyErr) -> Done {
        let (py, objects) = (self.py, grow::collect(self.items[job.items()].iter().cloned())?);
        if !may_be_refusal(py, &error)
            || self.sheet.pulse.has_raised()
            || job.role == Role::Scalars
            || self.has_diverted(job)
            || job.items().all(|index| self.diverted(index).is_some())
            || errors::tolerate(py, self.divert(&objects, false).map_err(PyErr::from))?
                != Some(true)
        {
            return Err(error.into());
        }
        if let (Role::Target, Some(targets)) = (job.role, &mut self.customs.targets) {
            targets.remove(&objects[0].as_ptr().addr());
        }
        self.items.truncate(marks.items);
        self.sizes.truncate(marks.sizes);
        self.sheet.links.truncate(marks.links);
        self.jobs.truncate(marks.jobs);
        self.enter(job)
    }

    /// Returns whether any of `objects` was.
    fn divert(&mut self, objects: &[Object<'py>], at_once: bool) -> Done<bool> {
        let (kinds, mut any) = (Kind::instead(objects, self.allow_pickle, at_once)?, false);
        for (object, kind) in objects.iter().zip(kinds) {
            if let Some(kind) = kind {
                let diverted = self.customs.diverted.get_or_insert_default();
                diverted.try_reserve(1).map_err(out_of_memory)?;
                diverted.insert(object.as_ptr().addr(), (object.clone(), kind));
                any = true;
            }
        }
        Ok(any)
    }

    pub fn diverted(&self, index: usize) -> Option<&Arc<Kind>> {
        let diverted = self.customs.diverted.as_ref()?;
        diverted.get(&self.items[index].as_ptr().addr()).map(|(_, kind)| kind)
    }

    /// Whether some of the job's objects have yet to be sent to their other kinds.
    pub fn has_diverted(&self, job: Job) -> bool {
        job.role != Role::Target && job.items().any(|index| self.diverted(index).is_some())
    }

    #[cold]
    pub fn sort_out_diverted(&mut self, job: Job) -> Done {
        if job.items().all(|index| self.diverted(index).is_some()) {
            return self.open_shared(job);
        }
        let first = self.jobs.len();
        self.sort_by(job, |this, index| Ok(Class::Other(this.diverted(index).is_some().into())))?;
        // The others are no more alike than they were.
        self.jobs[first..].iter_mut().for_each(|child| child.stage = job.stage);
        Ok(())
    }

    /// After an `error` that pickling one value does not mend, writes the tree afresh with more of
    /// it pickled: a value that contains itself, a record that may leave a field out of its pickle,
    /// or else the whole.
    #[cold]
    pub fn start_over(mut self, tree: &Object<'py>, mut error: PyErr) -> PyResult<usize> {
        let (py, mut larger, mut of_pickle) = (self.py, Vec::new(), None);
        loop {
            let is_refusal =
                error.is_instance_of::<PackError>(py) && !self.sheet.pulse.has_raised();
            // One with a cause is about a hook that failed, or about pickle itself.
            let is_of_shape = error.cause(py).is_none();
            let located = self.locate(error);
            if !(self.allow_pickle && is_refusal) || errors::is_urgent(py, &located) {
                return Err(located);
            }
            let next = if is_of_shape {
                Some(self.cycle()?.unwrap_or_else(|| tree.clone()))
            } else {
                self.diverted(self.culprit).and_then(|_| self.record_above())
            };
            let Some(next) = next.filter(|_| !larger.last().is_some_and(|it| tree.is(it))) else {
                return Err(of_pickle.unwrap_or(located));
            };
            of_pickle = of_pickle.or((!is_of_shape).then_some(located));
            larger.push(if larger.len() < MOST_STARTS { next } else { tree.clone() });
            *self.sheet = Sheet::new(py, self.sheet.allows_blanks);
            self = Self::new(py, self.sheet, true);
            self.divert(&larger, true)?;
            match self.run(tree) {
                Ok(root) => return Ok(root),
                Err(fault) => error = fault.into(),
            }
        }
    }
}
