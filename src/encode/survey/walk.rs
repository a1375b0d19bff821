//! Finding every object of a tree, by splitting each with its kind or else reducing it for pickle.

use std::sync::Arc;

use foldhash::HashMap;
use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use treepack_format::grow::Grow;
use treepack_format::{Flavor, MAX_DEPTH};

use super::Findings;
use super::graph::{Graph, Node, ROOT, Storage};
use super::reuse::Reuse;
use crate::dtypes;
use crate::encode::builder::FrameBuilder;
use crate::errors::{self, PackError, Result, may_be_refusal, out_of_memory, refusal};
use crate::raw::{self, Array, Builtin, Object, Sequence};
use crate::types::{Kind, Numbers, Pickler, Reduced, Splits};

/// Far above pickle's own limit. It stops the walk if a hook returns new objects forever.
const MAX_PICKLED_DEPTH: usize = 100_000;
/// A tuple of at most this many numbers and strings is treated as a leaf.
const SHORT_TUPLE: usize = 64;

/// Where an object was met.
#[derive(Clone, Copy)]
struct Place {
    parent: usize,
    depth: usize,
    is_in_pickle: bool,
    /// The call of a user's hook whose result contains the object.
    hook_call: Option<usize>,
    /// Whether the object, or an ancestor within that result, is also referred to from elsewhere,
    /// so that a later hook call could overwrite it.
    is_held: bool,
}

pub struct Walk<'s, 'py> {
    py: Python<'py>,
    frame: &'s mut FrameBuilder<'py>,
    findings: &'s mut Findings<'py>,
    allow_pickle: bool,
    pub graph: Graph<'py>,
    pub pickler: Option<Pickler<'py>>,
    /// True until an object is met twice, needs pickle, or lies too deep. If it stays true, nothing
    /// needs sharing or pickling, and the survey skips placing the objects.
    pub is_plain_tree: bool,
    /// For each object that may be met again, by address: its node, the hook call that returned it,
    /// and the call of its own hook.
    known: HashMap<usize, (usize, [Option<usize>; 2])>,
    pending: Vec<(Object<'py>, Place)>,
    /// The children of pickled objects. They are visited last, so that an object that also appears
    /// outside a pickle is stored by its kind.
    in_pickles: Vec<(Object<'py>, Place)>,
    /// The children of the object being visited.
    children: Vec<Object<'py>>,
    reuse: Reuse<'py>,
}

impl<'s, 'py> Walk<'s, 'py> {
    pub fn new(
        py: Python<'py>,
        frame: &'s mut FrameBuilder<'py>,
        findings: &'s mut Findings<'py>,
        allow_pickle: bool,
    ) -> Self {
        Self {
            py,
            frame,
            findings,
            allow_pickle,
            graph: Graph::default(),
            pickler: None,
            is_plain_tree: true,
            known: HashMap::default(),
            pending: Vec::new(),
            in_pickles: Vec::new(),
            children: Vec::new(),
            reuse: Reuse::default(),
        }
    }

    pub fn run(&mut self, roots: Vec<Object<'py>>) -> Result {
        self.children = roots;
        self.children.retain(|root| !is_atom(root));
        let (hook_call, is_held) = (None, false);
        self.queue(Place { parent: ROOT, depth: 0, is_in_pickle: false, hook_call, is_held })?;
        while let Some((object, place)) = self.pending.pop().or_else(|| self.in_pickles.pop()) {
            self.frame.interrupts.check(4)?;
            if place.depth > MAX_DEPTH && !self.allow_pickle {
                // The tree is too deep. The encoder will report that, with the path.
                self.is_plain_tree = true;
                return Ok(());
            }
            if place.depth > MAX_PICKLED_DEPTH {
                return Err(refusal("the tree nests too deep, even for pickle").into());
            }
            self.visit(object, place)?;
        }
        Ok(())
    }

    /// Queues `children`, so that the first is visited first.
    fn queue(&mut self, place: Place) -> Result {
        let queue = if place.is_in_pickle { &mut self.in_pickles } else { &mut self.pending };
        queue.checked_reserve(self.children.len())?;
        queue.extend(self.children.drain(..).rev().map(|child| (child, place)));
        Ok(())
    }

    fn visit(&mut self, object: Object<'py>, mut place: Place) -> Result {
        let (is_aliased, address) = (raw::is_aliased(&object), object.as_ptr().addr());
        if is_aliased && let Some(&(node, calls)) = self.known.get(&address) {
            self.is_plain_tree = false;
            for call in calls.into_iter().flatten().filter(|_| place.hook_call.is_some()) {
                self.reuse.check_call(self.py, call, self.findings)?;
            }
            return Ok(self.graph.edges.add((place.parent, node))?);
        }
        place.is_held |= is_aliased;
        let outer_call = place.hook_call;
        let held_by_call = outer_call.filter(|_| place.is_held);
        let Some((storage, levels)) = self.open(&object, &mut place)? else { return Ok(()) };
        if let (Some(call), Storage::Kind(kind)) = (held_by_call, &storage)
            && kind.splits != Splits::Pieces
            && !kind.is_constant(&object)
        {
            self.reuse.watch_value(call, &object, kind, self.findings)?;
        }
        // The encoder finds repeated arrays itself, so an array needs a node only if a pickle may
        // refer to it.
        if matches!(storage, Storage::Array) && !(is_aliased && self.allow_pickle) {
            return Ok(());
        }
        let node = self.graph.nodes.len();
        if is_aliased {
            self.known.try_reserve(1).map_err(out_of_memory)?;
            let is_constant = matches!(storage, Storage::Global)
                || matches!(&storage, Storage::Kind(kind) if kind.is_constant(&object));
            let calls = [outer_call, place.hook_call.filter(|&call| Some(call) != outer_call)];
            self.known.insert(address, (node, if is_constant { [None; 2] } else { calls }));
        }
        place.is_in_pickle |= matches!(storage, Storage::Pickle);
        self.is_plain_tree &= place.depth + levels <= MAX_DEPTH;
        self.graph.edges.add((place.parent, node))?;
        self.graph.nodes.add(Node { object, storage, levels })?;
        self.queue(Place { parent: node, depth: place.depth + levels.max(1), ..place })
    }

    /// Puts the object's children in `children`, and updates `place` for them. Returns its storage
    /// and the levels that it adds, or `None` for a leaf that needs no node.
    fn open(
        &mut self,
        object: &Object<'py>,
        place: &mut Place,
    ) -> Result<Option<(Storage, usize)>> {
        let (children, interrupts) = (&mut self.children, &self.frame.interrupts);
        let mut add = |child: Object<'py>| {
            interrupts.check(1)?;
            if !is_atom(&child) {
                children.add(child)?;
            }
            Ok::<_, errors::BoxedError>(())
        };
        let builtin = raw::builtin(object);
        let immutable_length = match builtin {
            Builtin::List | Builtin::Tuple => {
                let Some(items) = Sequence::of(object) else { return Ok(None) };
                (0..items.len()).map_while(|index| items.get(index)).try_for_each(add)?;
                (builtin == Builtin::Tuple).then(|| items.len())
            }
            Builtin::Dict => {
                raw::entries(object)?
                    .try_for_each(|(key, value)| add(key).and_then(|()| add(value)))?;
                None
            }
            Builtin::Set | Builtin::FrozenSet => {
                object.try_iter()?.try_for_each(|member| add(member?))?;
                (builtin == Builtin::FrozenSet).then(|| object.len()).transpose()?
            }
            Builtin::ByteArray => None,
            Builtin::Array => return self.open_array(object, place),
            _ => return self.open_other(object, place),
        };
        match (immutable_length, place.hook_call) {
            (Some(..=SHORT_TUPLE), _) if self.children.is_empty() => return Ok(None),
            (None, Some(call)) if place.is_held => self.reuse.watch_container(call, object)?,
            _ => {}
        }
        Ok(Some(match builtin {
            Builtin::ByteArray => (Storage::ByteArray, 0),
            _ => (Storage::Container, 1),
        }))
    }

    fn open_array(
        &mut self,
        object: &Object<'py>,
        place: &mut Place,
    ) -> Result<Option<(Storage, usize)>> {
        let Some(array) = Array::of(object) else { return Ok(None) };
        if array.dtype().has_object() {
            let kind = (!place.is_in_pickle).then(|| Kind::of_array(object));
            return self.split_or_reduce(object, kind, place);
        }
        if self.allow_pickle && !self.has_storable_dtype(array)? {
            return self.reduce(object);
        }
        if let Some(call) = place.hook_call.filter(|_| place.is_held || !array.owns_data()) {
            self.reuse.watch_array(self.py, call, array, self.findings)?;
        }
        Ok(Some((Storage::Array, 0)))
    }

    fn has_storable_dtype(&self, array: Array) -> PyResult<bool> {
        let dtype = array.dtype();
        Ok(raw::plain_dtype(&dtype).is_some()
            || errors::tolerate(self.py, dtypes::from_numpy(&dtype))?.is_some())
    }

    fn open_other(
        &mut self,
        object: &Object<'py>,
        place: &mut Place,
    ) -> Result<Option<(Storage, usize)>> {
        if raw::is_numpy_scalar(object)
            && let Some(array) = raw::scalar_to_array(object)?
            && let Some(array) = Array::of(&array).filter(|array| !array.dtype().has_object())
        {
            let is_stored = !self.allow_pickle || self.has_storable_dtype(array)?;
            return if is_stored { Ok(None) } else { self.reduce(object) };
        }
        let has_kind = !place.is_in_pickle || self.pickler()?.is_array(object)?;
        let kind = has_kind.then(|| self.frame.kinds.of(object));
        self.split_or_reduce(object, kind, place)
    }

    /// With no `kind`, the object is inside a pickle.
    fn split_or_reduce(
        &mut self,
        object: &Object<'py>,
        kind: Option<PyResult<Arc<Kind>>>,
        place: &mut Place,
    ) -> Result<Option<(Storage, usize)>> {
        let Some(kind) = kind else { return self.reduce(object) };
        let is_users = |kind: &Arc<Kind>| kind.splits == Splits::States(Flavor::Registered);
        let has_users_hooks = kind.as_ref().is_ok_and(is_users);
        let error = match kind.and_then(|kind| self.split(object, kind, place)) {
            Ok(opened) => return Ok(Some(opened)),
            Err(error)
                if self.frame.interrupts.has_raised() || errors::is_urgent(self.py, &error) =>
            {
                return Err(error.into());
            }
            Err(error) => error,
        };
        self.children.clear();
        // Pickling the value instead would hide a fault in the user's own hook.
        let is_refused = if has_users_hooks {
            error.is_instance_of::<PackError>(self.py)
        } else {
            may_be_refusal(self.py, &error)
        };
        if !(is_refused && self.allow_pickle) {
            // The encoder will raise this error again, with its path.
            return Ok(None);
        }
        if let Some(Some(other)) = Kind::fallbacks(std::slice::from_ref(object))?.pop()
            && let Some(opened) =
                errors::tolerate(self.py, self.split(object, other.clone(), place))?
        {
            return self.findings.divert(object, other).map(|()| Some(opened));
        }
        self.children.clear();
        self.reduce(object)
    }

    fn split(
        &mut self,
        object: &Object<'py>,
        kind: Arc<Kind>,
        place: &mut Place,
    ) -> PyResult<(Storage, usize)> {
        if let Some(native) = kind.native() {
            let interrupts = &self.frame.interrupts;
            native.split_one(object, &mut Numbers::default(), &mut self.children, interrupts)?;
            self.children.retain(|part| !is_atom(part));
            let levels = 1 + usize::from(native.shape.group.is_some());
            return Ok((Storage::Kind(kind), levels));
        }
        if kind.splits == Splits::States(Flavor::Registered) {
            let call = self.reuse.begin_call(self.py, object, &kind.split)?;
            (place.hook_call, place.is_held) = (Some(call), false);
        }
        for hook in [&kind.split].into_iter().chain(&kind.extras) {
            let result = Kind::apply_to_one(hook, object);
            let copy = result.as_ref().cloned().map_err(|error| error.clone_ref(self.py));
            self.findings.keep(object, hook, copy)?;
            match (kind.splits, result?) {
                (Splits::Arrays, description) => {
                    if let Some(call) = place.hook_call {
                        self.reuse.watch_foreign(call, &description, self.findings)?;
                    }
                    return Ok((Storage::Foreign, 0));
                }
                (Splits::Pieces, _) => {}
                (_, state) => self.children.extend(Some(state).filter(|state| !is_atom(state))),
            }
        }
        let levels = usize::from(matches!(kind.splits, Splits::States(_)));
        Ok((Storage::Kind(kind), levels))
    }

    fn reduce(&mut self, object: &Object<'py>) -> Result<Option<(Storage, usize)>> {
        self.is_plain_tree = false;
        let storage = match self.pickler()?.reduce(object)? {
            Reduced::Global => Storage::Global,
            Reduced::Parts(parts) => {
                self.children.add(parts)?;
                Storage::Pickle
            }
        };
        Ok(Some((storage, 0)))
    }

    fn pickler(&mut self) -> PyResult<&Pickler<'py>> {
        match &mut self.pickler {
            Some(pickler) => Ok(pickler),
            none => Ok(none.insert(Pickler::new(self.py)?)),
        }
    }
}

/// Whether the object is immutable and refers to no other.
#[inline]
fn is_atom(object: &Object) -> bool {
    raw::builtin(object).is_scalar()
}
