//! Reading a dataset's samples by index, across its shards. The number of open shards is bounded.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use treepack_format::grow::{self, Grow};
use treepack_format::{Error, Keep, Retention, cost, gather};

use super::rows::{Location, gather_rows, to_frame};
use super::selection::Selection;
use super::shard::{Shard, sample_options};
use super::stored_group::Use;
use crate::decode::Reading;
use crate::errors::{BoxedError, Result, UnpackError};
use crate::frame::Frame;
use crate::options::Keywords;
use crate::raw::{self, Object};

/// The most groups that are prefetched from the disk, and kept open, at one time.
const MAX_BATCH: usize = 512;
/// A read that takes longer than this per group is assumed to have waited for the disk.
const SLOW_READ: Duration = Duration::from_micros(15);
/// How many reads prefetch their pages after a slow read. Warm reads do not, since prefetching
/// costs a system call.
const COLD_READS: u32 = 16;

#[pyclass(frozen, module = "treepack._native")]
pub struct Table {
    shards: Arc<Shards>,
    /// `None` for all the samples, in order.
    selection: Option<Selection>,
    all: Selection,
    /// How many more reads will prefetch their pages.
    cold_reads: AtomicU32,
}

/// What a dataset shares with its selections.
struct Shards {
    /// The index of the first sample of each shard, and then the number of samples.
    starts: Vec<usize>,
    /// The Python function that opens the `Shard` with a given number.
    opener: Py<PyAny>,
    max_open: usize,
    /// For remote shards, the Python `ShardCache` that [`Table::with_shards`] calls.
    cache: Option<Py<PyAny>>,
    /// This lock is held only while the thread is attached to the interpreter and runs no Python
    /// code, so a fork never finds it locked.
    open: Mutex<OpenShards>,
}

struct OpenShards {
    shards: Vec<Option<Py<Shard>>>,
    oldest_first: VecDeque<usize>,
}

#[pymethods]
impl Table {
    #[new]
    fn new(
        starts: Vec<usize>,
        opener: Py<PyAny>,
        max_open: usize,
        cache: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let shards = grow::collect((1..starts.len()).map(|_| None))?;
        let open = Mutex::new(OpenShards { shards, oldest_first: VecDeque::new() });
        Ok(Self::of(Arc::new(Shards { starts, opener, max_open, cache, open }), None))
    }

    /// A table of `rows`, a `range` or an `int64` array, that shares this one's open shards.
    fn with_rows(&self, rows: &Object) -> PyResult<Self> {
        Ok(Self::of(self.shards.clone(), Some(Selection::new(rows)?)))
    }

    /// The rows at `indices`, as the bytes of an `int64` array.
    fn rows<'py>(&self, indices: &Object<'py>) -> Result<Object<'py>> {
        let rows = self.selection().rows(indices)?;
        let bytes = grow::collect(rows.into_iter().flat_map(usize::to_ne_bytes))?;
        Ok(raw::new_bytes(indices.py(), &bytes)?)
    }

    fn sample<'py>(
        &self,
        index: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, options) = (index.py(), sample_options(options)?);
        let row = self.selection().row(index)?;
        self.with_shards(py, &[row], || {
            let locations = [self.locate(py, row)?];
            let [Location { shard, group, rows }] = &locations;
            self.with_prefetch(&locations, Use::Whole, || {
                shard.get().sample(py, (*group, rows.start), &options).map_err(naming(py, row))
            })
        })
    }

    fn samples<'py>(
        &self,
        indices: &Object<'py>,
        options: Option<&Keywords<'py>>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, options) = (indices.py(), sample_options(options)?);
        let samples = PyList::empty(py);
        for batch in self.selection().rows(indices)?.chunks(MAX_BATCH) {
            let before = samples.len();
            self.with_shards(py, batch, || {
                samples.del_slice(before, samples.len())?;
                let locations = self.locations(py, batch)?;
                self.with_prefetch(&locations, Use::Whole, || {
                    locations.iter().zip(batch).try_for_each(|(location, &row)| {
                        let Location { shard, group, rows } = location;
                        let sample = shard.get().sample(py, (*group, rows.start), &options);
                        samples.append(sample.map_err(naming(py, row))?)?;
                        py.check_signals()
                    })
                })
            })?;
        }
        Ok(samples)
    }

    /// Copies the samples at `indices`, or all samples, into a frame that holds one list. Fields
    /// that are not in `names` may be omitted. Also returns the `max_size` to read the frame with,
    /// which is the sum of the limits of its source groups.
    fn gather<'py>(
        &self,
        py: Python<'py>,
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
        // `locate` finds the locations of one batch, whose shards are those of `rows`.
        let mut copy = |rows: &[usize], locate: &dyn Fn() -> PyResult<Vec<Location<'py>>>| {
            let (frame, own_limit, count) = self.with_shards(py, rows, || {
                let (locations, mut own_limit, mut count) = (locate()?, 0_usize, 0);
                for Location { shard, group, rows } in &locations {
                    let default = cost::default_limit(shard.get().bytes_of(*group).len());
                    own_limit = own_limit.saturating_add(default.max(max_size.unwrap_or(0)));
                    count += rows.len();
                }
                let read = || gather_rows(py, &locations, keep, max_size);
                Ok((self.with_prefetch(&locations, usage, read)?, own_limit, count))
            })?;
            limit = limit.saturating_add(own_limit);
            frames.add(frame)?;
            py.check_signals()?;
            Ok::<_, BoxedError>(count)
        };
        let rows = match (indices, &self.selection) {
            (Some(indices), _) => Some(self.selection().rows(indices)?),
            (None, Some(rows)) => Some(grow::collect((0..rows.len()).map(|at| rows.at(at)))?),
            (None, None) => None,
        };
        if let Some(rows) = rows {
            for batch in rows.chunks(MAX_BATCH) {
                copy(batch, &|| self.runs(py, batch))?;
            }
        } else {
            let mut row = 0;
            while row < self.all.len() {
                row += copy(&[row], &|| self.groups_from(py, row))?;
            }
        }
        if frames.len() == 1 {
            return Ok((frames.swap_remove(0), limit));
        }
        // Merge the batches. They need no limit, because each was already copied within its own.
        let unlimited = |frame| Reading::new(py, frame, Some(usize::MAX)).map_err(BoxedError::from);
        let frames = grow::try_collect(frames.into_iter().map(unlimited))?;
        let lists =
            frames.iter().map(|frame| Ok::<_, Error>((frame.reader(), frame.reader().list()?)));
        let gathered = gather(&grow::try_collect(lists)?, Keep::Whole, Retention::Temporary);
        Ok((to_frame(py, &gathered.map_err(|(_, error)| error)?)?, limit))
    }

    /// The shard with this number. It stays open until it is the oldest of too many open shards.
    #[inline]
    fn shard<'py>(&self, py: Python<'py>, number: usize) -> PyResult<Bound<'py, Shard>> {
        let known = self.open().shards[number].as_ref().map(|shard| shard.bind(py).clone());
        known.map_or_else(|| self.open_shard(py, number), Ok)
    }

    /// The numbers of the shards that are open.
    fn open_shards(&self) -> Vec<usize> {
        self.open().oldest_first.iter().copied().collect()
    }

    /// Closes a shard, once the reads that are using it have ended.
    fn close(&self, number: usize) {
        let mut open = self.open();
        open.oldest_first.retain(|&other| other != number);
        let closed = open.shards.get_mut(number).and_then(Option::take);
        drop(open);
        drop(closed);
    }
}

impl Table {
    fn of(shards: Arc<Shards>, selection: Option<Selection>) -> Self {
        let count = shards.starts.last().copied().unwrap_or(0);
        let all = Selection::Range { start: 0, step: 1, count };
        Self { shards, selection, all, cold_reads: AtomicU32::new(0) }
    }

    #[inline]
    fn selection(&self) -> &Selection {
        self.selection.as_ref().unwrap_or(&self.all)
    }

    /// Calls `read`, which uses the shards of `rows`. If they are remote, the cache fetches them
    /// first, and `read` gets a second try if one of the cached copies proves to be damaged.
    #[inline]
    fn with_shards<T>(
        &self,
        py: Python,
        rows: &[usize],
        read: impl Fn() -> PyResult<T>,
    ) -> PyResult<T> {
        let Some(cache) = &self.shards.cache else { return read() };
        let mut numbers =
            rows.iter().map(|&row| self.shard_of(row)).collect::<PyResult<Vec<_>>>()?;
        numbers.sort_unstable();
        numbers.dedup();
        let open = self.open();
        let closed: Vec<_> = numbers.iter().filter(|&&at| open.shards[at].is_none()).collect();
        drop(open);
        let (cache, table) = (cache.bind(py), Bound::new(py, Self::of(self.shards.clone(), None))?);
        cache.call_method1("prepare", (&table, &numbers, closed))?;
        match read() {
            Err(error) if error.is_instance_of::<UnpackError>(py) => {
                let was_damaged = cache.call_method1("discard_damaged", (table, numbers))?;
                if was_damaged.is_truthy()? { read() } else { Err(error) }
            }
            result => result,
        }
    }

    fn locations<'py>(&self, py: Python<'py>, rows: &[usize]) -> PyResult<Vec<Location<'py>>> {
        let mut locations = Vec::with_capacity(rows.len());
        for &row in rows {
            locations.push(self.locate(py, row)?);
        }
        Ok(locations)
    }

    /// Like `locations`, with one for each run of consecutive rows in a group, so that a compressed
    /// group is inflated once for all of them.
    fn runs<'py>(&self, py: Python<'py>, rows: &[usize]) -> PyResult<Vec<Location<'py>>> {
        let mut locations = self.locations(py, rows)?;
        locations.dedup_by(|next, last| {
            let follows = next.rows.start == last.rows.end
                && next.group == last.group
                && next.shard.is(&last.shard);
            last.rows.end += usize::from(follows);
            follows
        });
        Ok(locations)
    }

    /// A batch of one shard's whole groups, of which the first starts at `row`.
    fn groups_from<'py>(&self, py: Python<'py>, row: usize) -> PyResult<Vec<Location<'py>>> {
        let Location { shard, group, .. } = self.locate(py, row)?;
        let whole =
            |group| Location { rows: shard.get().rows_of(group), shard: shard.clone(), group };
        Ok((group..shard.get().groups()).take(MAX_BATCH).map(whole).collect())
    }

    #[inline]
    fn shard_of(&self, row: usize) -> PyResult<usize> {
        if row >= self.all.len() {
            return Err(PyValueError::new_err("the selection has a row that the dataset lacks"));
        }
        Ok(self.shards.starts.partition_point(|&start| start <= row) - 1)
    }

    #[inline]
    fn locate<'py>(&self, py: Python<'py>, row: usize) -> PyResult<Location<'py>> {
        let number = self.shard_of(row)?;
        let shard = self.shard(py, number)?;
        let row = row - self.shards.starts[number];
        Ok(Location { group: shard.get().group_of(row)?, shard, rows: row..row + 1 })
    }

    #[cold]
    fn open_shard<'py>(&self, py: Python<'py>, number: usize) -> PyResult<Bound<'py, Shard>> {
        let shard = self.shards.opener.bind(py).call1((number,))?.cast_into::<Shard>()?;
        let mut open = self.open();
        // Another thread may have opened the same shard meanwhile.
        let mut closed = open.shards[number].replace(shard.clone().unbind());
        if closed.is_none() {
            open.oldest_first.push_back(number);
            if open.oldest_first.len() > self.shards.max_open {
                closed =
                    open.oldest_first.pop_front().and_then(|oldest| open.shards[oldest].take());
            }
        }
        drop(open);
        drop(closed);
        Ok(shard)
    }

    fn open(&self) -> MutexGuard<'_, OpenShards> {
        self.shards.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Prefetches the pages of all `locations`, calls `read`, and then checks that no shard changed
    /// during the read.
    #[inline]
    fn with_prefetch<T>(
        &self,
        locations: &[Location],
        usage: Use,
        read: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let cold_reads = self.cold_reads.load(Relaxed);
        for location in locations {
            location.shard.get().prefetch(location.group, usage, cold_reads > 0);
        }
        raw::renew_map_guards();
        let start = Instant::now();
        let result = read();
        let is_slow = start.elapsed() > SLOW_READ * locations.len() as u32;
        let left =
            if is_slow { COLD_READS } else { cold_reads.saturating_sub(locations.len() as u32) };
        self.cold_reads.store(left, Relaxed);
        locations
            .iter()
            .try_for_each(|location| location.shard.get().check_unchanged(location.group))?;
        let mut shards = locations.chunk_by(|left, right| left.shard.is(&right.shard));
        shards.try_for_each(|same| same[0].shard.get().check_mtime()).and(result)
    }
}

/// Says in an `UnpackError` which sample was being read.
fn naming(py: Python, row: usize) -> impl FnOnce(PyErr) -> PyErr {
    move |error| {
        super::shard::with_place(py, error, || Ok(format!("at sample {row} of the dataset")))
    }
}
