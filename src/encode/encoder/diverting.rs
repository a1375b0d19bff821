//! Objects that are diverted to a kind other than their class's: sparse tensors, and objects that
//! the survey chose to pickle or to store once.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};

use super::Encoder;
use super::classes::Class;
use crate::encode::job::{Branch, Job, Marks, Role};
use crate::encode::survey::survey;
use crate::errors::{self, Result, may_be_refusal};
use crate::raw::Object;
use crate::types::Kind;

impl<'py> Encoder<'_, 'py> {
    #[inline]
    pub fn enter_or_divert(&mut self, job: Job) -> Result {
        let marks = self.marks();
        self.enter(job).or_else(|error| self.recover(job, marks, error.into()))
    }

    /// After a refusal, retries the job if another kind accepts some of its objects.
    #[cold]
    fn recover(&mut self, job: Job, marks: Marks, error: PyErr) -> Result {
        let (py, objects) = (self.py, grow::collect(self.items[job.items()].iter().cloned())?);
        if !may_be_refusal(py, &error)
            || self.frame.interrupts.has_raised()
            || job.role == Role::Scalars
            || self.has_diverted(job)
            || job.items().all(|index| self.diverted(index).is_some())
            || errors::tolerate(py, self.divert(&objects).map_err(PyErr::from))? != Some(true)
        {
            return Err(error.into());
        }
        if let (Role::Target, Some(targets)) = (job.role, &mut self.customs.targets) {
            targets.remove(&objects[0].as_ptr().addr());
        }
        self.items.truncate(marks.items);
        self.sizes.truncate(marks.sizes);
        self.links.truncate(marks.links);
        self.jobs.truncate(marks.jobs);
        self.enter(job)
    }

    /// Diverts each of `objects` that another kind accepts. Returns whether there were any.
    fn divert(&mut self, objects: &[Object<'py>]) -> Result<bool> {
        let mut any = false;
        for (object, kind) in objects.iter().zip(Kind::fallbacks(objects)?) {
            if let Some(kind) = kind {
                self.findings.divert(object, kind)?;
                any = true;
            }
        }
        Ok(any)
    }

    pub fn diverted(&self, index: usize) -> Option<&Arc<Kind>> {
        self.findings.diverted.get(&self.items[index].as_ptr().addr()).map(|(_, kind)| kind)
    }

    /// Whether the job has diverted objects that are not yet separated from the rest.
    pub fn has_diverted(&self, job: Job) -> bool {
        !matches!(job.role, Role::Target | Role::Wrapped)
            && job.items().any(|index| self.diverted(index).is_some())
    }

    #[cold]
    pub fn sort_out_diverted(&mut self, job: Job) -> Result {
        if job.items().all(|index| self.diverted(index).is_some()) {
            return self.open_shared(job);
        }
        let first = self.jobs.len();
        self.sort_by(job, |this, index| Ok(Class::Other(this.diverted(index).is_some().into())))?;
        // The objects that were not diverted may still be of mixed classes.
        self.jobs[first..].iter_mut().for_each(|child| child.stage = job.stage);
        Ok(())
    }

    /// Runs the survey on all that is left to write, which is this job and every queued one, and
    /// then starts this job again. What is already written needed no survey.
    #[cold]
    pub fn survey_and_enter(&mut self, job: Job) -> Result {
        let (mut roots, mut end, mut rows) = (Vec::new(), self.jobs.len(), self.rows.open_rows());
        let mut add = |items: Range<usize>| {
            roots.checked_reserve(items.len()).map(|()| roots.extend_from_slice(&self.items[items]))
        };
        add(job.items())?;
        for open in self.open.iter().rev() {
            let queued = &self.jobs[open.next..std::mem::replace(&mut end, open.marks.jobs)];
            queued.iter().try_for_each(|job| add(job.items()))?;
            if matches!(open.branch, Branch::Row) {
                let row = rows.next().unwrap_or_default();
                row.iter().rev().try_for_each(|level| add(level.next..level.end))?;
            }
        }
        drop(rows);
        survey(self.py, roots, self.frame, &mut self.findings, false)?;
        self.enter(job)
    }

    /// Like [`Kind::apply`], but reuses results from the survey, so that no hook runs twice.
    #[inline]
    pub fn split(
        &self,
        hook: &Py<PyAny>,
        items: Range<usize>,
    ) -> Result<impl FnMut() -> PyResult<Object<'py>> + use<'py>> {
        let (objects, mut kept, mut fresh) = (&self.items[items], Vec::new(), None);
        if self.findings.has_results() && self.findings.result(&objects[0], hook).is_some() {
            kept.checked_reserve(objects.len())?;
            for object in objects {
                let result = self.findings.result(object, hook);
                kept.push(result.unwrap_or_else(|| Kind::apply_to_one(hook, object)));
                if kept.last().is_some_and(Result::is_err) {
                    break;
                }
            }
        } else {
            fresh = Some(Kind::apply(hook.bind(self.py), objects, false)?);
        }
        let mut kept = kept.into_iter();
        Ok(move || match &mut fresh {
            Some(next) => next(),
            None => kept.next().expect("each object has a result, up to the first error"),
        })
    }
}
