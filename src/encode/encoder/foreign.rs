//! Columns of another library's arrays, from what that library says of each.

use pyo3::prelude::*;
use treepack_format::dtype::Plain;
use treepack_format::grow::Grow;
use treepack_format::{ArrayColumn, ArrayStyle, Flavor, Shape};

use super::Encoder;
use crate::encode::blank::MISPLACED;
use crate::encode::job::{Branch, Job, Open};
use crate::encode::state::{Identity, Likeness, StoredDtype};
use crate::errors::{Result, final_refusal, out_of_memory, refusal, text_of};
use crate::libraries::Style;
use crate::raw::{Foreign, Object, Order, Piece};
use crate::types::Kind;

/// The arrays that will be one column.
struct Variant {
    style: ArrayStyle,
    dtype: StoredDtype,
    arrays: Vec<(Identity, Piece)>,
    dims: Vec<usize>,
}

/// What neighbours share if they differ only in their address and their first dim.
struct Run<'py> {
    given: Object<'py>,
    style: Style<'py>,
    order: Order,
    shape: Shape,
    is_open: bool,
    likeness: usize,
    tag: usize,
}

impl Run<'_> {
    #[inline(always)]
    fn takes(&self, array: &Foreign) -> bool {
        let shape = array.shape();
        (self.is_open && array.strides().is_none())
            && self.given.is(&array.style)
            && shape.len() == self.shape.len()
            && shape.iter().zip(&self.shape).skip(1).all(|(own, first)| own == first)
    }
}

impl<'py> Encoder<'_, 'py> {
    pub fn foreign_arrays(&mut self, job: Job, kind: &Kind) -> Result {
        let mut next = self.split(&kind.split, job.items())?;
        let (mut variants, mut last, marks) = (Vec::new(), None::<Run>, self.marks());
        self.sizes.checked_reserve(job.count())?;
        for index in job.items() {
            self.culprit = index;
            self.frame.interrupts.check(16)?;
            let array = Foreign::new(&next()?)?;
            let run = match &mut last {
                Some(run) if run.takes(&array) => run,
                _ => last.insert(self.begin_run(&array, job, &mut variants)?),
            };
            let Variant { dtype, arrays, dims, .. } = &mut variants[run.tag];
            let (mut address, shape) = (array.address(), array.shape());
            let rows = shape.first().copied().unwrap_or(0);
            dims.checked_reserve(shape.len())?;
            dims.extend(shape.iter().copied());
            let (size, mask) = (dtype.item_size, dtype.mask.as_ref());
            let piece = Piece::of_foreign(array, (&run.style, run.order), size, mask);
            if piece.size() == 0 {
                address = self.items[index].as_ptr().addr();
                self.arrays.held.add(self.items[index].clone())?;
            }
            arrays.add((Identity { likeness: run.likeness, address, rows }, piece))?;
            self.sizes.push(run.tag);
        }
        self.arrays.seen_foreign.reserve(job.count())?;
        for variant in variants {
            let position = self.write_variant(variant, job)?;
            self.frame.links.add(position)?;
        }
        if let links @ [_, _, ..] = &self.frame.links[marks.links..] {
            let position = self.frame.writer.mixed(&self.sizes[marks.sizes..], links);
            self.frame.links.truncate(marks.links);
            self.frame.links.push(position);
        }
        self.sizes.truncate(marks.sizes);
        Ok(())
    }

    fn begin_run(
        &mut self,
        array: &Foreign<'py>,
        job: Job,
        variants: &mut Vec<Variant>,
    ) -> Result<Run<'py>> {
        let (own, shape) = (Style::new(&array.style)?, Shape::from_slice(array.shape()));
        if own.is_blank && !self.frame.allows_blanks {
            return Err(final_refusal(self.py, MISPLACED).into());
        }
        let is_hooked =
            |it: &Open| matches!(it.branch, Branch::Custom { flavor: Flavor::Registered, .. });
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
        let tag = variants.iter().position(|it| it.style == style && it.dtype.field == field);
        let tag = tag.unwrap_or(variants.len());
        let strides = array.strides().filter(|_| !array.is_dense(dtype.item_size));
        if tag == variants.len() {
            let mut arrays = Vec::new();
            arrays.checked_reserve(if tag == 0 { job.count() } else { 0 })?;
            variants.add(Variant { style, dtype, arrays, dims: Vec::new() })?;
        }
        let (trailing, strides) = (shape.get(1..).unwrap_or_default(), strides.unwrap_or_default());
        let known = self.arrays.likenesses.get_or_insert_default();
        known.try_reserve(1).map_err(out_of_memory)?;
        let (likeness, new) =
            (Likeness(style, field, trailing.into(), strides.into()), known.len());
        let likeness = *known.entry(likeness).or_insert(new);
        let (given, is_open) = (array.style.clone(), array.strides().is_none());
        Ok(Run { given, style: own, order, shape, is_open, likeness, tag })
    }

    fn write_variant(&mut self, variant: Variant, job: Job) -> Result<usize> {
        let Variant { style, dtype, arrays, dims } = variant;
        let mut column = ArrayColumn::new(&self.frame.writer, style, dtype.field, dtype.item_size);
        let (first_piece, rank) = (self.frame.data.pieces.len(), usize::from(style.rank));
        self.sizes.checked_reserve(dims.len())?;
        self.frame.data.pieces.checked_reserve(arrays.len())?;
        for (row, (identity, piece)) in arrays.into_iter().enumerate() {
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
        // Padding would have to be zeroed on the device.
        if let Some(stored) = stored.filter(|it| it.mask.is_none() || style.device.is_none()) {
            return Ok(stored);
        }
        let name = text_of(&style.dtype)?;
        Err(refusal(format!("the dtype {name} is not supported in this kind of array")).into())
    }
}
