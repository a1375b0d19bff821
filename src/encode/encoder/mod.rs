//! The walk over a tree. It writes a column of objects at a time, children before parents. It keeps
//! explicit stacks, so a deep tree cannot overflow the thread's stack.

mod arrays;
mod classes;
mod containers;
mod customs;
mod diverting;
mod foreign;
mod natives;
mod numbers;
mod path;
mod rows;
mod strings;

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{BlobKind, MAX_DEPTH, SequenceKind};

use super::builder::FrameBuilder;
use super::forms::write_states;
use super::job::{Branch, Job, Marks, Open, Role};
use super::names::Names;
use super::rows::{Context, Pause, RowEncoder};
use super::state::{ArrayState, CustomState, Written};
use super::survey::{Findings, survey};
use crate::errors::{Result, too_deep};
use crate::raw::{self, Builtin, Object, Spare};

/// The job of the tree itself.
const ROOT: Job = Job::root();

static ITEMS: Spare<usize> = Spare::new();
static SIZES: Spare<usize> = Spare::new();
static LINKS: Spare<usize> = Spare::new();
static JOBS: Spare<Job> = Spare::new();
static OPEN: Spare<Open> = Spare::new();

/// Writes the columns of `tree`, and returns the position of the root.
#[inline(always)]
pub fn encode<'py>(
    tree: &Object<'py>,
    frame: &mut FrameBuilder<'py>,
    allow_pickle: bool,
) -> PyResult<usize> {
    let py = tree.py();
    let findings = if allow_pickle { Some(survey_tree(tree, frame)?) } else { None };
    let (mut items, mut rows) = (ITEMS.take(py), RowEncoder::new(py));
    items.push(tree.clone());
    // Most small trees are one row, and never need the column encoder.
    let mut first_pause = None;
    if findings.as_ref().is_none_or(|findings| !findings.shares_containers) {
        rows.begin(ROOT)?;
        let findings = findings.as_deref();
        // The root's own height is never needed, so any depth may count as reached.
        let mut context = Context { frame, items: &mut items, findings, deepest: MAX_DEPTH };
        match rows.resume(&mut context) {
            Ok(Pause::Finished(position)) => {
                ITEMS.give(py, items);
                rows.release(py);
                return Ok(position);
            }
            pause => first_pause = Some(pause),
        }
    }
    encode_columns(frame, (items, rows), findings, first_pause)
}

#[inline(never)]
fn survey_tree<'py>(
    tree: &Object<'py>,
    frame: &mut FrameBuilder<'py>,
) -> PyResult<Box<Findings<'py>>> {
    let mut findings = Box::default();
    survey(tree.py(), vec![tree.clone()], frame, &mut findings, true)?;
    Ok(findings)
}

/// `findings` is the result of the survey that `allow_pickle` runs first. `first_pause` is where
/// the root's row stopped, if one was begun.
#[inline(never)]
fn encode_columns<'py>(
    frame: &mut FrameBuilder<'py>,
    (items, rows): (Vec<Object<'py>>, RowEncoder<'py>),
    findings: Option<Box<Findings<'py>>>,
    first_pause: Option<Result<Pause>>,
) -> PyResult<usize> {
    let py = items[0].py();
    frame.data.begin(py);
    frame.reserve_numbers(py, 0)?;
    let mut encoder = Encoder {
        py,
        frame,
        items,
        sizes: SIZES.take(py),
        links: LINKS.take(py),
        jobs: JOBS.take(py),
        open: OPEN.take(py),
        rows,
        names: Names::new(py),
        culprit: 0,
        arrays: ArrayState::default(),
        customs: CustomState::default(),
        allow_pickle: findings.is_some(),
        findings: findings.map_or_else(Findings::default, |findings| *findings),
    };
    let root = encoder.run(first_pause).map_err(|error| encoder.locate(error.into()))?;
    let Encoder { items, sizes, links, jobs, open, rows, mut names, .. } = encoder;
    ITEMS.give(py, items);
    SIZES.give(py, sizes);
    LINKS.give(py, links);
    JOBS.give(py, jobs);
    OPEN.give(py, open);
    rows.release(py);
    names.release(py);
    Ok(root)
}

struct Encoder<'s, 'py> {
    py: Python<'py>,
    frame: &'s mut FrameBuilder<'py>,
    /// Strong references, since hooks and destructors can change the tree at any time.
    items: Vec<Object<'py>>,
    /// For each open column, its containers' end offsets or its items' variant tags.
    sizes: Vec<usize>,
    /// The positions of the finished children of each open column.
    links: Vec<usize>,
    jobs: Vec<Job>,
    open: Vec<Open>,
    rows: RowEncoder<'py>,
    names: Names<'py>,
    /// The index in `items` of the object to blame if an error is raised now.
    culprit: usize,
    arrays: ArrayState<'py>,
    customs: CustomState<'py>,
    findings: Findings<'py>,
    allow_pickle: bool,
}

impl Encoder<'_, '_> {
    fn run(&mut self, first_pause: Option<Result<Pause>>) -> Result<usize> {
        match first_pause {
            Some(pause) => {
                self.open.checked_reserve(1)?;
                self.open(ROOT, Branch::Row, Marks { items: 1, ..self.marks() });
                self.after_pause(pause)?;
            }
            None => self.enter_or_divert(ROOT)?,
        }
        while let Some(top) = self.open.last_mut() {
            if let Some(&job) = self.jobs.get(top.next) {
                top.next += 1;
                self.frame.interrupts.check(1)?;
                if self.job_prefers_row(&job)? {
                    self.begin_row(job)?;
                } else {
                    self.enter_or_divert(job)?;
                }
            } else if matches!(top.branch, Branch::Row) {
                self.resume_row()?;
            } else {
                self.close()?;
            }
        }
        Ok(self.links[0])
    }

    /// Writes a leaf column and pushes its link, or opens a column that has children.
    fn enter(&mut self, job: Job) -> Result {
        self.culprit = job.start;
        self.open.checked_reserve(1)?;
        let Some(first) = self.items[job.items()].first() else {
            return Ok(self.links.add(self.frame.writer.nones(0))?);
        };
        if !self.findings.diverted.is_empty() && self.has_diverted(job) {
            return self.sort_out_diverted(job);
        }
        let class = first.get_type_ptr();
        let mut is_uniform = true;
        for chunk in self.frame.interrupts.chunks(job.start + 1..job.end) {
            is_uniform = self.items[chunk?].iter().all(|item| item.get_type_ptr() == class);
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
                self.links.add(self.frame.writer.nones(job.count()))?;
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
        self.open.push(Open {
            job,
            branch,
            marks,
            next: marks.jobs,
            deepest: job.depth + branch.levels(),
        });
    }

    /// Records that the tree reaches `depth`, and fails if that is over the limit.
    #[inline]
    fn reach(&mut self, depth: usize) -> Result {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        if let Some(top) = self.open.last_mut() {
            top.deepest = top.deepest.max(depth);
        }
        Ok(())
    }

    fn close(&mut self) -> Result {
        let Some(Open { job, branch, marks, deepest, .. }) = self.open.pop() else { return Ok(()) };
        let (links, sizes) = (&self.links[marks.links..], &self.sizes[marks.sizes..]);
        let position = match branch {
            Branch::Sequence(kind) => self.frame.writer.sequences(kind, links[0], sizes),
            Branch::Tuple => self.frame.writer.tuples(job.count(), links),
            Branch::Record => self.frame.writer.records(job.count(), links),
            Branch::Map => self.frame.writer.maps(links[0], links[1], sizes),
            Branch::Mixed => self.frame.writer.mixed(sizes, links),
            Branch::Coded => self.frame.writer.coded(None, links[0], sizes),
            Branch::Custom { flavor, name, group: None } => {
                self.frame.writer.customs(job.count(), flavor, name, links)
            }
            Branch::Custom { flavor, name, group } => {
                let states = write_states(&mut self.frame.writer, group, job.count(), links);
                self.frame.writer.customs(job.count(), flavor, name, &[states])
            }
            Branch::Shared => self.frame.writer.references(links, &grow::filled(0, links.len())?),
            Branch::Replaced | Branch::Row => links[0],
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
        self.frame.interrupts.truncate(&mut self.items, marks.items)?;
        self.sizes.truncate(marks.sizes);
        self.links.truncate(marks.links);
        self.jobs.truncate(marks.jobs);
        Ok(self.links.add(position)?)
    }
}
