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
mod strings;

use std::mem::take;

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{BlobKind, MAX_DEPTH, SequenceKind};

use super::builder::FrameBuilder;
use super::forms::write_states;
use super::guard::Guard;
use super::job::{Branch, Job, Marks, Open, Role, Sharing};
use super::singles::{Place, Singles};
use super::state::{ArrayState, CustomState, Written};
use super::survey::{Findings, survey};
use crate::errors::{Result, may_be_refusal, refusal};
use crate::raw::{self, Array, Builtin, Object, Spare};

/// A column of fewer containers than this is written value by value.
const SHORTEST_COLUMN: usize = 7;

static ITEMS: Spare<usize> = Spare::new();
static SIZES: Spare<usize> = Spare::new();
static JOBS: Spare<Job> = Spare::new();
static OPEN: Spare<Open> = Spare::new();

/// Writes the columns of `tree`, and returns the position of the root.
#[inline(always)]
pub fn encode<'py>(
    tree: &Object<'py>,
    frame: &mut FrameBuilder<'py>,
    allow_pickle: bool,
) -> PyResult<usize> {
    if allow_pickle {
        return encode_surveyed(tree, frame);
    }
    encode_with(tree, frame, None)
}

#[inline(never)]
fn encode_surveyed<'py>(tree: &Object<'py>, frame: &mut FrameBuilder<'py>) -> PyResult<usize> {
    let mut findings = Findings::default();
    survey(tree.py(), vec![tree.clone()], frame, &mut findings, true)?;
    encode_with(tree, frame, Some(Box::new(findings)))
}

/// `findings` is the result of the survey that `allow_pickle` runs first.
#[inline(always)]
fn encode_with<'py>(
    tree: &Object<'py>,
    frame: &mut FrameBuilder<'py>,
    findings: Option<Box<Findings<'py>>>,
) -> PyResult<usize> {
    let mut singles = Singles::new(frame, 0, false);
    let root = match &findings {
        Some(findings) if !findings.diverted.is_empty() => None,
        _ => singles.run(std::slice::from_ref(tree), Place { depth: 0, may_repeat: false })?,
    };
    let refused = singles.into_refused();
    let root = root.map_or_else(|| encode_columns(tree, frame, &refused, findings), Ok)?;
    frame.release(tree.py());
    frame.interrupts.raise_deferred().map(|()| root)
}

#[inline(never)]
fn encode_columns<'py>(
    tree: &Object<'py>,
    frame: &mut FrameBuilder<'py>,
    refused: &[usize],
    findings: Option<Box<Findings<'py>>>,
) -> PyResult<usize> {
    let mut encoder = Encoder::new(tree.py(), frame, findings);
    encoder.refused.extend(refused.iter().map(|&address| (address, 0)));
    encoder.run(tree).map_err(|error| encoder.locate(error.into()))
}

struct Encoder<'s, 'py> {
    py: Python<'py>,
    frame: &'s mut FrameBuilder<'py>,
    /// Strong references, since hooks and destructors can change the tree at any time.
    items: Vec<Object<'py>>,
    /// For each open column, its containers' end offsets or its items' variant tags.
    sizes: Vec<usize>,
    jobs: Vec<Job>,
    open: Vec<Open>,
    /// The index in `items` of the object to blame if an error is raised now.
    culprit: usize,
    /// The containers in which the short cut gave up, each with how many columns were open.
    refused: Vec<(usize, usize)>,
    arrays: ArrayState<'py>,
    customs: CustomState<'py>,
    guard: Guard<'py>,
    findings: Findings<'py>,
    allow_pickle: bool,
}

impl<'s, 'py> Encoder<'s, 'py> {
    #[inline]
    fn new(
        py: Python<'py>,
        frame: &'s mut FrameBuilder<'py>,
        findings: Option<Box<Findings<'py>>>,
    ) -> Self {
        frame.data.begin(py);
        Self {
            py,
            frame,
            items: ITEMS.take(py),
            sizes: SIZES.take(py),
            jobs: JOBS.take(py),
            open: OPEN.take(py),
            culprit: 0,
            refused: Vec::new(),
            arrays: ArrayState::default(),
            customs: CustomState::default(),
            guard: Guard::default(),
            allow_pickle: findings.is_some(),
            findings: findings.map_or_else(Findings::default, |findings| *findings),
        }
    }

    fn run(&mut self, tree: &Object<'py>) -> Result<usize> {
        self.items.push(tree.clone());
        self.enter_or_divert(Job::default().of(0..1))?;
        while let Some(top) = self.open.last_mut() {
            if let Some(&job) = self.jobs.get(top.next) {
                top.next += 1;
                self.frame.interrupts.check(1)?;
                match self.short_cut(&job)? {
                    Some(position) => self.frame.links.add(position)?,
                    None => self.enter_or_divert(job)?,
                }
            } else {
                self.close()?;
            }
        }
        if !self.findings.diverted.is_empty() {
            self.frame.interrupts.dismiss(|error| may_be_refusal(self.py, error));
        }
        ITEMS.give(self.py, take(&mut self.items));
        SIZES.give(self.py, take(&mut self.sizes));
        JOBS.give(self.py, take(&mut self.jobs));
        OPEN.give(self.py, take(&mut self.open));
        Ok(self.frame.links[0])
    }

    /// Writes the job's column at once, if it is of a few small values.
    #[inline]
    fn short_cut(&mut self, job: &Job) -> Result<Option<usize>> {
        let items = &self.items[job.items()];
        if !(1..SHORTEST_COLUMN).contains(&items.len())
            || !matches!(job.role, Role::Items | Role::Unrelated)
            || job.depth == 0
            || self.findings.diverts_ordinary_values
        {
            return Ok(None);
        }
        if let ([item], Some(array)) = (items, Array::of(&items[0])) {
            let is_alone = !job.may_repeat() && job.role == Role::Items && !raw::is_aliased(item);
            let FrameBuilder { writer, data, .. } = &mut *self.frame;
            return Ok(is_alone.then(|| data.write_array(writer, array)).flatten());
        }
        let is_scalar =
            |item| matches!(raw::builtin(item), Builtin::Str | Builtin::Int | Builtin::Float);
        let is_refused = |item: &Object| {
            self.refused.iter().rev().take(32).any(|&(address, _)| address == item.as_ptr().addr())
        };
        if items.iter().any(is_refused)
            || (items.len() > 1
                && is_scalar(&items[0])
                && items.iter().all(|item| item.get_type_ptr() == items[0].get_type_ptr()))
        {
            return Ok(None);
        }
        self.culprit = job.start;
        let mut singles = Singles::new(self.frame, job.depth, self.guard.is_watching(0));
        let place = Place { depth: job.depth, may_repeat: job.may_repeat() };
        let position = singles.run(items, place)?;
        let Singles { mut weight, deepest, watched, refused, .. } = singles;
        self.frame.interrupts.check(weight)?;
        if position.is_none() {
            self.refused.checked_reserve(refused.len())?;
            self.refused.extend(refused.iter().map(|&address| (address, self.open.len())));
            return Ok(None);
        }
        self.guard.is_watching(weight);
        if let Some(watched) = watched {
            let job = Job { sharing: job.sharing.max(Sharing::Maybe), ..*job };
            for (item, own) in watched {
                self.guard.count(&item, own, &job)?;
                weight -= own;
            }
            self.guard.credit(weight);
        }
        self.reach(deepest).map(|()| position)
    }

    /// Writes a leaf column and pushes its link, or opens a column that has children.
    fn enter(&mut self, job: Job) -> Result {
        self.culprit = job.start;
        self.open.checked_reserve(1)?;
        let Some(first) = self.items[job.items()].first() else {
            return Ok(self.frame.links.add(self.frame.writer.nones(0))?);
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
                self.frame.links.add(self.frame.writer.nones(job.count()))?;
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
            links: self.frame.links.len(),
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

    fn close(&mut self) -> Result {
        let Some(Open { job, branch, marks, deepest, .. }) = self.open.pop() else { return Ok(()) };
        let (links, sizes) = (&self.frame.links[marks.links..], &self.sizes[marks.sizes..]);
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
        self.frame.interrupts.truncate(&mut self.items, marks.items)?;
        self.sizes.truncate(marks.sizes);
        self.frame.links.truncate(marks.links);
        self.jobs.truncate(marks.jobs);
        while self.refused.pop_if(|&mut (_, open)| open >= self.open.len()).is_some() {}
        Ok(self.frame.links.add(position)?)
    }
}
