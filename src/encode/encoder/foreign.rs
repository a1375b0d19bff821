//! Encoding columns of *foreign* arrays, those of a library other than NumPy, from the library's
//! description of each array.

use std::mem::take;

use pyo3::prelude::*;
use treepack_format::dtype::Plain;
use treepack_format::grow::Grow;
use treepack_format::{ArrayColumn, ArrayStyle, Flavor, Shape};

use super::Encoder;
use crate::encode::blank::MISPLACED;
use crate::encode::job::{Branch, Job, Open};
use crate::encode::state::{ForeignIdentity, ForeignLayout, StoredDtype};
use crate::errors::{Result, final_refusal, refusal, text_of};
use crate::libraries::Style;
use crate::raw::{self, Foreign, Object, Order, Piece, Spare, Strides};
use crate::types::Kind;

static VARIANTS: Spare<Variant> = Spare::new();
static ARRAYS: Spare<(ForeignIdentity, Piece)> = Spare::new();
static DIMS: Spare<usize> = Spare::new();

/// The arrays that have the same style and dtype, and so will be one column.
struct Variant {
    style: ArrayStyle,
    dtype: StoredDtype,
    arrays: Vec<(ForeignIdentity, Piece)>,
    dims: Vec<usize>,
}

/// What was computed for the previous array. The next array reuses it if the two differ only in
/// their address and their first dim.
struct Recent<'py> {
    /// The style object that the library gave, which is compared by identity.
    style_object: Object<'py>,
    style: Style<'py>,
    order: Order,
    shape: Shape,
    /// Whether the array had no explicit strides. Strides may depend on the first dim.
    is_c_order: bool,
    /// The number of the array's [`ForeignLayout`].
    layout: usize,
    /// The index of the array's [`Variant`].
    tag: usize,
}

impl Recent<'_> {
    #[inline(always)]
    fn applies_to(&self, array: &Foreign) -> bool {
        let shape = array.shape();
        (self.is_c_order && array.strides().is_none())
            && self.style_object.is(&array.style)
            && shape.len() == self.shape.len()
            && shape.iter().zip(&self.shape).skip(1).all(|(own, first)| own == first)
    }
}

impl<'py> Encoder<'_, 'py> {
    pub fn foreign_arrays(&mut self, job: Job, kind: &Kind) -> Result {
        // The library's `Exchange` describes the arrays in Rust until it meets one that it cannot,
        // such as a sparse tensor. From there on, `kind.split` describes them in Python.
        // Descriptions that the survey has kept also come through `split`.
        let is_surveyed = self.findings.has_results()
            && self.findings.result(&self.items[job.start], &kind.split).is_some();
        let mut exchange = kind.exchange.as_ref().filter(|_| !is_surveyed).map(Py::get);
        let (mut array, mut descriptions) = (Foreign::empty(self.py), None);
        let (mut variants, mut last, marks) =
            (VARIANTS.take(self.py), None::<Recent>, self.marks());
        self.sizes.checked_reserve(job.count())?;
        for index in job.items() {
            self.culprit = index;
            self.frame.interrupts.check(16)?;
            raw::prefetch(&self.items, index + raw::AHEAD / 2);
            if let Some(later) = self.items[..job.end].get(index + raw::AHEAD / 4) {
                raw::prefetch_wrapped(later);
            }
            let is_described = match exchange {
                Some(exchange) => exchange.describe(&self.items[index], &mut array)?,
                None => false,
            };
            if !is_described {
                exchange = None;
                let next = match &mut descriptions {
                    Some(next) => next,
                    none => none.insert(self.split(&kind.split, index..job.end)?),
                };
                array = Foreign::new(&next()?)?;
            }
            let recent = match &mut last {
                Some(recent) if recent.applies_to(&array) => recent,
                _ => last.insert(self.classify(&array, job, &mut variants)?),
            };
            let Variant { dtype, arrays, dims, .. } = &mut variants[recent.tag];
            let (mut address, shape) = (array.address(), array.shape());
            let rows = shape.first().copied().unwrap_or(0);
            dims.checked_reserve(shape.len())?;
            dims.extend(shape.iter().copied());
            let (size, mask) = (dtype.item_size, dtype.mask.as_ref());
            let piece = Piece::of_foreign(&array, (&recent.style, recent.order), size, mask);
            if piece.size() == 0 {
                address = self.items[index].as_ptr().addr();
                self.arrays.held.add(self.items[index].clone())?;
            }
            arrays.add((ForeignIdentity { layout: recent.layout, address, rows }, piece))?;
            self.sizes.push(recent.tag);
        }
        self.arrays.seen_foreign.reserve(job.count())?;
        for variant in &mut variants {
            let position = self.write_variant(variant, job)?;
            self.links.add(position)?;
        }
        ARRAYS.give(self.py, take(&mut variants[0].arrays));
        DIMS.give(self.py, take(&mut variants[0].dims));
        VARIANTS.give(self.py, variants);
        if let links @ [_, _, ..] = &self.links[marks.links..] {
            let position = self.frame.writer.mixed(&self.sizes[marks.sizes..], links);
            self.links.truncate(marks.links);
            self.links.push(position);
        }
        self.sizes.truncate(marks.sizes);
        Ok(())
    }

    fn classify(
        &mut self,
        array: &Foreign<'py>,
        job: Job,
        variants: &mut Vec<Variant>,
    ) -> Result<Recent<'py>> {
        let (own, shape) = (Style::new(&array.style)?, Shape::from_slice(array.shape()));
        if own.is_blank && !self.frame.allows_blanks {
            return Err(final_refusal(self.py, MISPLACED).into());
        }
        let is_hooked =
            |open: &Open| matches!(open.branch, Branch::Custom { flavor: Flavor::Registered, .. });
        if own.is_blank && self.open.iter().any(is_hooked) {
            let cause = "a Blank cannot be in a type with hooks, whose `decode` might give \
                         `reserve` a copy to write to";
            return Err(final_refusal(self.py, cause).into());
        }
        let dtype = self.foreign_dtype(&own)?;
        let order = array.order(dtype.item_size);
        let style = order.style(own.library, shape.len() as u8);
        let flags = style.flags | own.marks & ArrayStyle::MARKS;
        let (style, field) = (ArrayStyle { device: own.device, flags, ..style }, dtype.field);
        let tag =
            variants.iter().position(|known| known.style == style && known.dtype.field == field);
        let tag = tag.unwrap_or(variants.len());
        let strides = array.strides().filter(|_| !array.is_dense(dtype.item_size));
        if tag == variants.len() {
            let (mut arrays, dims) = (ARRAYS.take(self.py), DIMS.take(self.py));
            arrays.checked_reserve(if tag == 0 { job.count() } else { 0 })?;
            variants.add(Variant { style, dtype, arrays, dims })?;
        }
        let (trailing, strides) = (shape.get(1..).unwrap_or_default(), strides.unwrap_or_default());
        let layout =
            ForeignLayout(style, field, Shape::from_slice(trailing), Strides::from_slice(strides));
        let new = self.arrays.layouts.count();
        let layout = self.arrays.layouts.get_or_insert(layout, new)?.unwrap_or(new);
        let (style_object, is_c_order) = (array.style.clone(), array.strides().is_none());
        Ok(Recent { style_object, style: own, order, shape, is_c_order, layout, tag })
    }

    fn write_variant(&mut self, variant: &mut Variant, job: Job) -> Result<usize> {
        let &mut Variant { style, ref dtype, ref mut arrays, ref dims } = variant;
        let mut column = ArrayColumn::new(&self.frame.writer, style, dtype.field, dtype.item_size);
        let (first_piece, rank) = (self.frame.data.pieces.len(), usize::from(style.rank));
        self.sizes.checked_reserve(dims.len())?;
        self.frame.data.pieces.checked_reserve(arrays.len())?;
        for (row, (identity, piece)) in arrays.drain(..).enumerate() {
            self.frame.interrupts.check(2)?;
            if column.add(&mut self.arrays.seen_foreign, Some(identity))? {
                self.sizes.extend(dims[row * rank..][..rank].iter().copied());
                self.frame.data.has_holes |= style.device.is_some() && piece.size() > 0;
                self.frame.data.pieces.push(piece);
            }
        }
        self.finish_arrays(&column, first_piece, job)
    }

    fn foreign_dtype(&mut self, style: &Style<'py>) -> Result<StoredDtype> {
        let stored = match style.dtype.cast() {
            Ok(dtype) => self.stored_dtype(dtype)?,
            Err(_) => Plain::named(style.dtype.extract()?, false).map(StoredDtype::from),
        };
        // Refuse a device array whose dtype has padding, which would have to be zeroed on the
        // device.
        if let Some(stored) = stored.filter(|dtype| dtype.mask.is_none() || style.device.is_none())
        {
            return Ok(stored);
        }
        let name = text_of(&style.dtype)?;
        Err(refusal(format!("the dtype {name} is not supported in this kind of array")).into())
    }
}
