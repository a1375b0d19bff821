//! Columns of arrays: their dtypes, their ties, and their places in the data section.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::grow::{self, Grow};
use treepack_format::{ArrayStyle, BlobKind, DtypeField, LARGE_BUFFER, Layout, Library};

use super::Encoder;
use super::classes::Class;
use crate::dtypes::{self, NumPyDtype};
use crate::encode::builder::FrameBuilder;
use crate::encode::job::{Job, Role, Stage};
use crate::encode::state::{ArrayState, StoredDtype, Target};
use crate::errors::{Result, final_refusal, out_of_memory, refusal};
use crate::raw::{self, Array, Builtin, Piece};
use crate::types::Kind;

/// A column being gathered. Its dims are on `sizes` and its data in `pieces`, above the marks.
pub struct Gathering {
    style: ArrayStyle,
    dtype: StoredDtype,
    /// Where it will be written: nothing else is, meanwhile.
    position: usize,
    sizes: usize,
    pieces: usize,
    count: usize,
    /// The items that were met before, and where.
    repeats: Vec<(usize, Target)>,
}

impl Gathering {
    /// Counts one more item, and returns whether it is new. One with no `key` is.
    #[inline]
    pub fn admit<K: Hash + Eq>(
        &mut self,
        ties: &mut Option<HashMap<K, Target>>,
        key: Option<K>,
    ) -> Result<bool> {
        let item = self.count;
        self.count += 1;
        let Some(key) = key else { return Ok(true) };
        let ties = ties.get_or_insert_default();
        ties.try_reserve(1).map_err(out_of_memory)?;
        match ties.entry(key) {
            Entry::Occupied(known) => self.repeats.add((item, *known.get())).map(|()| Ok(false))?,
            Entry::Vacant(room) => {
                room.insert((self.position, item - self.repeats.len()));
                Ok(true)
            }
        }
    }
}

impl<'py> Encoder<'_, 'py> {
    pub fn numpy_arrays(&mut self, job: Job) -> Result {
        let library =
            if job.role == Role::Scalars { Library::NUMPY_SCALAR } else { Library::NUMPY };
        let mut arrays = self.items[job.items()].iter().filter_map(Array::of);
        let Some(first) = arrays.next() else { return Ok(()) };
        let (signature, dtype) = (first.signature(), first.dtype());
        if job.stage == Stage::Fresh && arrays.any(|array| array.signature() != signature) {
            return self.sort(job);
        }
        let Some(dtype) = self.stored_dtype(&dtype)? else {
            return self.open_shared(job);
        };
        let (_, rank, order) = signature;
        let mut column = self.begin_arrays(order.style(library, rank), dtype);
        self.frame.data.pieces.checked_reserve(job.count())?;
        self.sizes.checked_reserve(job.count() * usize::from(rank))?;
        if job.may_repeat() && job.role != Role::Scalars {
            self.arrays
                .ties
                .get_or_insert_default()
                .try_reserve(job.count())
                .map_err(out_of_memory)?;
        }
        for (index, item) in job.items().zip(&self.items[job.items()]) {
            raw::prefetch(&self.items, index + raw::AHEAD);
            self.frame.interrupts.check(2)?;
            // Hooks for the variants before this one have run since the arrays were sorted.
            let Some(array) = Array::of(item).filter(|array| {
                let own = array.signature();
                own == signature
                    || ((own.1, own.2) == (rank, order)
                        && self.arrays.is_stored_as(&array.dtype(), &column.dtype))
            }) else {
                self.culprit = index;
                return Err(final_refusal(
                    self.py,
                    "the array's shape or dtype changed while it was being packed",
                )
                .into());
            };
            let may_repeat = job.role != Role::Scalars
                && job.depth > 0
                && (job.may_repeat() || raw::is_aliased(item));
            if column.admit(&mut self.arrays.ties, may_repeat.then(|| item.as_ptr().addr()))? {
                array.append_shape(&mut self.sizes);
                Piece::push_array(
                    &mut self.frame.data.pieces,
                    array,
                    order,
                    column.dtype.mask.as_ref(),
                );
            }
        }
        let position = self.finish_arrays(&column, job.role == Role::Unrelated)?;
        self.frame.links.add(position)?;
        Ok(())
    }

    /// One array of bytes for each object, straight from the arrays that its kind splits it into.
    pub fn joined_bytes(&mut self, job: Job, kind: &Kind) -> Result {
        if job.count() > 1 {
            return self.sort_by(job, |_, index| Ok(Class::Other(index)));
        }
        let parts = self.split(kind, &kind.split, job.items())?()?;
        let FrameBuilder { writer, data, interrupts, links, .. } = &mut *self.frame;
        let first = data.pieces.len();
        for part in parts.try_iter()? {
            let part = part?;
            let is_bytes = |it: &Array| raw::plain_dtype(&it.dtype()) == Some(Plain::UINT8);
            let part = Array::of(&part).filter(is_bytes).ok_or_else(|| refusal("not bytes"))?;
            data.pieces.checked_reserve(1)?;
            Piece::push_array(&mut data.pieces, part, part.signature().2, None);
            interrupts.check(2)?;
        }
        let size = data.pieces[first..].iter().map(Piece::size).sum();
        let base = writer.reserve(size);
        data.pieces[first..].iter_mut().fold(base, |offset, piece| {
            piece.offset = offset;
            offset + piece.size()
        });
        if size >= LARGE_BUFFER {
            data.buffers.add(base..base + size)?;
        }
        let (style, dtype) =
            (ArrayStyle::plain(Library::NUMPY, 1), DtypeField::Plain(Plain::UINT8));
        Ok(links.add(writer.arrays(
            style,
            dtype,
            base,
            Layout::Stacked { trailing: &[], ends: &[size] },
        ))?)
    }

    #[inline]
    pub fn array_class(&mut self, index: usize) -> Result<Class> {
        let Some(array) = Array::of(&self.items[index]) else {
            return Ok(Class::Of(Builtin::Other));
        };
        let ((_, rank, order), dtype) = (array.signature(), array.dtype());
        let dtype = self.stored_dtype(&dtype)?;
        Ok(dtype.map_or(Class::Of(Builtin::Array), |dtype| Class::Array {
            dtype: dtype.field,
            rank,
            order,
        }))
    }

    /// `None` if the items are not their bytes, but objects or variable strings.
    #[inline]
    pub fn stored_dtype(&mut self, dtype: &NumPyDtype<'py>) -> Result<Option<StoredDtype>> {
        match raw::plain_dtype(dtype) {
            Some(plain) => Ok(Some(plain.into())),
            None if dtype.has_object() => Ok(None),
            None => self.unusual_dtype(dtype).map(Some),
        }
    }

    fn unusual_dtype(&mut self, dtype: &NumPyDtype<'py>) -> Result<StoredDtype> {
        let address = dtype.as_ptr().addr();
        if let Some(known) = self.arrays.dtypes.get_or_insert_default().get(&address) {
            return Ok(known.clone());
        }
        let stored = match dtypes::from_numpy(dtype)? {
            Dtype::Plain(plain) => plain.into(),
            described => {
                let mut description = Vec::new();
                described.describe(&mut description);
                let known = self.arrays.descriptions.get_or_insert_default();
                known.try_reserve(1).map_err(out_of_memory)?;
                match known.entry(description) {
                    Entry::Occupied(known) => known.get().clone(),
                    Entry::Vacant(room) => {
                        let size = room.key().len();
                        self.frame.writer.append(room.key());
                        let position = self.frame.writer.blobs(BlobKind::Bytes, &[size]);
                        let stored = StoredDtype {
                            field: DtypeField::Described { position, size },
                            item_size: described.item_size(),
                            mask: described.value_mask()?.map(Arc::new),
                        };
                        room.insert(stored).clone()
                    }
                }
            }
        };
        self.arrays.held.add(dtype.clone().into_any())?;
        let known = self.arrays.dtypes.get_or_insert_default();
        known.try_reserve(1).map_err(out_of_memory)?;
        known.insert(address, stored.clone());
        self.frame.interrupts.check(64)?;
        Ok(stored)
    }

    #[inline]
    pub fn begin_arrays(&self, style: ArrayStyle, dtype: StoredDtype) -> Gathering {
        let (position, sizes, pieces) =
            (self.frame.writer.position(), self.sizes.len(), self.frame.data.pieces.len());
        Gathering { style, dtype, position, sizes, pieces, count: 0, repeats: Vec::new() }
    }

    #[inline]
    pub fn finish_arrays(&mut self, column: &Gathering, unrelated: bool) -> Result<usize> {
        if column.repeats.len() < column.count {
            self.place_arrays(column, unrelated)?;
        }
        self.sizes.truncate(column.sizes);
        if column.repeats.is_empty() {
            return Ok(column.position);
        }
        let mut tags = grow::filled(0, column.count)?;
        for &(item, _) in &column.repeats {
            tags[item] = 1;
            self.frame.writer.reuse_array(column.style.rank, column.dtype.field);
        }
        let positions = grow::collect(column.repeats.iter().map(|(_, target)| target.0))?;
        let indices = grow::collect(column.repeats.iter().map(|(_, target)| target.1))?;
        let references = self.frame.writer.references(&positions, &indices);
        Ok(if positions.len() == column.count {
            references
        } else {
            self.frame.writer.mixed(&tags, &[column.position, references])
        })
    }

    /// Gives each new array its offset, and writes their column.
    #[inline]
    fn place_arrays(&mut self, column: &Gathering, unrelated: bool) -> Result {
        let (pieces, buffers) =
            (&mut self.frame.data.pieces[column.pieces..], &mut self.frame.data.buffers);
        let (rank, dims_end) = (usize::from(column.style.rank), self.sizes.len());
        self.sizes.checked_reserve(pieces.len())?;
        self.sizes.resize(dims_end + pieces.len(), 0);
        let (dims, places) = self.sizes[column.sizes..].split_at_mut(dims_end - column.sizes);
        let keeps_apart = unrelated && pieces.iter().any(|piece| piece.size() >= LARGE_BUFFER);
        let stackable = rank > 0 && column.style.is_c_order() && !keeps_apart;
        let mut note = |offset: usize, size: usize| {
            if size >= LARGE_BUFFER { buffers.add(offset..offset + size) } else { Ok(()) }
        };
        let (base, layout);
        if let Some(size) =
            stackable.then(|| Layout::stack(dims, rank, column.dtype.item_size, places)).flatten()
        {
            base = self.frame.writer.reserve(size);
            note(base, size)?;
            let mut offset = base;
            for piece in pieces {
                (piece.offset, offset) = (offset, offset + piece.size());
            }
            layout = Layout::Stacked { trailing: &dims[1..rank], ends: places };
        } else {
            base = self.frame.writer.reserve(pieces[0].size());
            for (index, (piece, start)) in pieces.iter_mut().zip(&mut *places).enumerate() {
                piece.offset =
                    if index == 0 { base } else { self.frame.writer.reserve_item(piece.size()) };
                note(piece.offset, piece.size())?;
                *start = piece.offset - base;
            }
            layout = Layout::Placed { dims, starts: places };
        }
        self.frame.writer.arrays(column.style, column.dtype.field, base, layout);
        Ok(())
    }
}

impl ArrayState<'_> {
    /// Whether `dtype`, which has been met before, is stored as `stored` is.
    fn is_stored_as(&self, dtype: &NumPyDtype, stored: &StoredDtype) -> bool {
        let known = || Some(self.dtypes.as_ref()?.get(&dtype.as_ptr().addr())?.field);
        raw::plain_dtype(dtype).map(DtypeField::Plain).or_else(known) == Some(stored.field)
    }
}
