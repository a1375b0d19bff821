//! Columns of objects that a native kind splits, and of values that are stored once each.

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyDict, PyTuple};
use treepack_format::Flavor;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::job::{Branch, Job, Role, Stage};
use crate::errors::{Result, out_of_memory};
use crate::raw::{self, Builtin, Object};
use crate::types::{Native, Numbers, Parts};

impl<'py> Encoder<'_, 'py> {
    /// Opens the job's column, unless the kind declines one of its objects. `child` is the job of
    /// their states, less its range.
    pub fn native_states(
        &mut self,
        job: Job,
        child: Job,
        (flavor, name): (Flavor, &Object<'py>),
        native: &Native,
    ) -> Result<bool> {
        let (marks, rows, shape) = (self.marks(), job.count(), &native.shape);
        let child = Job { depth: child.depth + usize::from(shape.group.is_some()), ..child };
        self.reach(child.depth)?;
        // For the path of an error.
        self.items.checked_reserve(shape.names.len())?;
        self.items.extend(shape.names.iter().map(|name| name.bind(self.py).clone()));
        let (start, frame, mut own) = (self.items.len(), &mut *self.frame, Numbers::default());
        // Every number of a state fits, and narrow ones are quicker to go through.
        let mut columns = treepack_format::grow::filled(0_i32, rows * shape.numbers)?;
        let is_split = raw::spread(
            &mut self.items,
            rows,
            shape.objects(),
            &frame.interrupts,
            |items, row, parts| {
                raw::prefetch(items, job.start + row + raw::AHEAD);
                let split = native.hooks.split(&items[job.start + row], &mut own, parts);
                for (part, &number) in own[..shape.numbers].iter().enumerate() {
                    columns[part * rows + row] = number as i32;
                }
                Ok(frame.interrupts.defer(split)? == Some(true))
            },
        )?;
        if !is_split {
            self.items.truncate(marks.items);
            return Ok(false);
        }
        if shape.cost_per_character > 0 {
            for row in start..start + rows {
                frame.writer.charge(native.cost(Parts { columns: &self.items[row..], rows }));
            }
        }
        for name in &self.items[marks.items..start] {
            frame.links.add(frame.names.position(&mut frame.writer, name)?)?;
        }
        for column in columns.chunks(rows) {
            frame.interrupts.check(rows / 16)?;
            frame.links.add(frame.writer.ints(column, false))?;
        }
        for start in (start..self.items.len()).step_by(rows) {
            self.jobs.add(child.of(start..start + rows))?;
        }
        let name = frame.names.position(&mut frame.writer, name)?;
        self.open(job, Branch::Custom { flavor, name, group: shape.group }, marks);
        Ok(true)
    }

    /// Opens the job as a coded column, if some of its values have equal states.
    pub fn coded_values(&mut self, job: Job, native: &Native) -> Result<bool> {
        let (marks, by_state) = (self.marks(), raw::new_dict(self.py)?);
        let by_state = by_state.cast::<PyDict>().map_err(PyErr::from)?;
        let (mut by_address, mut last, mut state) = (HashMap::default(), (0, 0), Vec::new());
        self.sizes.checked_reserve(job.count())?;
        for part in self.frame.interrupts.chunks(job.items()) {
            for index in part? {
                let address = self.items[index].as_ptr().addr();
                if address != last.0 {
                    let code = if let Some(&code) = by_address.get(&address) {
                        code
                    } else {
                        self.culprit = index;
                        let (value, new) =
                            (self.items[index].clone(), self.items.len() - marks.items);
                        raw::spread(&mut state, 1, 1, &self.frame.interrupts, |_, _, parts| {
                            Ok(native.hooks.split(&value, &mut Numbers::default(), parts)?)
                        })?;
                        let code = code_of(by_state, state.pop(), new)?;
                        if code == new {
                            self.items.add(value)?;
                        }
                        // Values that were parsed from text are each an object of their own.
                        if by_address.len() < 1024 {
                            by_address.try_reserve(1).map_err(out_of_memory)?;
                            by_address.insert(address, code);
                        }
                        code
                    };
                    last = (address, code);
                }
                self.sizes.push(last.1);
            }
        }
        if self.items.len() - marks.items == job.count() {
            self.items.truncate(marks.items);
            self.sizes.truncate(marks.sizes);
            return Ok(false);
        }
        let words = job.of(marks.items..self.items.len());
        self.jobs.add(Job { role: Role::Words, stage: Stage::Sorted, ..words })?;
        self.open(job, Branch::Coded, marks);
        Ok(true)
    }
}

/// That of the first value with this state, or else `new`.
fn code_of(known: &Bound<PyDict>, state: Option<Object>, new: usize) -> PyResult<usize> {
    // A subclass may be equal to its base, and must still be refused.
    let is_plain =
        |it: &Object| raw::builtin(it) == Builtin::Str || it.is_exact_instance_of::<PyDelta>();
    let Some(state) = state.filter(|state| match state.cast_exact::<PyTuple>() {
        Ok(parts) => parts.as_slice().iter().all(is_plain),
        Err(_) => is_plain(state),
    }) else {
        return Ok(new);
    };
    match known.get_item(&state)? {
        Some(code) => code.extract(),
        None => known.set_item(state, raw::new_int(known.py(), new as i64, false)?).map(|()| new),
    }
}
