//! Encoding columns of NumPy arrays, and their dtypes. The format crate's [`ArrayColumn`]
//! deduplicates the arrays and assigns their offsets.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::grow::Grow;
use treepack_format::{ArrayColumn, ArrayLayout, ArrayStyle, DtypeField, Library};

use super::Encoder;
use super::classes::Class;
use crate::dtypes::{self, NumPyDtype};
use crate::encode::builder::FrameBuilder;
use crate::encode::job::{Job, Role, Stage};
use crate::encode::state::{ArrayState, StoredDtype};
use crate::errors::{Result, final_refusal, out_of_memory, refusal};
use crate::raw::{self, Array, Builtin, Piece};
use crate::types::Kind;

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
        let style = order.style(library, rank);
        let mut column = ArrayColumn::new(&self.frame.writer, style, dtype.field, dtype.item_size);
        let first_piece = self.frame.data.pieces.len();
        self.frame.data.pieces.checked_reserve(job.count())?;
        self.sizes.checked_reserve(job.count() * usize::from(rank))?;
        if job.may_repeat() && job.role != Role::Scalars {
            self.frame.seen_arrays.reserve(job.count())?;
        }
        for (index, item) in job.items().zip(&self.items[job.items()]) {
            raw::prefetch(&self.items, index + raw::AHEAD);
            self.frame.interrupts.check(2)?;
            // Check the array again: hooks of other objects may have changed it since the column
            // was sorted.
            let Some(array) = Array::of(item).filter(|array| {
                let own = array.signature();
                own == signature
                    || ((own.1, own.2) == (rank, order)
                        && self.arrays.is_stored_as(&array.dtype(), &dtype))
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
            if column.add(&mut self.frame.seen_arrays, may_repeat.then(|| item.as_ptr().addr()))? {
                array.append_shape(&mut self.sizes);
                Piece::push_array(&mut self.frame.data.pieces, array, order, dtype.mask.as_ref());
            }
        }
        let position = self.finish_arrays(&column, first_piece, job)?;
        self.links.add(position)?;
        Ok(())
    }

    /// Stores each object as one `uint8` array: the concatenation of the arrays that its kind
    /// splits it into.
    pub fn joined_bytes(&mut self, job: Job, kind: &Kind) -> Result {
        if job.count() > 1 {
            return self.sort_by(job, |_, index| Ok(Class::Other(index)));
        }
        let parts = self.split(&kind.split, job.items())?()?;
        let FrameBuilder { writer, data, interrupts, .. } = &mut *self.frame;
        let first = data.pieces.len();
        for part in parts.try_iter()? {
            let part = part?;
            let is_bytes = |array: &Array| raw::plain_dtype(&array.dtype()) == Some(Plain::UINT8);
            let part = Array::of(&part).filter(is_bytes).ok_or_else(|| refusal("not bytes"))?;
            data.pieces.checked_reserve(1)?;
            Piece::push_array(&mut data.pieces, part, part.signature().2, None);
            interrupts.check(2)?;
        }
        let size = data.pieces[first..].iter().map(Piece::size).sum();
        let base = writer.place_adjacent(&mut data.pieces[first..], size);
        let (style, dtype) =
            (ArrayStyle::plain(Library::NUMPY, 1), DtypeField::Plain(Plain::UINT8));
        Ok(self.links.add(writer.arrays(
            style,
            dtype,
            base,
            ArrayLayout::Stacked { trailing: &[], ends: &[size] },
        ))?)
    }

    /// The class of the array at `index`. Arrays of one class can share a column.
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

    /// How `dtype` is stored. Returns `None` if its items are pointers, as with objects and
    /// variable-length strings.
    #[inline]
    pub fn stored_dtype(&mut self, dtype: &NumPyDtype<'py>) -> Result<Option<StoredDtype>> {
        match raw::plain_dtype(dtype) {
            Some(plain) => Ok(Some(plain.into())),
            None if dtype.has_object() => Ok(None),
            None => self.unusual_dtype(dtype).map(Some),
        }
    }

    /// Converts a dtype that has no fast path, and writes its description the first time it is
    /// seen.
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
                    Entry::Vacant(entry) => {
                        let stored = StoredDtype {
                            field: self.frame.writer.dtype_description(entry.key()),
                            item_size: described.item_size(),
                            mask: described.value_mask()?.map(Arc::new),
                        };
                        entry.insert(stored).clone()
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

    /// Writes `column`, whose arrays are the pieces from `first_piece` on. Their shapes are on top
    /// of `self.sizes`.
    #[inline]
    pub fn finish_arrays(
        &mut self,
        column: &ArrayColumn,
        first_piece: usize,
        job: Job,
    ) -> Result<usize> {
        let FrameBuilder { writer, data, .. } = &mut *self.frame;
        let align_large = job.role == Role::Unrelated;
        Ok(column.finish(writer, &mut data.pieces[first_piece..], &mut self.sizes, align_large)?)
    }
}

impl ArrayState<'_> {
    /// Whether `dtype` is stored in the same way as `stored`. A dtype that has not been seen does
    /// not match, unless it is plain.
    fn is_stored_as(&self, dtype: &NumPyDtype, stored: &StoredDtype) -> bool {
        let known = || Some(self.dtypes.as_ref()?.get(&dtype.as_ptr().addr())?.field);
        raw::plain_dtype(dtype).map(DtypeField::Plain).or_else(known) == Some(stored.field)
    }
}
