//! Estimates the work of inserting keys into a dict or a set, which counts against `max_size` as
//! memory does.
//!
//! Python neither caches nor randomizes the hashes of tuples and long ints. So a small frame could
//! ask for hours of hashing, or of comparing keys that collide. The writer and the reader compute
//! the same estimate, so whatever is written can be read. One unit is a few nanoseconds.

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

/// The work for a key, and for each item or field inside it.
const PER_ITEM: usize = 2;
/// The extra work for an instance of any other class, whose hash may be Python code.
const PER_OBJECT: usize = 32;
/// Measuring a key stops here. It could go on for ever, since a dataclass with its own `__hash__`
/// can contain itself.
const MAX_KEY_WORK: usize = 1 << 28;
/// The writer pads a frame until the default `max_size` covers this work. It refuses a container
/// that needs more than this.
const MAX_CONTAINER_WORK: usize = 1 << 36;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    /// Strings and frozensets cache their hash, so their size does not count for hashing.
    Hash,
    Compare,
}

/// Charges the `budget` for building `times` containers that each have these `keys`.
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
    // A key's `__hash__` may be Python code, which must not see the collector paused.
    interrupts.resume_collector();
    let work = Estimator::default().work(keys, budget.left() / times, interrupts)?;
    budget.charge(work.saturating_mul(times)).map_err(unreadable)
}

/// For the writer: what [`charge`] will take for one container of these `keys`.
#[inline]
pub fn of(keys: &[Object], interrupts: &Interrupts) -> PyResult<usize> {
    if keys.iter().all(is_simple) {
        return Ok(0);
    }
    match Estimator::default().work(keys, MAX_CONTAINER_WORK, interrupts)? {
        work @ ..=MAX_CONTAINER_WORK => Ok(work),
        _ => Err(refusal("these keys would take too long to hash and compare: store a list")),
    }
}

/// Whether `key` is small enough for its `repr` to be computed for an error message.
pub fn is_brief(key: &Object) -> PyResult<bool> {
    let size = tolerate(key.py(), Estimator::default().measure(key, Operation::Compare, 1 << 12))?;
    Ok(size.is_some_and(|size| size <= 1 << 12) && tolerate(key.py(), key.hash())?.is_some())
}

/// Whether `key` needs no estimate: its hash is randomized, or it is a small number, which hashes
/// in constant time and can collide with few others.
#[inline]
fn is_simple(key: &Object) -> bool {
    match raw::builtin(key) {
        Builtin::Str | Builtin::Bytes | Builtin::Float | Builtin::Bool | Builtin::None => true,
        Builtin::Int => raw::int_value(key).is_some_and(|value| value.unsigned_abs() >> 64 == 0),
        _ => false,
    }
}

/// The keys seen so far that have the same hash.
struct Collisions {
    /// The index of the first key.
    first: usize,
    count: usize,
    /// The most work that comparing one of them takes. It is not computed for a key on its own.
    max_work: usize,
}

#[derive(Default)]
struct Estimator<'py> {
    /// The items of the current key that have yet to be measured.
    pending: Vec<Object<'py>>,
    /// By the address of a class: the fields that its `__hash__` may read.
    fields: HashMap<usize, Vec<Bound<'py, PyString>>>,
}

impl<'py> Estimator<'py> {
    /// The work of inserting all the `keys`. It stops counting once the result exceeds `limit`.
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
            work = work.saturating_add(self.measure(key, Operation::Hash, limit - work)?);
            if work > limit {
                break;
            }
            // An unhashable key is reported later, when the container is built.
            let Some(hash) = tolerate(key.py(), key.hash())? else { continue };
            let same =
                hashes.entry(hash).or_insert(Collisions { first: index, count: 0, max_work: 0 });
            if same.count == 1 {
                same.max_work = self.measure(&keys[same.first], Operation::Compare, limit)?;
            }
            if same.count > 0 {
                let size = same.max_work.max(self.measure(key, Operation::Compare, limit)?);
                // Comparing frozensets, or a long int with a `Decimal`, can take quadratic time.
                let comparison = size.saturating_mul(1 + size / 64);
                work = work.saturating_add(comparison.saturating_mul(same.count));
                same.max_work = size;
            }
            same.count += 1;
            if work > limit {
                break;
            }
        }
        Ok(work)
    }

    /// The work of hashing or comparing `key` once, or `usize::MAX` if that exceeds `limit`.
    fn measure(
        &mut self,
        key: &Object<'py>,
        operation: Operation,
        limit: usize,
    ) -> PyResult<usize> {
        let mut size = PER_ITEM;
        self.pending.clear();
        self.pending.push(key.clone());
        while let Some(part) = self.pending.pop() {
            size += self.expand(&part, operation)?;
            if size > limit.min(MAX_KEY_WORK) {
                return Ok(usize::MAX);
            }
        }
        Ok(size)
    }

    /// Adds the items of `object` to `pending`, and returns the work for `object` itself.
    fn expand(&mut self, object: &Object<'py>, operation: Operation) -> PyResult<usize> {
        let (py, before) = (object.py(), self.pending.len());
        let members = match raw::builtin(object) {
            Builtin::FrozenSet | Builtin::Dict | Builtin::List | Builtin::Tuple => object.len()?,
            _ => object.cast::<PyTuple>().map_or(0, PyTupleMethods::len),
        };
        self.pending.checked_reserve(members).map_err(out_of_memory)?;
        let own = match raw::builtin(object) {
            Builtin::Str | Builtin::Bytes if operation == Operation::Compare => object.len()? / 16,
            Builtin::FrozenSet if operation == Operation::Compare => {
                object
                    .try_iter()?
                    .try_for_each(|member| member.map(|member| self.pending.push(member)))?;
                1
            }
            // A dict or a list can be inside a key: a view gives a dict of the fields in place of
            // a record that it cannot build.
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
                PER_OBJECT
            }
            Builtin::Other => {
                let class = object.get_type().into_any();
                let names = match self.fields.entry(class.as_ptr() as usize) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(entry) => {
                        entry.insert(tolerate(py, hashed_fields(&class))?.unwrap_or_default())
                    }
                };
                for name in &*names {
                    self.pending.extend(tolerate(py, object.getattr(name))?);
                }
                PER_OBJECT
            }
            _ => 0,
        };
        Ok(own + PER_ITEM * (self.pending.len() - before))
    }
}

/// The field names of a dataclass that hashes by value. For any other class there are none, and
/// the cost of its `__hash__` is up to its author.
fn hashed_fields<'py>(class: &Object<'py>) -> PyResult<Vec<Bound<'py, PyString>>> {
    let (py, kind) = (class.py(), Kind::of_class(class)?.0);
    let by_identity = class.getattr("__hash__")?.is(py.get_type::<PyAny>().getattr("__hash__")?);
    if by_identity || kind.shared || kind.splits != Splits::States(Flavor::Dataclass) {
        return Ok(Vec::new());
    }
    callbacks::field_names(class)
}
