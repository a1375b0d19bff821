//! Columns of objects that hooks encode, and of NumPy scalars.

use std::ops::Range;

use foldhash::HashMap;
use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use treepack_format::Flavor;
use treepack_format::grow::Grow;

use super::classes::Class;
use super::encoder::{Branch, Encoder, Job, Open};
use super::guard::CUSTOM_WEIGHT;
use crate::errors::{Done, out_of_memory, refusal, tolerate};
use crate::raw::{self, Array, Object, Source};
use crate::registry::{self, EncodeHooks, Encodes, KNOWN_MEMBERS};

pub const CYCLE: &str = "the tree has a cycle: this value contains itself";

/// A hook that returns more objects of its own type may never stop, and a column at a time they
/// would fill the memory long before the depth limit. So past this many, one is followed first.
const SCOUTED_FROM: usize = 256;

#[derive(Default)]
pub struct CustomState<'py> {
    /// By the address of each type, which the entry keeps alive.
    hooks: Option<HashMap<usize, (Object<'py>, EncodeHooks<'py>)>>,
    /// By the address of each shared object, likewise. `None` while it is being written.
    targets: Option<HashMap<usize, (Object<'py>, Option<Written>)>>,
    /// By the address of each replaced object, likewise.
    replacements: Option<HashMap<usize, (Object<'py>, Object<'py>)>>,
    /// Memory in the tree that was copied while planning, and so is in no piece.
    pub copied: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
struct Written {
    position: usize,
    /// The levels in it, which count again wherever it is used.
    height: usize,
}

impl CustomState<'_> {
    pub fn finish_target(&mut self, object: &Object, position: usize, height: usize) {
        if let Some(target) = self.targets.get_or_insert_default().get_mut(&object.as_ptr().addr())
        {
            target.1 = Some(Written { position, height });
        }
    }

    /// Whether any hook may have run.
    pub fn ran_hooks(&self) -> bool {
        self.hooks.is_some() || self.targets.is_some()
    }
}

impl<'py> Encoder<'py> {
    /// The job's objects are all of one type, which is not built in.
    pub fn others(&mut self, job: Job) -> Done {
        if raw::is_numpy_scalar(&self.items[job.start]) && self.scalars(job)? {
            return Ok(());
        }
        let hooks = self.hooks(job.start)?;
        match hooks.encodes {
            Encodes::Array => self.foreign_arrays(job, &hooks.encode),
            Encodes::Replacement => self.replace(job, &hooks.encode),
            Encodes::State(_) if hooks.shared => self.open_shared(job),
            Encodes::State(Flavor::Registered)
                if job.count() > SCOUTED_FROM && self.is_inside_own_type(job) =>
            {
                self.sort_by(job, |_, index| Ok(Class::Other((index > job.start).into())))
            }
            Encodes::State(flavor) => self.states(job, flavor, &hooks),
        }
    }

    /// Whether the job's objects were made by the hook of their own type, and the first of them
    /// has not yet been written alone.
    fn is_inside_own_type(&self, job: Job) -> bool {
        let class = self.items[job.start].get_type_ptr();
        let is_alike = |open: &Open| self.items[open.job.start].get_type_ptr() == class;
        let is_split = |open: &Open| {
            matches!(open.branch, Branch::Mixed)
                && open.job.items() == (job.start - 1..job.end)
                && is_alike(open)
        };
        !self.open.last().is_some_and(is_split)
            && self
                .open
                .iter()
                .any(|open| matches!(open.branch, Branch::Custom { .. }) && is_alike(open))
    }

    /// Each shared object gets a column of its own, since one can hold another of the same job.
    pub fn open_shared(&mut self, job: Job) -> Done {
        self.jobs.room(job.count())?;
        let marks = self.marks();
        self.jobs.extend(job.items().map(|index| Job { target: true, ..job.of(index..index + 1) }));
        self.open(job, Branch::Shared, marks);
        Ok(())
    }

    /// Links to the column of the job's one object, which is written first if it is new.
    pub fn target(&mut self, job: Job) -> Done {
        let object = &self.items[job.start];
        let targets = self.customs.targets.get_or_insert_default();
        if let Some(&(_, written)) = targets.get(&object.as_ptr().addr()) {
            let Written { position, height } = written.ok_or_else(|| refusal(CYCLE))?;
            self.links.add(position)?;
            return self.reach(job.depth + height);
        }
        targets.try_reserve(1).map_err(out_of_memory)?;
        targets.insert(object.as_ptr().addr(), (object.clone(), None));
        let hooks = if Array::of(object).is_some() {
            EncodeHooks::for_array(object)?
        } else {
            self.hooks(job.start)?
        };
        match hooks.encodes {
            Encodes::State(flavor) => self.states(job, flavor, &hooks),
            _ => Err(refusal("the object's type changed while it was being packed").into()),
        }
    }

    fn states(&mut self, job: Job, flavor: Flavor, hooks: &EncodeHooks<'py>) -> Done {
        self.reach(job.depth + 1)?;
        let (marks, mut extras) = (self.marks(), Vec::new());
        self.items.room(job.count() * (1 + usize::from(flavor == Flavor::Container)))?;
        let mut members: Vec<(_, Object)> = Vec::new();
        // What a hook returns may be held anywhere.
        let mut child =
            Job { depth: job.depth + 1, aliased: true, repeated: job.repeated, ..Job::default() };
        let is_watched = self.guard.is_watching(CUSTOM_WEIGHT * job.count());
        for index in job.items() {
            self.culprit = index;
            self.pulse.tick(CUSTOM_WEIGHT)?;
            if is_watched {
                child.repeated |= self.count(index, CUSTOM_WEIGHT, &job)?;
            }
            let address = self.items[index].as_ptr();
            if let Some((_, state)) = members.iter().find(|member| member.0 == address) {
                self.items.push(state.clone());
                continue;
            }
            let mut state = hooks.encode.call1((&self.items[index],))?;
            if flavor == Flavor::Enum && members.len() < KNOWN_MEMBERS {
                members.push((address, state.clone()));
            }
            self.writer.charge(registry::cost_of(hooks.cost.as_ref(), &state)?);
            if flavor == Flavor::Container {
                let (content, extra): (Object, Object) = state.extract()?;
                extras.add(extra)?;
                state = content;
            }
            self.items.push(state);
        }
        self.items.append(&mut extras);
        for start in (marks.items..self.items.len()).step_by(job.count()) {
            self.jobs.add(child.of(start..start + job.count()))?;
        }
        let name = self.names.position(&mut self.writer, hooks.name.str()?.into_any())?;
        self.open(job, Branch::Custom { flavor, name }, marks);
        Ok(())
    }

    /// An object met again gets the same replacement, so that it counts as a repeat.
    fn replace(&mut self, job: Job, encode: &Object<'py>) -> Done {
        let marks = self.marks();
        for index in job.items() {
            self.culprit = index;
            self.pulse.tick(CUSTOM_WEIGHT)?;
            let item = self.items[index].clone();
            let address = item.as_ptr().addr();
            let known = self.customs.replacements.get_or_insert_default().get(&address);
            let replacement = if let Some((_, known)) = known {
                known.clone()
            } else {
                if item.is_exact_instance_of::<PyMemoryView>() {
                    // A strided one lies somewhere in the object that it views.
                    for buffer in [item.clone(), item.getattr("obj")?] {
                        if let Some(source) = tolerate(self.py, Source::new(&buffer))? {
                            self.customs.copied.add(source.addresses())?;
                            break;
                        }
                    }
                }
                let replacement = encode.call1((&item,))?;
                let known = self.customs.replacements.get_or_insert_default();
                known.try_reserve(1).map_err(out_of_memory)?;
                known.insert(address, (item, replacement.clone()));
                replacement
            };
            self.items.add(replacement)?;
        }
        self.jobs.add(Job {
            aliased: true,
            sorted: false,
            ..job.of(marks.items..self.items.len())
        })?;
        self.open(job, Branch::Replaced, marks);
        Ok(())
    }

    /// Takes on the job, unless none of its NumPy scalars is just the bytes of its dtype.
    fn scalars(&mut self, job: Job) -> Done<bool> {
        let marks = self.marks();
        self.items.room(job.count())?;
        for index in job.items() {
            self.culprit = index;
            let array = plain_scalar(&self.items[index])?;
            self.items.extend(array);
            self.pulse.tick(4)?;
        }
        let arrays = marks.items..self.items.len();
        if arrays.len() == job.count() {
            self.jobs.add(Job { scalars: true, sorted: false, ..job.of(arrays) })?;
            self.open(job, Branch::Replaced, marks);
        } else if !arrays.is_empty() {
            self.items.truncate(marks.items);
            self.sort_by(job, |this, index| {
                Ok(Class::Other(plain_scalar(&this.items[index])?.is_some().into()))
            })?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn hooks(&mut self, index: usize) -> PyResult<EncodeHooks<'py>> {
        self.culprit = index;
        let class = self.items[index].get_type().into_any();
        let known = self.customs.hooks.get_or_insert_default();
        if let Some((_, hooks)) = known.get(&class.as_ptr().addr()) {
            return Ok(hooks.clone());
        }
        let hooks = EncodeHooks::for_class(&class)?;
        known.try_reserve(1).map_err(out_of_memory)?;
        known.insert(class.as_ptr().addr(), (class, hooks.clone()));
        Ok(hooks)
    }
}

/// As an array of rank 0. Strings would lose their trailing zeros that way.
fn plain_scalar<'py>(scalar: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(raw::scalar_to_array(scalar)?.filter(|array| {
        Array::of(array)
            .map(Array::dtype)
            .is_some_and(|dtype| !dtype.has_object() && !matches!(dtype.kind(), b'S' | b'U'))
    }))
}
