//! The walk over a tree. It takes a column of objects at a time, children before parents, and
//! keeps its own stacks, so that depth costs nothing on the thread's.

use std::mem::take;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyBool;
use treepack_format::grow::{self, Grow};
use treepack_format::{BlobKind, Flavor, MAX_DEPTH, SequenceKind, Writer};

use super::arrays::ArrayState;
use super::customs::CustomState;
use super::guard::Guard;
use super::names::Names;
use crate::errors::{Done, refusal};
use crate::raw::{self, Image, Kind, Object, Piece, Pulse, Spare};

static ITEMS: Spare<usize> = Spare::new();
static SIZES: Spare<usize> = Spare::new();
static LINKS: Spare<usize> = Spare::new();
static JOBS: Spare<Job> = Spare::new();
static OPEN: Spare<Open> = Spare::new();
static NUMBERS: Spare<i64> = Spare::new();

/// Some adjacent objects on the stack, to be written as one column.
#[derive(Debug, Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Job {
    pub start: usize,
    pub end: usize,
    /// How many levels of the tree are above them.
    pub depth: usize,
    /// Whether something above them may be in the tree twice, and so they may be too.
    pub aliased: bool,
    /// Whether something above them is known to be.
    pub repeated: bool,
    /// Whether they were already sorted by class.
    pub sorted: bool,
    /// Whether the guard has already counted them.
    pub counted: bool,
    /// Whether they are the values of dicts, which nobody reads as the rows of one array.
    pub unrelated: bool,
    /// Whether they are arrays that stand in for NumPy scalars.
    pub scalars: bool,
    /// Whether it is one shared object, to be written where references can name it.
    pub target: bool,
}

impl Job {
    #[inline]
    pub fn items(&self) -> Range<usize> {
        self.start..self.end
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn of(self, items: Range<usize>) -> Self {
        Self { start: items.start, end: items.end, ..self }
    }
}

/// The form of a column that has children.
#[derive(Debug, Clone, Copy)]
pub enum Branch {
    Sequence(SequenceKind),
    Tuple,
    Record,
    Map,
    Mixed,
    Custom {
        flavor: Flavor,
        name: usize,
    },
    /// References, to a child for each item.
    Shared,
    /// No column of its own: its one child holds stand-ins for its items.
    Replaced,
}

/// The heights of the stacks when a job began. What lies above them is the job's.
#[derive(Debug, Clone, Copy)]
pub struct Marks {
    pub items: usize,
    pub sizes: usize,
    pub links: usize,
    pub jobs: usize,
}

/// A column whose children are being written.
#[derive(Debug)]
pub struct Open {
    pub job: Job,
    pub branch: Branch,
    pub marks: Marks,
    /// Its next child in `jobs`.
    pub next: usize,
    /// The depth of the deepest level below it so far.
    pub deepest: usize,
}

pub struct Encoder<'py> {
    pub py: Python<'py>,
    pub writer: Writer,
    /// Strong references, since hooks and destructors can change the tree at any time.
    pub items: Vec<Object<'py>>,
    /// The ends or tags of each open column.
    pub sizes: Vec<usize>,
    /// The positions of the finished children of each open column.
    pub links: Vec<usize>,
    pub jobs: Vec<Job>,
    pub open: Vec<Open>,
    pub numbers: Vec<i64>,
    /// The index in `items` of the object that an error now would be about.
    pub culprit: usize,
    /// Whether Python code may have run besides hooks: on 3.11, any new container can start a
    /// collection, and so destructors.
    pub ran_python: bool,
    /// Long strings, which go from their objects straight to the frame.
    pub gaps: Vec<Piece>,
    pub names: Names<'py>,
    pub arrays: ArrayState<'py>,
    pub customs: CustomState<'py>,
    pub guard: Guard<'py>,
    pub pulse: Pulse<'py>,
}

impl<'py> Encoder<'py> {
    pub fn new(py: Python<'py>) -> Self {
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
            ran_python: false,
            gaps: Vec::new(),
            names: Names::new(py),
            arrays: ArrayState::new(py),
            customs: CustomState::default(),
            guard: Guard::default(),
            pulse: Pulse::new(py),
        }
    }

    /// Writes the columns of `tree`, and returns the position of the root.
    pub fn run(&mut self, tree: &Object<'py>) -> Done<usize> {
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
        Some(match raw::kind(item) {
            Kind::Str => self.one_string(job.start)?,
            Kind::Int => self.writer.ints(&[raw::small_int(item)?], false),
            Kind::Float => self.writer.floats(&[raw::float_bits(item)?]),
            Kind::Array => self.one_array(job)?,
            Kind::None => self.writer.nones(1),
            Kind::Bool => self.writer.bools(&[item.is(PyBool::new(self.py, true)).into()]),
            _ => return None,
        })
    }

    /// Either writes the job's column and pushes its link, or opens it.
    pub fn enter(&mut self, job: Job) -> Done {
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
        match raw::kind(first) {
            _ if job.target => self.target(job),
            Kind::None => {
                self.links.add(self.writer.nones(job.count()))?;
                Ok(())
            }
            Kind::Bool | Kind::Int | Kind::Float => self.numbers(job),
            Kind::Str => self.strings(job, BlobKind::Str),
            Kind::Bytes => self.strings(job, BlobKind::Bytes),
            Kind::ByteArray => self.strings(job, BlobKind::ByteArray),
            Kind::List => self.sequences(job, SequenceKind::List),
            Kind::Tuple => self.sequences(job, SequenceKind::Tuple),
            Kind::Set => self.sets(job, SequenceKind::Set),
            Kind::FrozenSet => self.sets(job, SequenceKind::FrozenSet),
            Kind::Dict => self.dicts(job),
            Kind::Array => self.numpy_arrays(job),
            Kind::Other => self.others(job),
        }
    }

    #[inline]
    pub fn marks(&self) -> Marks {
        Marks {
            items: self.items.len(),
            sizes: self.sizes.len(),
            links: self.links.len(),
            jobs: self.jobs.len(),
        }
    }

    /// Opens a column whose children are the jobs above `marks`.
    #[inline]
    pub fn open(&mut self, job: Job, branch: Branch, marks: Marks) {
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
    pub fn reach(&mut self, depth: usize) -> Done {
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
        if job.target {
            self.customs.finish_target(&self.items[job.start], position, deepest - job.depth);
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
