//! Columns of bools, ints and floats.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use treepack_format::BlobKind;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::job::{Job, Stage};
use crate::errors::Result;
use crate::raw::{self, Builtin, Object};
use crate::runtime::Interrupts;

impl Encoder<'_, '_> {
    /// Writes a job whose objects are all bools, all ints or all floats.
    #[inline]
    pub fn numbers(&mut self, job: Job) -> Result {
        let (items, numbers) = (&self.items[job.items()], &mut self.frame.numbers);
        let interrupts = &self.frame.interrupts;
        let position = match raw::builtin(&items[0]) {
            Builtin::Bool => {
                let truth = PyBool::new(self.py, true);
                read_all(items, numbers, interrupts, |item| Some(item.is(truth).into()))?;
                self.frame.writer.bools(numbers)
            }
            Builtin::Float => {
                read_all(items, numbers, interrupts, raw::float_bits)?;
                self.frame.writer.floats(numbers)
            }
            _ if read_all(items, numbers, interrupts, raw::small_int)? => {
                self.frame.writer.ints(numbers, false)
            }
            _ if read_all(items, numbers, interrupts, |item| {
                Some(u64::try_from(raw::int_value(item)?).ok()? as i64)
            })? =>
            {
                self.frame.writer.ints(numbers, true)
            }
            _ if job.stage != Stage::Fresh => {
                self.blobs(job, job.items(), BlobKind::BigInt, twos_complement)?
            }
            _ => return self.sort(job),
        };
        self.links.add(position)?;
        Ok(())
    }
}

/// Fills `numbers` by calling `read` on each item. Returns false if `read` gave `None` for any.
#[inline]
fn read_all(
    items: &[Object],
    numbers: &mut Vec<i64>,
    interrupts: &Interrupts,
    read: impl Fn(&Object) -> Option<i64>,
) -> Result<bool> {
    numbers.clear();
    numbers.checked_reserve(items.len())?;
    for chunk in interrupts.chunks(0..items.len()) {
        if !items[chunk?].iter().all(|item| read(item).map(|number| numbers.push(number)).is_some())
        {
            return Ok(false);
        }
    }
    Ok(true)
}

fn twos_complement<'py>(int: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    let py = int.py();
    let size = int.call_method0(intern!(py, "bit_length"))?.extract::<usize>()? / 8 + 1;
    let options = raw::new_dict(py)?.cast_into::<PyDict>()?;
    options.set_item(intern!(py, "signed"), true)?;
    int.call_method(intern!(py, "to_bytes"), (size, intern!(py, "little")), Some(&options))
        .map(Some)
}
