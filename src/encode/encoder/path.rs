//! Finds the tree path at which packing failed. It is worked out from the stacks after the error,
//! so success pays nothing.

use foldhash::{HashSet, HashSetExt};
use pyo3::prelude::*;
use treepack_format::{Flavor, Group};

use super::Encoder;
use crate::callbacks;
use crate::encode::job::{Branch, Job, Open, Role};
use crate::encode::rows::{Holder, Level};
use crate::errors::{self, PackError, Result, Step, refusal};
use crate::raw::{self, Object};

pub const CYCLE: &str = "the tree has a cycle: this value contains itself";

impl<'py> Encoder<'_, 'py> {
    /// Counts the object at `index` in the guard against exponential expansion, and returns whether
    /// it was met before. Fails if that reveals a cycle.
    pub fn count(&mut self, index: usize, weight: usize, job: &Job) -> Result<bool> {
        self.culprit = index;
        let is_repeat = self.frame.guard.count(&self.items[index], weight, job.sharing)?;
        if is_repeat && self.frame.guard.suspects_cycle() && self.cycle()?.is_some() {
            return Err(refusal(CYCLE).into());
        }
        Ok(is_repeat)
    }

    /// The first value that appears twice on the path to the culprit, which shows a cycle.
    pub fn cycle(&self) -> PyResult<Option<Object<'py>>> {
        Ok(self.trace(|_| Ok(false))?.1)
    }

    /// `error` as a `PackError` with the path to the culprit.
    #[cold]
    pub fn locate(&self, error: PyErr) -> PyErr {
        if self.frame.interrupts.has_raised() || errors::is_urgent(self.py, &error) {
            return error;
        }
        // A cycle may first show as too much depth or too many repeats.
        let (path, cycle) = match self.trace(is_namespace) {
            Ok(trace) => trace,
            Err(urgent) => return urgent,
        };
        let error = if cycle.is_some() && error.is_instance_of::<PackError>(self.py) {
            refusal(CYCLE)
        } else {
            error
        };
        let culprit = cycle.as_ref().unwrap_or(&self.items[self.culprit]);
        let advice =
            (!self.allow_pickle).then(|| callbacks::error_hint(culprit, &error)).transpose();
        match errors::tolerate(self.py, advice) {
            Ok(advice) => {
                let advice = advice.flatten().unwrap_or_default();
                errors::at_path::<PackError>(self.py, error, &advice, || Ok(path))
            }
            Err(urgent) => urgent,
        }
    }

    /// The path to the culprit, which is the object at which packing failed. If a value appears
    /// twice on it, the path stops there and that value is returned too. No Python code runs,
    /// except in `names_attributes`.
    #[cold]
    fn trace(
        &self,
        names_attributes: fn(&Object) -> PyResult<bool>,
    ) -> PyResult<(Vec<Step<'py>>, Option<Object<'py>>)> {
        // From the culprit up: each value, and the step down to it from the value before.
        let mut chain: Vec<(&Object, Option<Step>)> = vec![(&self.items[self.culprit], None)];
        let (mut index, mut below_is_entry) = (self.culprit, false);
        let mut rows = self.rows.open_rows();
        for open in self.open.iter().rev() {
            if matches!(open.branch, Branch::Row) {
                for pair in rows.next().unwrap_or_default().windows(2).rev() {
                    let (level, container) = (&pair[1], pair[0].next - 1);
                    let step =
                        self.step_in_row(level, container, level.skipped + index - level.first);
                    below_is_entry = matches!(step, Some(Step::Entry(_)));
                    if level.holder == Holder::Value {
                        for link in &mut chain {
                            link.1 = None;
                        }
                    } else if let Some(below) = chain.last_mut() {
                        below.1 = step;
                    }
                    chain.push((&self.items[container], None));
                    index = container;
                }
                continue;
            }
            let (parent, step) = self.climb(open, index);
            index = parent;
            // A wrapper and what it wraps are one value.
            let is_wrapper = self.jobs[open.next - 1].role == Role::Wrapped;
            if let Branch::Custom { flavor, group, .. } = open.branch
                && !is_wrapper
            {
                let mut steps = chain.iter_mut().rev().map(|link| &mut link.1);
                if flavor == Flavor::Value {
                    // How a built-in value is stored means nothing to the user.
                    steps.for_each(|step| *step = None);
                } else if below_is_entry
                    && group.is_none()
                    && (flavor.has_fields() || names_attributes(&self.items[index])?)
                    && let Some(step) = steps.find_map(Option::as_mut)
                    && let Step::Entry(name) = step
                {
                    *step = Step::Attribute(name.clone());
                }
            }
            if open.branch.levels() > 0 && !is_wrapper {
                below_is_entry = matches!(step, Some(Step::Entry(_)));
                if let Some(below) = chain.last_mut() {
                    below.1 = step;
                }
                chain.push((&self.items[index], None));
            }
        }
        let (mut path, mut seen) = (Vec::new(), HashSet::new());
        for (value, step) in chain.into_iter().rev() {
            path.extend(step);
            if !seen.insert(value.as_ptr()) {
                return Ok((path, Some(value.clone())));
            }
        }
        Ok((path, None))
    }

    /// Given the index of an item in the current child of `open`, returns the index of its parent
    /// and the step between them. Items of a mixed column are numbered as before they were sorted.
    fn climb(&self, open: &Open, index: usize) -> (usize, Option<Step<'py>>) {
        let child = open.next - 1 - open.marks.jobs;
        let offset = index - self.jobs[open.next - 1].start;
        let sizes = || &self.sizes[open.marks.sizes..][..open.job.count()];
        let holder = || {
            let item = sizes().partition_point(|&end| end <= offset);
            (item, offset - item.checked_sub(1).map_or(0, |before| sizes()[before]))
        };
        let entry = |item: usize, entry: usize| self.entry_step(open.job.start + item, entry);
        let (item, step) = match open.branch {
            Branch::Sequence(_) => (holder().0, Some(Step::Index(holder().1))),
            Branch::Tuple => (offset, Some(Step::Index(child))),
            Branch::Record => (offset, Some(entry(offset, child))),
            Branch::Map if child == 0 => (holder().0, Some(Step::Key)),
            Branch::Map => (holder().0, Some(entry(holder().0, holder().1))),
            Branch::Mixed => {
                let mut tagged = sizes().iter().enumerate().filter(|(_, tag)| **tag == child);
                (tagged.nth(offset).map_or(0, |(item, _)| item), None)
            }
            Branch::Coded => (sizes().iter().position(|&code| code == offset).unwrap_or(0), None),
            Branch::Shared => (child, None),
            Branch::Custom { group: Some(Group::Record(_)), .. } => {
                (offset, Some(Step::Attribute(self.items[open.marks.items + child].clone())))
            }
            Branch::Custom { .. } | Branch::Replaced | Branch::Row => (offset, None),
        };
        (open.job.start + item, step)
    }

    /// The path step, such as `[2]` or `.name`, from the container at `index` to its child number
    /// `child`. The container is being written in a row, and `level` is its entry in the row
    /// encoder.
    fn step_in_row(&self, level: &Level, index: usize, child: usize) -> Option<Step<'py>> {
        match level.holder {
            Holder::Sequence => Some(Step::Index(child)),
            Holder::Dict => Some(self.entry_step(index, child)),
            Holder::Record { class, mask } => {
                self.rows.field_name(class, mask, child).map(Step::Attribute)
            }
            Holder::Row | Holder::Value => None,
        }
    }

    /// The step from the dict at `index` to the value of its `entry`th key.
    fn entry_step(&self, index: usize, entry: usize) -> Step<'py> {
        let found = raw::entries(&self.items[index]).ok().and_then(|mut all| all.nth(entry));
        Step::Entry(found.map_or_else(|| self.py.Ellipsis().into_bound(self.py), |(key, _)| key))
    }
}

fn is_namespace(object: &Object) -> PyResult<bool> {
    let name = object.get_type().fully_qualified_name()?;
    Ok(name == "types.SimpleNamespace" || name == "argparse.Namespace")
}
