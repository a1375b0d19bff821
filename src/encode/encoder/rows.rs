//! Hands few or unlike values to the row encoder, and writes the columns that a row asks for.

use pyo3::prelude::*;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::job::{Branch, Job, Role};
use crate::encode::rows::{Context, Pause, prefers_row};
use crate::errors::Result;
use crate::raw;

/// A job with more objects than this is never written as a row.
const MAX_ROW_JOB: usize = 6;

impl Encoder<'_, '_> {
    #[inline]
    pub fn job_prefers_row(&mut self, job: &Job) -> Result<bool> {
        let items = &self.items[job.items()];
        if !(1..=MAX_ROW_JOB).contains(&items.len())
            || !matches!(job.role, Role::Items | Role::Unrelated)
            || self.findings.shares_containers
        {
            return Ok(false);
        }
        let is_scalar = raw::builtin(&items[0]).is_scalar();
        if is_scalar && items.iter().all(|item| item.get_type_ptr() == items[0].get_type_ptr()) {
            return Ok(false);
        }
        self.culprit = job.start;
        prefers_row(items, self.frame)
    }

    pub fn begin_row(&mut self, job: Job) -> Result {
        self.open.checked_reserve(1)?;
        self.rows.begin(job)?;
        self.open(job, Branch::Row, self.marks());
        self.resume_row()
    }

    /// Continues the row that is the innermost open column. If it was waiting for a column, that
    /// column has just been written.
    pub fn resume_row(&mut self) -> Result {
        let Some(open) = self.open.last_mut() else { return Ok(()) };
        if self.links.len() > open.marks.links {
            self.rows.link(self.links[open.marks.links]);
            self.links.truncate(open.marks.links);
        }
        let findings = Some(&self.findings).filter(|findings| !findings.diverted.is_empty());
        let (frame, items) = (&mut *self.frame, &mut self.items);
        let mut context = Context { frame, items, findings, deepest: open.deepest };
        let pause = self.rows.resume(&mut context);
        open.deepest = context.deepest;
        self.after_pause(pause)
    }

    /// Acts on the reason for which the row encoder returned.
    pub fn after_pause(&mut self, pause: Result<Pause>) -> Result {
        match pause.inspect_err(|_| self.culprit = self.rows.waiting_job().start)? {
            Pause::NeedsColumn => self.enter_or_divert(self.rows.waiting_job()),
            Pause::Finished(position) => {
                self.links.add(position)?;
                self.close()
            }
        }
    }
}
