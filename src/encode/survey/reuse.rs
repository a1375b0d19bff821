//! Detects an `encode` hook that overwrites a buffer which an earlier call returned.
//!
//! Results are copied into the frame only after every hook has run. So before each hook call, the
//! earlier results are fingerprinted. If a later result shares memory with an earlier one, the
//! earlier fingerprint is checked.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use treepack_format::Flavor;
use treepack_format::dtype::Plain;
use treepack_format::grow::{self, Grow};

use super::Findings;
use crate::dtypes::NumPyDtype;
use crate::encode::Plan;
use crate::errors::{Result, final_refusal, tolerate};
use crate::libraries::Style;
use crate::options::PackOptions;
use crate::raw::{self, Array, Builtin, Foreign, Object, Piece};
use crate::types::{Kind, Splits};

/// Every call may return the same large constant table, so the bytes rechecked are limited: to
/// `FREE_BYTES`, plus `MULTIPLE` times the bytes fingerprinted, plus `BYTES_PER_CALL` for each
/// call.
const FREE_BYTES: usize = 64 << 20;
const MULTIPLE: usize = 4;
const BYTES_PER_CALL: usize = 256;
/// The cost charged for splitting a value again, besides the bytes of its state.
const BYTES_PER_VALUE: usize = 16 << 10;

enum Watched<'py> {
    /// An array's memory, and its CRC.
    Memory(Piece, u32),
    /// A container, and the items that it had.
    Container(Object<'py>, Vec<Object<'py>>),
    /// Another value, its kind, and the state that it had.
    Value(Object<'py>, Arc<Kind>, Object<'py>),
}

struct Call<'py> {
    object: Object<'py>,
    hook: Py<PyAny>,
    /// The indices in `Reuse::watched` of this call's fingerprinted results.
    watched: Vec<usize>,
    /// What rechecking those results adds to `Reuse::spent`, in bytes.
    size: usize,
}

#[derive(Default)]
pub struct Reuse<'py> {
    calls: Vec<Call<'py>>,
    /// Each watched result, with the index of its call. The first `fingerprinted` have
    /// fingerprints.
    watched: Vec<(usize, Watched<'py>)>,
    fingerprinted: usize,
    /// Maps the start address of each fingerprinted array to a pair: its end address, and the index
    /// of the hook call that returned it. Used to find an earlier result that a new one overlaps.
    extents: BTreeMap<usize, (usize, usize)>,
    /// How many bytes may be rechecked, on top of `FREE_BYTES`.
    allowance: usize,
    /// How many bytes have been rechecked.
    spent: usize,
}

impl<'py> Reuse<'py> {
    /// Fingerprints the results watched since the previous call, and so must be called just before
    /// `hook` runs on `object`. Returns the index of the new call.
    pub fn begin_call(
        &mut self,
        py: Python,
        object: &Object<'py>,
        hook: &Py<PyAny>,
    ) -> Result<usize> {
        for (index, (call, watched)) in self.watched.iter_mut().enumerate().skip(self.fingerprinted)
        {
            let size = match watched {
                Watched::Memory(piece, crc) => {
                    *crc = piece.checksum(py)?;
                    self.extents.insert(piece.extent().start, (piece.extent().end, *call));
                    piece.size()
                }
                Watched::Container(container, items) => {
                    *items = items_of(container)?;
                    container.len()? * size_of::<Object>()
                }
                Watched::Value(..) => {
                    self.calls[*call].size += BYTES_PER_VALUE;
                    0
                }
            };
            self.calls[*call].watched.add(index)?;
            self.calls[*call].size += size;
            self.allowance += MULTIPLE * size;
        }
        (self.fingerprinted, self.allowance) =
            (self.watched.len(), self.allowance + BYTES_PER_CALL);
        let (object, hook) = (object.clone(), hook.clone_ref(py));
        self.calls.add(Call { object, hook, watched: Vec::new(), size: 0 })?;
        Ok(self.calls.len() - 1)
    }

    pub fn watch_container(&mut self, call: usize, container: &Object<'py>) -> Result {
        Ok(self.watched.add((call, Watched::Container(container.clone(), Vec::new())))?)
    }

    /// Watches a value that has a kind. If that kind is a user's hook, which must not run twice,
    /// only the value's attributes are watched.
    pub fn watch_value(
        &mut self,
        call: usize,
        value: &Object<'py>,
        kind: &Arc<Kind>,
        findings: &Findings<'py>,
    ) -> Result {
        let py = value.py();
        if kind.splits == Splits::States(Flavor::Registered) {
            let attributes = value.getattr_opt(intern!(py, "__dict__"))?;
            return attributes.map_or(Ok(()), |dict| self.watch_container(call, &dict));
        }
        let state = findings.result(value, &kind.split);
        let state = state.unwrap_or_else(|| Kind::apply_to_one(&kind.split, value))?;
        Ok(self.watched.add((call, Watched::Value(value.clone(), kind.clone(), state)))?)
    }

    pub fn watch_array(
        &mut self,
        py: Python<'py>,
        call: usize,
        array: Array,
        findings: &mut Findings<'py>,
    ) -> Result {
        let mut pieces = Vec::with_capacity(1);
        Piece::push_array(&mut pieces, array, array.signature().2, None);
        self.watch_memory(py, call, pieces.swap_remove(0), findings)
    }

    /// Watches another library's array. `description` is the result of that library's `describe`.
    pub fn watch_foreign(
        &mut self,
        call: usize,
        description: &Object<'py>,
        findings: &mut Findings<'py>,
    ) -> Result {
        let array = Foreign::new(description)?;
        let style = Style::new(&array.style)?;
        let item_size = match style.dtype.extract::<NumPyDtype>() {
            Ok(dtype) => Some(numpy::PyArrayDescrMethods::itemsize(&dtype)),
            Err(_) => Plain::named(style.dtype.extract()?, false).map(Plain::item_size),
        };
        let Some(item_size) = item_size.filter(|_| style.device.is_none() && !style.is_blank)
        else {
            return Ok(());
        };
        let order = array.order(item_size);
        let piece = Piece::of_foreign(&array, (&style, order), item_size, None);
        self.watch_memory(description.py(), call, piece, findings)
    }

    fn watch_memory(
        &mut self,
        py: Python<'py>,
        call: usize,
        piece: Piece,
        findings: &mut Findings<'py>,
    ) -> Result {
        let extent = piece.extent();
        if let Some((&start, &(end, earlier))) = self.extents.range(..extent.end).next_back()
            && end > extent.start
        {
            self.check_call(py, earlier, findings)?;
            if (start..end) == extent {
                return Ok(());
            }
        }
        if piece.size() > 0 {
            self.watched.add((call, Watched::Memory(piece, 0)))?;
        }
        Ok(())
    }

    /// Rechecks the fingerprints of what hook call number `call` returned. If any has changed, the
    /// call's result in `findings` becomes an error. Does nothing if that would exceed the
    /// allowance.
    pub fn check_call(
        &mut self,
        py: Python<'py>,
        call: usize,
        findings: &mut Findings<'py>,
    ) -> Result {
        let Call { object, hook, watched, size } = &self.calls[call];
        if self.spent + size > FREE_BYTES + self.allowance {
            return Ok(());
        }
        self.spent += size;
        for &index in watched {
            let is_same = match &self.watched[index].1 {
                Watched::Memory(piece, crc) => piece.checksum(py)? == *crc,
                Watched::Container(container, items) => are_same(&items_of(container)?, items),
                Watched::Value(value, kind, state) => {
                    let now = tolerate(py, Kind::apply_to_one(&kind.split, value))?;
                    now.map_or(Ok(false), |now| is_same_state(&now, state, &mut self.spent))?
                }
            };
            if !is_same {
                let cause = "what the encode hook returned for this object was overwritten by a \
                             later call of a hook: return a copy, and not a buffer that is reused";
                return findings.keep(object, hook, Err(final_refusal(object.py(), cause)));
            }
        }
        Ok(())
    }
}

/// A snapshot of a container's items. A `bytearray` gives one item: a copy of its content.
fn items_of<'py>(container: &Object<'py>) -> Result<Vec<Object<'py>>> {
    Ok(match raw::builtin(container) {
        Builtin::Dict => grow::collect(raw::entries(container)?.flat_map(<[_; 2]>::from))?,
        Builtin::ByteArray => vec![container.py().get_type::<PyBytes>().call1((container,))?],
        _ => grow::try_collect(
            container.try_iter()?.map(|item| Ok::<_, crate::errors::BoxedError>(item?)),
        )?,
    })
}

/// Compares two states. Parts that are different objects are packed and compared as bytes, whose
/// sizes are added to `spent`.
fn is_same_state(now: &Object, before: &Object, spent: &mut usize) -> Result<bool> {
    if now.is(before) {
        return Ok(true);
    }
    raw::check_stack()?;
    let builtin = raw::builtin(now);
    if builtin == raw::builtin(before)
        && matches!(builtin, Builtin::Tuple | Builtin::List | Builtin::Dict)
    {
        let (now, before) = (items_of(now)?, items_of(before)?);
        *spent += size_of_val(&now[..]);
        for (now, before) in now.iter().zip(&before) {
            if !is_same_state(now, before, spent)? {
                return Ok(false);
            }
        }
        return Ok(now.len() == before.len());
    }
    let options = || PackOptions { allow_pickle: true, ..PackOptions::default() };
    let pack = |part| tolerate(now.py(), Plan::pack(part, options()));
    // If a part does not pack, the encoder will report that.
    let (Some(now), Some(before)) = (pack(now)?, pack(before)?) else { return Ok(true) };
    *spent += now.len()?;
    Ok(now.eq(before)?)
}

fn are_same(now: &[Object], before: &[Object]) -> bool {
    let is_same = |(now, before): (&Object, &Object)| {
        now.is(before)
            || (now.cast_exact::<PyBytes>().ok().zip(before.cast_exact::<PyBytes>().ok()))
                .is_some_and(|(now, before)| now.as_bytes() == before.as_bytes())
    };
    now.len() == before.len() && now.iter().zip(before).all(is_same)
}
