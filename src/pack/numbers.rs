//! Columns of bools, ints and floats.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use treepack_format::BlobKind;

use super::encoder::{Encoder, Job};
use crate::raw::{self, Kind, Object};

impl Encoder<'_> {
    /// The job's objects are all of one of the three types.
    #[inline]
    pub fn numbers(&mut self, job: Job) -> PyResult<()> {
        let (items, numbers) = (&self.items[job.items()], &mut self.numbers);
        let position = match raw::kind(&items[0]) {
            Kind::Bool => {
                let truth = PyBool::new(self.py, true);
                read_all(items, numbers, |item| Some(item.is(truth).into()));
                self.writer.bools(numbers)
            }
            Kind::Float => {
                read_all(items, numbers, raw::float_bits);
                self.writer.floats(numbers)
            }
            _ if read_all(items, numbers, |item| raw::int_value(item)?.try_into().ok()) => {
                self.writer.ints(numbers, false)
            }
            _ if read_all(items, numbers, |item| {
                Some(u64::try_from(raw::int_value(item)?).ok()? as i64)
            }) =>
            {
                self.writer.ints(numbers, true)
            }
            _ if job.sorted => {
                self.ran_python = true;
                self.blobs(job, job.items(), BlobKind::BigInt, twos_complement)?
            }
            _ => return self.sort(job),
        };
        self.links.push(position);
        Ok(())
    }
}

/// Replaces `numbers` with those of `items`, and returns whether each had one.
#[inline]
fn read_all(
    items: &[Object],
    numbers: &mut Vec<i64>,
    read: impl Fn(&Object) -> Option<i64>,
) -> bool {
    numbers.clear();
    numbers.reserve(items.len());
    items.iter().all(|item| read(item).map(|number| numbers.push(number)).is_some())
}

fn twos_complement<'py>(int: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    let py = int.py();
    let size = int.call_method0(intern!(py, "bit_length"))?.extract::<usize>()? / 8 + 1;
    let options = PyDict::new(py);
    options.set_item(intern!(py, "signed"), true)?;
    int.call_method(intern!(py, "to_bytes"), (size, intern!(py, "little")), Some(&options))
        .map(Some)
}
