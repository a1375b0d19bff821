//! Arrays, tensors and NumPy scalars on the host.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use treepack_format::cost::Budget;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::{ArrayStyle, Arrays, Column, Error, Form, LARGE_BUFFER, Library, Visit};

use super::decoder::{Decoder, changed};
use super::upload::moves;
use crate::dtypes;
use crate::errors::{Done, Fault};
use crate::raw::{self, ArrayType, Object};

/// How the items of one column become NumPy arrays.
pub struct Making<'py> {
    pub array_type: ArrayType<'py>,
    pub item_size: usize,
    copy: bool,
    writable: bool,
}

impl<'py> Decoder<'_, 'py> {
    #[inline]
    pub fn arrays(
        &mut self,
        column: &Column,
        arrays: &Arrays,
        visit: Visit,
        budget: &mut Budget,
    ) -> Done {
        let remembers = self.frame.header.references;
        if (remembers || self.options.device.is_some()) && self.known(column, visit) {
            return Ok(());
        }
        let (reader, start) = (self.reader, self.values.len());
        let dtype = arrays.dtype(&reader)?;
        let making = self.making(column, arrays.style, &dtype)?;
        arrays.try_for_each(&reader, visit.span.items(), making.item_size, |shape, bytes| {
            let array = self.array(&making, shape, bytes, budget)?;
            self.values.push(array);
            Ok::<_, Fault>(self.pulse.tick(4)?)
        })?;
        match (arrays.style.library, dtype) {
            (Library::NumPyScalar, _) => {
                let no_index = PyTuple::empty(self.py);
                for value in &mut self.values[start..] {
                    *value = value.get_item(&no_index)?;
                    self.pulse.tick(4)?;
                }
            }
            (Library::Torch, Dtype::Plain(plain)) if !self.options.viewing => {
                self.tensors(start, plain, arrays.style)?;
                if self.values.len() - start != visit.span.count() {
                    return Err(changed(column).into());
                }
            }
            _ => {}
        }
        if remembers {
            self.built.merge(visit.span, &mut self.values[start..])?;
        }
        Ok(())
    }

    /// A view of `bytes`, if that is all there is to do.
    #[inline]
    pub fn plain_view(
        &self,
        dtype: Plain,
        shape: &[usize],
        bytes: &[u8],
    ) -> PyResult<Option<Object<'py>>> {
        let (frame, options) = (self.frame, self.options);
        let is_plain = !frame.header.references && !options.copy && options.device.is_none();
        let dtype = raw::numpy_dtype(self.py, dtype).filter(|_| is_plain);
        let array_type = dtype
            .map(|dtype| ArrayType::new(dtype.clone(), false))
            .filter(|array_type| array_type.is_aligned(bytes));
        let writable = frame.is_writable() && !options.viewing;
        (array_type.zip(frame.holder(bytes, writable)))
            .map(|(array_type, holder)| array_type.view(holder, bytes, shape, writable))
            .transpose()
    }

    /// Pushes the items of an array or custom column, if this read has built them all already.
    pub fn known(&mut self, column: &Column, visit: Visit) -> bool {
        let may_be_uploaded =
            matches!(column.form, Form::Arrays(arrays) if moves(arrays.style, visit));
        (may_be_uploaded && self.uploaded.append_to(visit.span, &mut self.values))
            || self.built.append_to(visit.span, &mut self.values)
    }

    #[inline]
    pub fn making(
        &mut self,
        column: &Column,
        style: ArrayStyle,
        dtype: &Dtype,
    ) -> Done<Making<'py>> {
        let (options, py) = (self.options, self.py);
        let (mut copy, mut writable) =
            (options.copy, options.copy || (self.frame.is_writable() && !options.viewing));
        let stored = match (style.library, dtype) {
            (Library::Torch, &Dtype::Plain(plain)) if !plain.is_big_endian() => {
                if !options.viewing {
                    // torch has no read-only tensors.
                    (copy, writable) = (copy || !writable, true);
                }
                // torch reinterprets the bits itself, and has one dtype that nothing else has.
                let as_bits =
                    !plain.is_in_numpy() && (!options.viewing || plain.name().ends_with("_x2"));
                let bits =
                    as_bits.then(|| Plain::named(&format!("uint{}", plain.item_size() * 8), false));
                &Dtype::Plain(bits.flatten().unwrap_or(plain))
            }
            (Library::Torch, _)
            | (Library::NumPyScalar, Dtype::Bytes(_) | Dtype::Unicode { .. }) => {
                return Err(Error::damaged(
                    "an array's dtype does not suit its library",
                    column.position,
                )
                .into());
            }
            // A structured scalar is a view of its array.
            (Library::NumPyScalar, Dtype::Structured { .. } | Dtype::Void(_)) => {
                (copy, writable) = (true, true);
                dtype
            }
            _ => dtype,
        };
        if !matches!(stored, Dtype::Plain(plain) if raw::numpy_dtype(py, *plain).is_some()) {
            self.pulse.resume_collector();
        }
        let array_type = ArrayType::new(dtypes::to_numpy(py, stored)?, style.is_fortran());
        Ok(Making { array_type, item_size: dtype.item_size(), copy, writable })
    }

    /// The array of `bytes`, a range of the data section.
    #[inline(always)]
    pub fn array(
        &mut self,
        making: &Making<'py>,
        shape: &[usize],
        bytes: Range<usize>,
        budget: &mut Budget,
    ) -> Done<Object<'py>> {
        let bytes = self.reader.data(bytes)?;
        if !making.copy
            && making.array_type.is_aligned(bytes)
            && let Some(holder) = self.frame.holder(bytes, making.writable)
        {
            return Ok(making.array_type.view(holder, bytes, shape, making.writable)?);
        }
        self.copy(making, shape, bytes, budget)
    }

    fn copy(
        &self,
        making: &Making<'py>,
        shape: &[usize],
        bytes: &[u8],
        budget: &mut Budget,
    ) -> Done<Object<'py>> {
        budget.charge(bytes.len())?;
        if let Some(map) = self.frame.remap(self.py, bytes)? {
            return Ok(making.array_type.view(&map, map.bytes(), shape, making.writable)?);
        }
        self.pulse.tick(bytes.len() / 64)?;
        if bytes.len() >= LARGE_BUFFER {
            self.pulse.resume_collector();
        }
        Ok(making.array_type.copy(bytes, shape, making.writable)?)
    }

    /// Replaces the arrays from `start` up with tensors on their memory.
    fn tensors(&mut self, start: usize, dtype: Plain, style: ArrayStyle) -> PyResult<()> {
        static WRAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        self.pulse.resume_collector();
        let wrap = WRAP
            .import(self.py, "treepack.torch._tensors", "wrap")
            .map_err(|error| super::lacks_torch(self.py, error))?;
        let count = self.values.len() - start;
        let arrays = raw::new_list(self.py, &mut self.values.drain(start..), count)?;
        let tensors = wrap.call1((arrays, dtype.name(), style.flags & ArrayStyle::AUTOGRAD))?;
        self.values.extend(tensors.cast::<PyList>()?.iter().take(count));
        Ok(())
    }
}
