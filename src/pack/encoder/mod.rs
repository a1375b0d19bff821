//! The walk over a tree. It takes a column of objects at a time, children before parents, and
//! keeps its own stacks, so that depth costs nothing on the thread's.

mod arrays;
mod classes;
mod containers;
mod customs;
mod numbers;
mod path;
mod strings;
mod vocabulary;

use std::mem::take;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyBool;
use treepack_format::grow::{self, Grow};
use treepack_format::{BlobKind, MAX_DEPTH, SequenceKind, Writer};

use super::guard::Guard;
use super::job::{Branch, Job, Marks, Open, Role};
use super::names::Names;
use super::state::{ArrayState, CustomState, Written};
use crate::errors::{Done, refusal};
use crate::raw::{self, Builtin, Image, Object, Piece, Pulse, Spare};

static ITEMS: Spare<usize> = Spare::new();
static SIZES: Spare<usize> = Spare::new();
static LINKS: Spare<usize> = Spare::new();
static JOBS: Spare<Job> = Spare::new();
static OPEN: Spare<Open> = Spare::new();
static NUMBERS: Spare<i64> = Spare::new();

/// The columns of a tree, and the memory that they refer to.
pub struct Encoded {
    pub writer: Writer,
    pub root: usize,
    pub gaps: Vec<Piece>,
    pub pieces: Vec<Piece>,
    pub buffers: Vec<Range<usize>>,
    pub has_holes: bool,
    pub copied: Vec<Range<usize>>,
}

#[inline(always)]
pub fn encode(tree: &Object) -> PyResult<Encoded> {
    let mut encoder = Encoder::new(tree.py());
    let root = encoder.run(tree).map_err(|error| encoder.locate(error.into()))?;
    let Encoder { writer, gaps, arrays: ArrayState { pieces, buffers, has_holes, .. }, .. } =
        encoder;
    Ok(Encoded { writer, root, gaps, pieces, buffers, has_holes, copied: encoder.customs.copied })
}

struct Encoder<'py> {
    py: Python<'py>,
    writer: Writer,
    /// Strong references, since hooks and destructors can change the tree at any time.
    items: Vec<Object<'py>>,
    /// The ends or tags of each open column.
    sizes: Vec<usize>,
    /// The positions of the finished children of each open column.
    links: Vec<usize>,
    jobs: Vec<Job>,
    open: Vec<Open>,
    numbers: Vec<i64>,
    /// The index in `items` of the object that an error now would be about.
    culprit: usize,
    /// Long strings, which go from their objects straight to the frame.
    gaps: Vec<Piece>,
    names: Names<'py>,
    arrays: ArrayState<'py>,
    customs: CustomState<'py>,
    guard: Guard<'py>,
    pulse: Pulse<'py>,
}

impl<'py> Encoder<'py> {
    fn new(py: Python<'py>) -> Self {
        Self {
            py,
            writer: Writer::new(Image::spare_head(py)),
            items: ITEMS.take(py),
            sizes: SIZES.take(py),
            links: LINKS.take(py),
            jobs: JOBS.take(py),
            open: OPEN.take(py),
            numbers: NUMBERS.take(py),
            culprit: 0,
            gaps: Vec::new(),
            names: Names::new(py),
            arrays: ArrayState { pieces: Image::spare_data(py), ..ArrayState::default() },
            customs: CustomState::default(),
            guard: Guard::default(),
            pulse: Pulse::new(py),
        }
    }

    /// Writes the columns of `tree`, and returns the position of the root.
    fn run(&mut self, tree: &Object<'py>) -> Done<usize> {
        self.items.push(tree.clone());
        self.enter(Job::default().of(0..1))?;
        while let Some(top) = self.open.last_mut() {
            if let Some(&job) = self.jobs.get(top.next) {
                top.next += 1;
                self.pulse.tick(1)?;
                match (job.count() == 1).then(|| self.single(&job)).flatten() {
                    Some(position) => self.links.add(position)?,
                    None => self.enter(job)?,
                }
            } else {
                self.close()?;
            }
        }
        let (py, root) = (self.py, self.links[0]);
        ITEMS.give(py, take(&mut self.items));
        SIZES.give(py, take(&mut self.sizes));
        LINKS.give(py, take(&mut self.links));
        JOBS.give(py, take(&mut self.jobs));
        OPEN.give(py, take(&mut self.open));
        NUMBERS.give(py, take(&mut self.numbers));
        self.names.release(py);
        Ok(root)
    }

    /// A short cut that writes what [`Encoder::enter`] would, for one common value. A small
    /// message is made of little else.
    #[inline]
    fn single(&mut self, job: &Job) -> Option<usize> {
        let item = &self.items[job.start];
        Some(match raw::builtin(item) {
            Builtin::Str => self.one_string(job.start)?,
            Builtin::Int => self.writer.ints(&[raw::small_int(item)?], false),
            Builtin::Float => self.writer.floats(&[raw::float_bits(item)?]),
            Builtin::Array => self.one_array(job)?,
            Builtin::None => self.writer.nones(1),
            Builtin::Bool => self.writer.bools(&[item.is(PyBool::new(self.py, true)).into()]),
            _ => return None,
        })
    }

    /// Either writes the job's column and pushes its link, or opens it.
    fn enter(&mut self, job: Job) -> Done {
        self.culprit = job.start;
        self.open.room(1)?;
        let Some(first) = self.items[job.items()].first() else {
            return Ok(self.links.add(self.writer.nones(0))?);
        };
        let class = first.get_type_ptr();
        let mut is_uniform = true;
        for part in self.pulse.parts(job.start + 1..job.end) {
            is_uniform = self.items[part?].iter().all(|item| item.get_type_ptr() == class);
            if !is_uniform {
                break;
            }
        }
        if !is_uniform {
            return self.sort(job);
        }
        match raw::builtin(first) {
            _ if job.role == Role::Target => self.target(job),
            Builtin::None => {
                self.links.add(self.writer.nones(job.count()))?;
                Ok(())
            }
            Builtin::Bool | Builtin::Int | Builtin::Float => self.numbers(job),
            Builtin::Str => self.strings(job, BlobKind::Str),
            Builtin::Bytes => self.strings(job, BlobKind::Bytes),
            Builtin::ByteArray => self.strings(job, BlobKind::ByteArray),
            Builtin::List => self.sequences(job, SequenceKind::List),
            Builtin::Tuple => self.sequences(job, SequenceKind::Tuple),
            Builtin::Set => self.sets(job, SequenceKind::Set),
            Builtin::FrozenSet => self.sets(job, SequenceKind::FrozenSet),
            Builtin::Dict => self.dicts(job),
            Builtin::Array => self.numpy_arrays(job),
            Builtin::Other => self.others(job),
        }
    }

    #[inline]
    fn marks(&self) -> Marks {
        Marks {
            items: self.items.len(),
            sizes: self.sizes.len(),
            links: self.links.len(),
            jobs: self.jobs.len(),
        }
    }

    /// Opens a column whose children are the jobs above `marks`.
    #[inline]
    fn open(&mut self, job: Job, branch: Branch, marks: Marks) {
        let is_level = !matches!(branch, Branch::Mixed | Branch::Shared | Branch::Replaced);
        self.open.push(Open {
            job,
            branch,
            marks,
            next: marks.jobs,
            deepest: job.depth + usize::from(is_level),
        });
    }

    /// Notes that the tree reaches `depth` below the open column.
    #[inline]
    fn reach(&mut self, depth: usize) -> Done {
        if depth > MAX_DEPTH {
            return Err(refusal(format!(
                "the tree nests too deep: the depth limit is {MAX_DEPTH} levels"
            ))
            .into());
        }
        if let Some(top) = self.open.last_mut() {
            top.deepest = top.deepest.max(depth);
        }
        Ok(())
    }

    fn close(&mut self) -> Done {
        let Some(Open { job, branch, marks, deepest, .. }) = self.open.pop() else { return Ok(()) };
        let (links, sizes) = (&self.links[marks.links..], &self.sizes[marks.sizes..]);
        let position = match branch {
            Branch::Sequence(kind) => self.writer.sequences(kind, links[0], sizes),
            Branch::Tuple => self.writer.tuples(job.count(), links),
            Branch::Record => self.writer.records(job.count(), links),
            Branch::Map => self.writer.maps(links[0], links[1], sizes),
            Branch::Mixed => self.writer.mixed(sizes, links),
            Branch::Custom { flavor, name } => {
                self.writer.customs(job.count(), flavor, name, links)
            }
            Branch::Shared => self.writer.references(links, &grow::filled(0, links.len())?),
            Branch::Replaced => links[0],
        };
        if job.role == Role::Target
            && let Some(targets) = &mut self.customs.targets
            && let Some(target) = targets.get_mut(&self.items[job.start].as_ptr().addr())
        {
            target.1 = Some(Written { position, height: deepest - job.depth });
        }
        if let Some(parent) = self.open.last_mut() {
            parent.deepest = parent.deepest.max(deepest);
        }
        self.pulse.truncate(&mut self.items, marks.items)?;
        self.sizes.truncate(marks.sizes);
        self.links.truncate(marks.links);
        self.jobs.truncate(marks.jobs);
        Ok(self.links.add(position)?)
    }
}
