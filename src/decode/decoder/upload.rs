//! Sending arrays to a device: one walk finds and checks them all, and one call uploads them.

use pyo3::prelude::*;
use pyo3::types::PyList;
use treepack_format::cost::Budget;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::grow::{self, Grow};
use treepack_format::{ArrayStyle, Arrays, Column, Form, Span, Visit, Visitor, Walk};

use super::arrays::{foreign_dtype, moves};
use super::{Decoder, locate};
use crate::callbacks;
use crate::decode::built::Built;
use crate::decode::reading::Reading;
use crate::errors::{BoxedError, Result, UnpackError, out_of_memory};
use crate::raw::{self, ArrayType, Object, Order};
use crate::{dtypes, libraries};

impl Decoder<'_, '_> {
    /// Uploads the arrays under `roots` that go to a device, and puts them in `uploaded`.
    pub fn upload(&mut self, roots: &[Span], walk: &mut Walk, mut budget: Budget) -> PyResult<()> {
        let py = self.py;
        let mut finder = ArrayFinder {
            frame: self.frame,
            wanted: self.options.arrays.as_ref(),
            batches: PyList::empty(py),
            spans: Vec::new(),
            seen: Built::default(),
        };
        walk.run(&self.reader, roots, &mut budget, &mut finder)
            .map_err(|error| locate(py, self.frame, walk, 0, error.into()))?;
        let source = Bound::new(py, self.frame.source().clone_ref(py))?.into_any();
        let results = callbacks::upload(
            &finder.batches,
            &self.options.device,
            &self.options.stream,
            Some(source),
        )?;
        for (span, arrays) in finder.spans.into_iter().zip(results) {
            let arrays = arrays.cast::<PyList>().ok().map(grow::collect::<Object>);
            match arrays.transpose().map_err(out_of_memory)? {
                Some(mut arrays) if arrays.len() == span.count() => {
                    self.uploaded.merge(span, &mut arrays).map_err(out_of_memory)?;
                }
                Some(_) => return Err(UnpackError::new_err("the upload lost arrays")),
                None => {}
            }
        }
        Ok(())
    }
}

struct ArrayFinder<'a, 'py> {
    frame: &'a Reading,
    /// The library that `arrays=` names.
    wanted: Option<&'a Object<'py>>,
    batches: Bound<'py, PyList>,
    spans: Vec<Span>,
    seen: Built<()>,
}

impl ArrayFinder<'_, '_> {
    fn add(&mut self, arrays: &Arrays, visit: Visit, budget: &mut Budget) -> Result {
        let (py, reader, mut style) = (self.batches.py(), self.frame.reader(), arrays.style);
        let (span, dtype) = (visit.span, arrays.dtype(&reader)?);
        if let Some(wanted) = self.wanted.filter(|_| !visit.in_custom) {
            let Some(conversion) = libraries::conversion(wanted, &foreign_dtype(py, &dtype)?)?
            else {
                return Ok(());
            };
            style.flags &=
                if conversion.library == style.library { !0 } else { !ArrayStyle::MARKS };
            style.library = conversion.library;
        }
        let (mut dims, mut starts, mut end) = (Vec::new(), Vec::new(), 0);
        let (rank, mut are_adjacent) = (usize::from(style.rank), true);
        arrays.try_for_each(&reader, span.items(), dtype.item_size(), |shape, bytes| {
            are_adjacent &= starts.is_empty() || bytes.start == end;
            starts.add(bytes.start)?;
            end = end.max(bytes.end);
            dims.checked_reserve(rank)?;
            dims.extend(shape.iter().copied());
            Ok::<_, BoxedError>(())
        })?;
        let are_rows = are_adjacent
            && style.is_c_order()
            && rank > 0
            && starts.len() > 1
            && dims.chunks_exact(rank).all(|shape| shape[1..].iter().eq(&dims[1..rank]));
        let trailing = are_rows.then(|| tuple_of(py, &dims[1..rank])).transpose()?;
        let dims = grow::try_collect((0..starts.len()).map(|item| match &dims[item * rank..] {
            shape if are_rows => Ok(raw::new_int(py, shape[0] as i64, false)?),
            shape => tuple_of(py, &shape[..rank]),
        }))?;
        let dims = raw::new_list(py, &mut dims.into_iter(), starts.len())?;
        let first = starts.iter().copied().min().unwrap_or(end);
        for start in &mut starts {
            *start -= first;
        }
        let starts = raw::new_list(py, &mut ints(py, &starts)?.into_iter(), starts.len())?;
        budget.charge(end - first)?;
        let bytes = reader.data(first..end)?;
        let of_bytes = ArrayType::new(dtypes::to_numpy(py, &Dtype::Plain(Plain::UINT8))?, Order::C);
        let data = match self.frame.holder(bytes, false) {
            Some(holder) => of_bytes.view(holder, bytes, &[bytes.len()], false)?,
            None => of_bytes.copy(bytes, &[bytes.len()], false)?,
        };
        let dtype = match libraries::wrapper(py, style.library)? {
            Some(_) => foreign_dtype(py, &dtype)?,
            None => dtypes::to_numpy(py, &dtype)?.into_any(),
        };
        let (flags, device) = (style.flags & ArrayStyle::MARKS, style.device.map_or(-1, i64::from));
        let axes: Vec<_> = match Order::stored(style) {
            Order::C => (0..rank).collect(),
            Order::Fortran => (0..rank).rev().collect(),
            Order::Permuted(axes) => axes.order(rank).collect(),
        };
        let axes = tuple_of(py, &axes)?;
        self.spans.add(span)?;
        Ok(self.batches.append((
            data,
            dtype,
            style.library.0,
            flags,
            device,
            axes,
            starts,
            dims,
            trailing,
        ))?)
    }
}

fn tuple_of<'py>(py: Python<'py>, sizes: &[usize]) -> Result<Object<'py>> {
    Ok(raw::new_tuple(py, &mut ints(py, sizes)?.into_iter(), sizes.len())?)
}

fn ints<'py>(py: Python<'py>, sizes: &[usize]) -> Result<Vec<Object<'py>>> {
    grow::try_collect(sizes.iter().map(|&size| Ok(raw::new_int(py, size as i64, false)?)))
}

impl Visitor for ArrayFinder<'_, '_> {
    type Error = BoxedError;

    fn leaf(&mut self, column: &Column, visit: Visit, budget: &mut Budget) -> Result {
        if let Form::Arrays(arrays) = &column.form
            && moves(arrays.style, visit)
            && !self.seen.append_to(visit.span, &mut Vec::new())
        {
            self.seen.merge(visit.span, &mut vec![(); visit.span.count()])?;
            self.add(arrays, visit, budget)?;
        }
        Ok(())
    }

    fn revisit(&mut self, target: Visit, budget: &mut Budget) -> Result {
        self.leaf(&self.frame.reader().column(target.span)?, target, budget)
    }
}
