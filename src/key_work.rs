//! The work of putting keys into a dict or a set, which counts against `max_size` as memory does.
//!
//! Python hashes tuples and long ints anew each time, with no salt, so a small frame could ask for
//! hours of hashing or of comparing keys that collide. The writer and the reader count alike. A
//! unit is a few nanoseconds.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice, PyString, PyTuple};
use treepack_format::Flavor;
use treepack_format::cost::Budget;
use treepack_format::grow::Grow;

use crate::callbacks;
use crate::errors::{out_of_memory, refusal, tolerate, unreadable};
use crate::raw::{self, Builtin, Object};
use crate::runtime::Interrupts;
use crate::types::{Kind, Splits};

/// A key, or a member or field of one.
const PART: usize = 2;
/// Python code may hash or compare an object of a class that the core does not know.
const OBJECT: usize = 32;
/// A key is weighed no further than this: a dataclass that hashes by its own rule can hold itself.
const HEAVIEST: usize = 1 << 28;
/// No frame is lengthened to pay for more than this in one container.
const MOST_WRITTEN: usize = 1 << 36;

#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// Strings and frozensets remember their hash.
    Hash,
    Compare,
}

/// Charges for `times` containers of these `keys`, before they are built.
#[inline]
pub fn charge(
    keys: &[Object],
    times: usize,
    budget: &mut Budget,
    interrupts: &Interrupts,
) -> PyResult<()> {
    if keys.iter().all(is_simple) {
        return Ok(());
    }
    // A key's own `__hash__` may run.
    interrupts.resume_collector();
    let work = Scale::default().work(keys, budget.left() / times, interrupts)?;
    budget.charge(work.saturating_mul(times)).map_err(unreadable)
}

/// What [`charge`] will take for one container of these `keys`.
#[inline]
pub fn of(keys: &[Object], interrupts: &Interrupts) -> PyResult<usize> {
    if keys.iter().all(is_simple) {
        return Ok(0);
    }
    match Scale::default().work(keys, MOST_WRITTEN, interrupts)? {
        work @ ..=MOST_WRITTEN => Ok(work),
        _ => Err(refusal("these keys would take too long to hash and compare: store a list")),
    }
}

/// Whether the text of `key` is short enough to make for a message.
pub fn is_brief(key: &Object) -> PyResult<bool> {
    let weight = tolerate(key.py(), Scale::default().weigh(key, Use::Compare, 1 << 12))?;
    Ok(weight.is_some_and(|weight| weight <= 1 << 12) && tolerate(key.py(), key.hash())?.is_some())
}

/// Whether it hashes at once or with a salt, and few others of its kind can share its hash.
#[inline]
fn is_simple(key: &Object) -> bool {
    match raw::builtin(key) {
        Builtin::Str | Builtin::Bytes | Builtin::Float | Builtin::Bool | Builtin::None => true,
        Builtin::Int => raw::int_value(key).is_some_and(|value| value.unsigned_abs() >> 64 == 0),
        _ => false,
    }
}

/// The keys met so far that have one hash.
struct Collided {
    first: usize,
    count: usize,
    heaviest: usize,
}

#[derive(Default)]
struct Scale<'py> {
    pending: Vec<Object<'py>>,
    /// By the address of a class: the fields that its hash may read.
    fields: HashMap<usize, Vec<Bound<'py, PyString>>>,
}

impl<'py> Scale<'py> {
    /// Stops as soon as the result is over `limit`.
    #[inline(never)]
    fn work(
        &mut self,
        keys: &[Object<'py>],
        limit: usize,
        interrupts: &Interrupts,
    ) -> PyResult<usize> {
        let (mut work, mut hashes) = (0_usize, HashMap::default());
        hashes.try_reserve(keys.len()).map_err(out_of_memory)?;
        for (index, key) in keys.iter().enumerate().filter(|(_, key)| !is_simple(key)) {
            interrupts.check(1)?;
            work = work.saturating_add(self.weigh(key, Use::Hash, limit - work)?);
            if work > limit {
                break;
            }
            // Building the container is what reports a key with no hash.
            let Some(hash) = tolerate(key.py(), key.hash())? else { continue };
            let same =
                hashes.entry(hash).or_insert(Collided { first: index, count: 0, heaviest: 0 });
            if same.count == 1 {
                same.heaviest = self.weigh(&keys[same.first], Use::Compare, limit)?;
            }
            if same.count > 0 {
                let weight = same.heaviest.max(self.weigh(key, Use::Compare, limit)?);
                // Comparing frozensets, or a long int with a `Decimal`, can take quadratic time.
                let comparison = weight.saturating_mul(1 + weight / 64);
                work = work.saturating_add(comparison.saturating_mul(same.count));
                same.heaviest = weight;
            }
            same.count += 1;
            if work > limit {
                break;
            }
        }
        Ok(work)
    }

    /// The size of what Python looks at in `key`, or `usize::MAX` once that is over `limit`.
    fn weigh(&mut self, key: &Object<'py>, purpose: Use, limit: usize) -> PyResult<usize> {
        let mut weight = PART;
        self.pending.clear();
        self.pending.push(key.clone());
        while let Some(part) = self.pending.pop() {
            weight += self.open(&part, purpose)?;
            if weight > limit.min(HEAVIEST) {
                return Ok(usize::MAX);
            }
        }
        Ok(weight)
    }

    /// Leaves the parts of `object` pending, and returns its weight without them.
    fn open(&mut self, object: &Object<'py>, purpose: Use) -> PyResult<usize> {
        let (py, before) = (object.py(), self.pending.len());
        let members = match raw::builtin(object) {
            Builtin::FrozenSet | Builtin::Dict | Builtin::List | Builtin::Tuple => object.len()?,
            _ => object.cast::<PyTuple>().map_or(0, PyTupleMethods::len),
        };
        self.pending.checked_reserve(members).map_err(out_of_memory)?;
        let own = match raw::builtin(object) {
            Builtin::Str | Builtin::Bytes if purpose == Use::Compare => object.len()? / 16,
            Builtin::FrozenSet if purpose == Use::Compare => {
                object.try_iter()?.try_for_each(|member| member.map(|it| self.pending.push(it)))?;
                1
            }
            // A view gives the fields of an unknown class in its place, and compares them.
            Builtin::Dict => {
                self.pending.extend(raw::entries(object)?.map(|(_, value)| value));
                1
            }
            Builtin::List => {
                self.pending.extend(object.cast::<PyList>()?.iter());
                1
            }
            Builtin::Int if raw::int_value(object).is_none() => {
                object.call_method0(intern!(py, "bit_length"))?.extract::<usize>()? / 32
            }
            Builtin::Tuple | Builtin::Other if object.is_instance_of::<PyTuple>() => {
                self.pending.extend(object.cast::<PyTuple>()?.iter());
                1
            }
            Builtin::Other if object.is_exact_instance_of::<PySlice>() => {
                for name in ["start", "stop", "step"] {
                    self.pending.push(object.getattr(name)?);
                }
                OBJECT
            }
            Builtin::Other => {
                let class = object.get_type().into_any();
                let names = match self.fields.entry(class.as_ptr() as usize) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(room) => {
                        room.insert(tolerate(py, hashed_fields(&class))?.unwrap_or_default())
                    }
                };
                for name in &*names {
                    self.pending.extend(tolerate(py, object.getattr(name))?);
                }
                OBJECT
            }
            _ => 0,
        };
        Ok(own + PART * (self.pending.len() - before))
    }
}

/// The field names of a dataclass that is stored by value. Any other class answers for its own hash.
fn hashed_fields<'py>(class: &Object<'py>) -> PyResult<Vec<Bound<'py, PyString>>> {
    let (py, kind) = (class.py(), Kind::of_class(class)?.0);
    let by_identity = class.getattr("__hash__")?.is(py.get_type::<PyAny>().getattr("__hash__")?);
    if by_identity || kind.shared || kind.splits != Splits::States(Flavor::Dataclass) {
        return Ok(Vec::new());
    }
    callbacks::field_names(class)
}
