//! Noticing an `encode` hook that overwrites what it returned before.
//!
//! A hook's result is read only once every hook has run. So before the next hook runs, the results
//! so far are fingerprinted, and when a later result shares memory with one, that one is compared.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use treepack_format::dtype::Plain;
use treepack_format::grow::{self, Grow};

use super::Findings;
use crate::dtypes::NumPyDtype;
use crate::errors::{Done, final_refusal};
use crate::libraries::Style;
use crate::raw::{self, Array, Builtin, Foreign, Object, Piece};

/// Every call may return one large table that never changes, so the comparing is bounded: by this
/// many bytes, a multiple of what was fingerprinted, and a little for each call.
const FREE_BYTES: usize = 64 << 20;
const MULTIPLE: usize = 4;
const BYTES_PER_CALL: usize = 256;

enum Watched<'py> {
    /// With its CRC.
    Memory(Piece, u32),
    /// With its items.
    Container(Object<'py>, Vec<Object<'py>>),
}

struct Call<'py> {
    object: Object<'py>,
    hook: Py<PyAny>,
    /// Its indices in `watched`, of those that have a fingerprint.
    watched: Vec<usize>,
    size: usize,
}

#[derive(Default)]
pub struct Reuse<'py> {
    calls: Vec<Call<'py>>,
    /// Each with its call. The first `fingerprinted` have their fingerprint.
    watched: Vec<(usize, Watched<'py>)>,
    fingerprinted: usize,
    /// By its start, the end and the call of each fingerprinted run of memory.
    extents: BTreeMap<usize, (usize, usize)>,
    allowance: usize,
    spent: usize,
}

impl<'py> Reuse<'py> {
    /// To be called just before the hook. Returns the number of the call.
    pub fn begin_call(
        &mut self,
        py: Python,
        object: &Object<'py>,
        hook: &Py<PyAny>,
    ) -> Done<usize> {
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

    pub fn watch_container(&mut self, call: usize, container: &Object<'py>) -> Done {
        Ok(self.watched.add((call, Watched::Container(container.clone(), Vec::new())))?)
    }

    pub fn watch_array(
        &mut self,
        py: Python<'py>,
        call: usize,
        array: Array,
        findings: &mut Findings<'py>,
    ) -> Done {
        let mut pieces = Vec::with_capacity(1);
        Piece::push_array(&mut pieces, array, array.signature().2, None);
        self.watch_memory(py, call, pieces.swap_remove(0), findings)
    }

    /// `description` is what an array's library says of it.
    pub fn watch_foreign(
        &mut self,
        call: usize,
        description: &Object<'py>,
        findings: &mut Findings<'py>,
    ) -> Done {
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
        let piece = Piece::of_foreign(array, (&style, order), item_size, None);
        self.watch_memory(description.py(), call, piece, findings)
    }

    fn watch_memory(
        &mut self,
        py: Python<'py>,
        call: usize,
        piece: Piece,
        findings: &mut Findings<'py>,
    ) -> Done {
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

    /// If what that call returned has changed since, its result becomes an error.
    pub fn check_call(
        &mut self,
        py: Python<'py>,
        call: usize,
        findings: &mut Findings<'py>,
    ) -> Done {
        let Call { object, hook, watched, size } = &self.calls[call];
        if self.spent + size > FREE_BYTES + self.allowance {
            return Ok(());
        }
        self.spent += size;
        for &index in watched {
            let is_same = match &self.watched[index].1 {
                Watched::Memory(piece, crc) => piece.checksum(py)? == *crc,
                Watched::Container(container, items) => are_same(&items_of(container)?, items),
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

/// Of a `bytearray`, its content as one item.
fn items_of<'py>(container: &Object<'py>) -> Done<Vec<Object<'py>>> {
    Ok(match raw::builtin(container) {
        Builtin::Dict => grow::collect(raw::entries(container)?.flat_map(<[_; 2]>::from))?,
        Builtin::ByteArray => vec![container.py().get_type::<PyBytes>().call1((container,))?],
        _ => grow::try_collect(
            container.try_iter()?.map(|item| Ok::<_, crate::errors::Fault>(item?)),
        )?,
    })
}

fn are_same(now: &[Object], before: &[Object]) -> bool {
    let is_same = |(now, before): (&Object, &Object)| {
        now.is(before)
            || (now.cast_exact::<PyBytes>().ok().zip(before.cast_exact::<PyBytes>().ok()))
                .is_some_and(|(now, before)| now.as_bytes() == before.as_bytes())
    };
    now.len() == before.len() && now.iter().zip(before).all(is_same)
}
