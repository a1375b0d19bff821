//! Writes columns of objects that have a native kind.

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyDict, PyTuple};
use treepack_format::Flavor;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::job::{Branch, Job, Role, Stage};
use crate::errors::{Result, out_of_memory};
use crate::raw::{self, Builtin, Object};
use crate::types::{Native, Numbers, StateParts};

/// `coded_values` remembers this many objects by address. Zones that were parsed from text are each
/// a separate object, so remembering them all would gain nothing.
const MAX_REMEMBERED: usize = 1024;

impl<'py> Encoder<'_, 'py> {
    /// Splits the job's objects into one column for each part, such as each field of a dataclass.
    /// Leading ints, such as a datetime's year, are written at once. The other columns are queued,
    /// as copies of the job `child`.
    pub fn native_states(
        &mut self,
        job: Job,
        child: Job,
        (flavor, name): (Flavor, &Object<'py>),
        native: &Native,
    ) -> Result {
        let (marks, rows, shape) = (self.marks(), job.count(), &native.shape);
        let child = Job { depth: child.depth + usize::from(shape.group.is_some()), ..child };
        self.reach(child.depth)?;
        // Keep the field names on the stack, so that the path of an error can name the field.
        self.items.checked_reserve(shape.names.len())?;
        self.items.extend(shape.names.iter().map(|name| name.bind(self.py).clone()));
        let (start, frame, mut numbers) = (self.items.len(), &mut *self.frame, Numbers::default());
        // Every number in a state fits in an `i32`, and the writer scans those faster than `i64`s.
        let mut columns = treepack_format::grow::filled(0_i32, rows * shape.numbers)?;
        raw::spread(
            &mut self.items,
            rows,
            shape.objects(),
            &frame.interrupts,
            |items, row, parts| {
                raw::prefetch(items, job.start + row + raw::AHEAD);
                let split = native.converter.split(&items[job.start + row], &mut numbers, parts);
                split.inspect_err(|_| self.culprit = job.start + row)?;
                for (part, &number) in numbers[..shape.numbers].iter().enumerate() {
                    columns[part * rows + row] = number as i32;
                }
                Ok(true)
            },
        )?;
        if shape.cost_per_character > 0 {
            for row in start..start + rows {
                frame.writer.charge(native.cost(StateParts { columns: &self.items[row..], rows }));
            }
        }
        for name in &self.items[marks.items..start] {
            self.links.add(self.names.position(&mut frame.writer, name)?)?;
        }
        for column in columns.chunks(rows) {
            frame.interrupts.check(rows / 16)?;
            self.links.add(frame.writer.ints(column, false))?;
        }
        for start in (start..self.items.len()).step_by(rows) {
            self.jobs.add(child.of(start..start + rows))?;
        }
        let name = self.names.position(&mut frame.writer, name)?;
        self.open(job, Branch::Custom { flavor, name, group: shape.group }, marks);
        Ok(())
    }

    /// Deduplicates the job's values, if any have equal states, and returns whether it did. The
    /// result is a coded column: each distinct value once, and an index into those for each of the
    /// job's objects.
    pub fn coded_values(&mut self, job: Job, native: &Native) -> Result<bool> {
        let (marks, by_state) = (self.marks(), raw::new_dict(self.py)?);
        let by_state = by_state.cast::<PyDict>().map_err(PyErr::from)?;
        let (mut by_address, mut state) = (HashMap::default(), Vec::new());
        let (mut last_address, mut last_code) = (0, 0);
        self.sizes.checked_reserve(job.count())?;
        for chunk in self.frame.interrupts.chunks(job.items()) {
            for index in chunk? {
                let address = self.items[index].as_ptr().addr();
                if address != last_address {
                    let code = if let Some(&code) = by_address.get(&address) {
                        code
                    } else {
                        self.culprit = index;
                        let (value, next_code) =
                            (self.items[index].clone(), self.items.len() - marks.items);
                        native.split_one(
                            &value,
                            &mut Numbers::default(),
                            &mut state,
                            &self.frame.interrupts,
                        )?;
                        let code = code_of(by_state, state.pop(), next_code)?;
                        if code == next_code {
                            self.items.add(value)?;
                        }
                        if by_address.len() < MAX_REMEMBERED {
                            by_address.try_reserve(1).map_err(out_of_memory)?;
                            by_address.insert(address, code);
                        }
                        code
                    };
                    (last_address, last_code) = (address, code);
                }
                self.sizes.push(last_code);
            }
        }
        if self.items.len() - marks.items == job.count() {
            self.items.truncate(marks.items);
            self.sizes.truncate(marks.sizes);
            return Ok(false);
        }
        let distinct = job.of(marks.items..self.items.len());
        self.jobs.add(Job { role: Role::Words, stage: Stage::Sorted, ..distinct })?;
        self.open(job, Branch::Coded, marks);
        Ok(true)
    }
}

/// The code of the first value that had this `state`. A new state gets `next_code`.
fn code_of(known: &Bound<PyDict>, state: Option<Object>, next_code: usize) -> PyResult<usize> {
    // Compare only exact types. An instance of a subclass can equal one of its base, and
    // deduplicating it would hide that it must be refused.
    let is_plain = |part: &Object| {
        raw::builtin(part) == Builtin::Str || part.is_exact_instance_of::<PyDelta>()
    };
    let Some(state) = state.filter(|state| match state.cast_exact::<PyTuple>() {
        Ok(parts) => parts.as_slice().iter().all(is_plain),
        Err(_) => is_plain(state),
    }) else {
        return Ok(next_code);
    };
    match known.get_item(&state)? {
        Some(code) => code.extract(),
        None => known
            .set_item(state, raw::new_int(known.py(), next_code as i64, false)?)
            .map(|()| next_code),
    }
}
