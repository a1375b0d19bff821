//! The samples of many shards, by index. Only so many shards stay open.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyList};
use treepack_format::grow::{self, Grow};
use treepack_format::{Error, Gathered, Header, Keep, Reader, Retention, cost, gather, prefetch};

use super::shard::{Shard, Use, sample_options};
use crate::decode::Reading;
use crate::errors::{BoxedError, Result};
use crate::frame::Frame;
use crate::options::Keywords;
use crate::raw::{self, Memory, Object, Output, Source};

/// How many groups are asked of the disk, and held open, at a time.
const AT_ONCE: usize = 512;
/// A read that takes this long for each group has waited for the disk.
const SLOW: Duration = Duration::from_micros(15);
/// So many reads after a slow one ask for their pages first, which costs a system call.
const COLD_READS: u32 = 16;

#[pyclass(frozen, module = "treepack._native")]
pub struct Table {
    /// The index of the first sample of each shard, and then the number of samples.
    starts: Vec<usize>,
    /// Gives the `Shard` of a number.
    opener: Py<PyAny>,
    most_open: usize,
    /// Locked only while attached and running no Python code, so no fork finds it locked.
    open: Mutex<Open>,
    cold_reads: AtomicU32,
}

struct Open {
    shards: Vec<Option<Py<Shard>>>,
    oldest_first: VecDeque<usize>,
}

/// Some rows of one group.
struct Place<'py> {
    shard: Bound<'py, Shard>,
    group: usize,
    rows: Range<usize>,
}

#[pymethods]
impl Table {
    #[new]
    fn new(starts: Vec<usize>, opener: Py<PyAny>, most_open: usize) -> Result<Self> {
        let shards = grow::collect((1..starts.len()).map(|_| None))?;
        let open = Mutex::new(Open { shards, oldest_first: VecDeque::new() });
        Ok(Self { starts, opener, most_open, open, cold_reads: AtomicU32::new(0) })
    }

    fn sample<'py>(
        &self,
        index: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, options) = (index.py(), sample_options(options)?);
        let places = [self.locate(py, self.index(index)?)?];
        let [Place { shard, group, rows }] = &places;
        self.reading(&places, Use::Whole, || shard.get().sample(py, (*group, rows.start), &options))
    }

    fn samples<'py>(
        &self,
        indices: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, options) = (indices.py(), sample_options(options)?);
        let samples = PyList::empty(py);
        for some in self.indices(indices)?.chunks(AT_ONCE) {
            let places = self.places(py, some)?;
            self.reading(&places, Use::Whole, || {
                places.iter().try_for_each(|Place { shard, group, rows }| {
                    samples.append(shard.get().sample(py, (*group, rows.start), &options)?)?;
                    py.check_signals()
                })
            })?;
        }
        Ok(samples)
    }

    /// A frame of one list: the samples at `indices`, or all. It may lack fields not in `names`.
    /// With it comes its limit, which is that of its sources together.
    fn gather(
        &self,
        py: Python,
        indices: Option<&Object>,
        names: Option<Vec<Vec<u8>>>,
        max_size: Option<&Object>,
    ) -> Result<(Frame, usize)> {
        let max_size = max_size.map(crate::options::limit).transpose()?;
        let names = names.map(foldhash::HashSet::from_iter);
        let (keep, usage) = match &names {
            Some(names) => (Keep::Only(names), Use::Fields),
            None => (Keep::Fields, Use::Whole),
        };
        let (mut frames, mut limit) = (Vec::new(), cost::default_limit(0));
        let mut copy = |places: &[Place]| {
            for Place { shard, group, .. } in places {
                let default = cost::default_limit(shard.get().bytes_of(*group).len());
                limit = limit.saturating_add(default.max(max_size.unwrap_or(0)));
            }
            let frame = self.reading(places, usage, || copy_of(py, places, keep, max_size))?;
            frames.add(frame)?;
            Ok::<_, BoxedError>(py.check_signals()?)
        };
        if let Some(indices) = indices {
            for some in self.indices(indices)?.chunks(AT_ONCE) {
                copy(&self.places(py, some)?)?;
            }
        } else {
            let (mut places, mut index) = (Vec::new(), 0);
            while index < self.count() {
                let mut place = self.locate(py, index)?;
                place.rows = place.shard.get().rows_of(place.group);
                index += place.rows.len();
                places.push(place);
                if places.len() == AT_ONCE || index >= self.count() {
                    copy(&std::mem::take(&mut places))?;
                }
            }
        }
        if frames.len() == 1 {
            return Ok((frames.swap_remove(0), limit));
        }
        // They are copies that were made within the limit.
        let unlimited = |frame| Reading::new(py, frame, Some(usize::MAX)).map_err(BoxedError::from);
        let frames = grow::try_collect(frames.into_iter().map(unlimited))?;
        let lists = frames.iter().map(|it| Ok::<_, Error>((it.reader(), it.reader().list()?)));
        let gathered = gather(&grow::try_collect(lists)?, Keep::Whole, Retention::Temporary);
        Ok((frame_of(py, &gathered.map_err(|(_, error)| error)?)?, limit))
    }

    /// The shard of that number, which stays open until too many others are.
    #[inline]
    fn shard<'py>(&self, py: Python<'py>, number: usize) -> PyResult<Bound<'py, Shard>> {
        let known = self.open().shards[number].as_ref().map(|shard| shard.bind(py).clone());
        known.map_or_else(|| self.open_shard(py, number), Ok)
    }
}

impl Table {
    fn count(&self) -> usize {
        self.starts.last().copied().unwrap_or(0)
    }

    #[inline]
    fn index(&self, index: &Object) -> PyResult<usize> {
        let given = match raw::small_int(index).map_or_else(|| index.extract::<i64>(), Ok) {
            Err(error) if error.is_instance_of::<PyOverflowError>(index.py()) => i64::MAX,
            given => given?,
        };
        let count = self.count();
        let row =
            if given < 0 { count.wrapping_add_signed(given as isize) } else { given as usize };
        (row < count).then_some(row).ok_or_else(|| {
            let why = format!("index {index} is out of range for a dataset of {count} samples");
            PyIndexError::new_err(why)
        })
    }

    fn indices(&self, indices: &Object) -> Result<Vec<usize>> {
        grow::try_collect(indices.try_iter()?.map(|index| {
            let index = index?;
            if index.is_exact_instance_of::<PyBool>() {
                let why = "indices are integers, not a mask; numpy.flatnonzero gives those of one";
                return Err(PyTypeError::new_err(why).into());
            }
            Ok(self.index(&index)?)
        }))
    }

    fn places<'py>(&self, py: Python<'py>, indices: &[usize]) -> PyResult<Vec<Place<'py>>> {
        let mut places = Vec::with_capacity(indices.len());
        for &index in indices {
            places.push(self.locate(py, index)?);
        }
        Ok(places)
    }

    #[inline]
    fn locate<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Place<'py>> {
        let number = self.starts.partition_point(|&start| start <= index) - 1;
        let shard = self.shard(py, number)?;
        let row = index - self.starts[number];
        Ok(Place { group: shard.get().group_of(row)?, shard, rows: row..row + 1 })
    }

    #[cold]
    fn open_shard<'py>(&self, py: Python<'py>, number: usize) -> PyResult<Bound<'py, Shard>> {
        let shard = self.opener.bind(py).call1((number,))?.cast_into::<Shard>()?;
        let mut open = self.open();
        // Another thread may have opened it meanwhile.
        let mut closed = open.shards[number].replace(shard.clone().unbind());
        if closed.is_none() {
            open.oldest_first.push_back(number);
            if open.oldest_first.len() > self.most_open {
                closed = open.oldest_first.pop_front().and_then(|it| open.shards[it].take());
            }
        }
        drop(open);
        drop(closed);
        Ok(shard)
    }

    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for the pages of `places` together, and has `read` use them.
    #[inline]
    fn reading<T>(
        &self,
        places: &[Place],
        usage: Use,
        read: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let cold_reads = self.cold_reads.load(Relaxed);
        for place in places {
            place.shard.get().prefetch(place.group, usage, cold_reads > 0);
        }
        raw::renew_map_guards();
        let start = Instant::now();
        let result = read();
        let is_slow = start.elapsed() > SLOW * places.len() as u32;
        let left =
            if is_slow { COLD_READS } else { cold_reads.saturating_sub(places.len() as u32) };
        self.cold_reads.store(left, Relaxed);
        places.iter().try_for_each(|place| place.shard.get().check_unchanged(place.group))?;
        let mut shards = places.chunk_by(|left, right| left.shard.is(&right.shard));
        shards.try_for_each(|alike| alike[0].shard.get().check_mtime()).and(result)
    }
}

fn copy_of(py: Python, places: &[Place], keep: Keep, max_size: Option<usize>) -> PyResult<Frame> {
    let blame = |place: &Place, fault| place.shard.get().locate_error(py, place.group, fault);
    let bytes: Vec<_> = places.iter().map(|it| it.shard.get().bytes_of(it.group)).collect();
    prefetch(bytes.iter().copied());
    // The trailers, which are compared after the read.
    prefetch(bytes.iter().filter_map(|bytes| bytes.last_chunk::<4>().map(|it| &it[..])));
    let mut frames = Vec::<(Header, Option<Box<Reading>>)>::with_capacity(places.len());
    for place @ Place { shard, group, .. } in places {
        let open = || {
            let header = shard.get().open(py, *group)?;
            let inflating = header.codec.map(|_| shard.get().frame(py, *group, header, max_size));
            Ok((header, inflating.transpose()?.map(Box::new)))
        };
        frames.push(open().map_err(|fault| blame(place, fault))?);
    }
    prefetch(frames.iter().zip(&bytes).filter_map(|((header, _), bytes)| bytes.get(header.root..)));
    let mut sources = Vec::with_capacity(places.len());
    for ((place, (header, inflating)), bytes) in places.iter().zip(&frames).zip(bytes) {
        let plain = || Reader::plain(header, bytes).with_max_size(max_size);
        let reader = inflating.as_deref().map_or_else(plain, Reading::reader);
        let span = place.shard.get().span(&reader, place.group, place.rows.clone());
        sources.push((reader, span.map_err(|fault| blame(place, fault))?));
    }
    let gathered = gather(&sources, keep, Retention::Temporary);
    frame_of(py, &gathered.map_err(|(source, error)| blame(&places[source], error.into()))?)
}

/// In writable memory from the heap, which is reused where fresh pages would each fault.
fn frame_of(py: Python, gathered: &Gathered) -> PyResult<Frame> {
    let mut source = Source::of_memory(py, Memory::draft(py, gathered.layout.header.length)?)?;
    let (mut out, interrupts) = (source.destination(), crate::runtime::Interrupts::new(py));
    gathered.write(|bytes| {
        interrupts.check(bytes.len() / 256)?;
        out.take(bytes.len()).copy_from(py, bytes)
    })?;
    Ok(Frame::of(source, gathered.layout.header))
}
