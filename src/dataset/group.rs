//! The samples that a writer has copied, until they are enough for one frame of a shard.

use std::mem::take;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyBool;
use treepack_format::grow::{self, Grow};
use treepack_format::{Codec, Error, Header, Keep, Reader, gather};

use crate::errors::Done;
use crate::options::PackOptions;
use crate::pack::Plan;
use crate::raw::{self, Object, Source};

/// A few bytes can stand for millions of like values, which unlike neighbours would spell out.
const MAX_COST: usize = 8 << 20;

#[pyclass(frozen, module = "treepack._native")]
pub struct Group {
    size: usize,
    checksum: bool,
    compress: Option<Codec>,
    allow_pickle: bool,
    /// Locked only while attached to the interpreter, and while no Python code runs.
    samples: Mutex<Samples>,
}

/// A frame for each, which holds a list of that one sample.
#[derive(Default)]
struct Samples {
    frames: Vec<u8>,
    cost: usize,
}

#[pymethods]
impl Group {
    #[new]
    #[pyo3(signature = (size, **options))]
    fn new(size: usize, options: Option<&crate::options::Keywords>) -> PyResult<Self> {
        let PackOptions { checksum, compress, allow_pickle, .. } = PackOptions::new(options)?;
        Ok(Self { size, checksum, compress, allow_pickle, samples: Mutex::default() })
    }

    /// Copies `sample`, and says whether the group is full. A sample that is a group by itself is
    /// not copied: its plan is returned.
    fn add<'py>(&self, sample: &Object<'py>) -> Done<Object<'py>> {
        let (py, Self { checksum, compress, allow_pickle, .. }) = (sample.py(), self);
        let options = PackOptions {
            checksum: *checksum,
            compress: *compress,
            allow_pickle: *allow_pickle,
            ..PackOptions::default()
        };
        let plan = Plan::plain(&raw::list_of(py, std::slice::from_ref(sample))?, options)?;
        if plan.size() >= self.size || plan.cost() >= MAX_COST {
            return Ok(Bound::new(py, plan)?.into_any());
        }
        // Filling can run Python code, so it is done outside the lock.
        let frame = Source::new_bytes(py, plan.size(), |room| {
            if plan.has_holes() {
                plan.write(py, room)
            } else {
                plan.fill(py, 0, raw::Room::destination(room))
            }
        })?;
        let (frame, mut samples) = (Source::new(&frame)?, self.samples());
        samples.frames.room(plan.size())?;
        samples.frames.extend_from_slice(frame.bytes());
        samples.cost += plan.cost();
        let is_full = samples.frames.len() >= self.size || samples.cost >= MAX_COST;
        Ok(PyBool::new(py, is_full).to_owned().into_any())
    }

    /// The frame of the samples so far, and how many they are. The group is then empty.
    fn finish<'py>(&self, py: Python<'py>) -> Done<(Object<'py>, usize)> {
        let Samples { mut frames, .. } = take(&mut *self.samples());
        let (mut headers, mut rest) = (Vec::new(), &frames[..]);
        while !rest.is_empty() {
            let header = Header::parse(rest)?;
            headers.add((header, rest))?;
            rest = &rest[header.length..];
        }
        let sources = grow::try_collect(headers.iter().map(|(header, frame)| {
            let reader = Reader::plain(header, frame);
            Ok::<_, Error>((reader, reader.list()?))
        }))?;
        let gathered = gather(&sources, Keep::Whole, self.checksum).map_err(|(_, error)| error)?;
        let (frame, count) = (gathered.to_bytes(self.compress)?, sources.len());
        frames.clear();
        let mut samples = self.samples();
        if samples.frames.is_empty() {
            samples.frames = frames;
        }
        drop(samples);
        Ok((raw::new_bytes(py, &frame)?, count))
    }
}

impl Group {
    fn samples(&self) -> MutexGuard<'_, Samples> {
        self.samples.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
