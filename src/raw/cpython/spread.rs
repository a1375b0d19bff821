//! Transposing rows of objects into columns, directly in a vector's spare capacity.

use std::ptr;

use treepack_format::grow::Grow;

use crate::errors::Result;
use crate::raw::Object;
use crate::runtime::Interrupts;

/// Writes one row's values, each into its own column.
pub struct Row<'py> {
    next: *mut Object<'py>,
    step: usize,
    remaining: usize,
}

impl<'py> Row<'py> {
    /// How many values the row still needs.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// # Panics
    /// If the row is full.
    #[inline(always)]
    pub fn push(&mut self, value: Object<'py>) {
        self.remaining = self.remaining.checked_sub(1).expect("the row is not full");
        // SAFETY: this slot is reserved, and empty.
        unsafe { self.next.write(value) };
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Pushes `width` columns of `rows` values onto `stack`, calling `fill` for each row. If `fill`
/// returns false or leaves a row short, nothing is pushed and the result is false.
#[inline(always)]
pub fn spread<'py>(
    stack: &mut Vec<Object<'py>>,
    rows: usize,
    width: usize,
    interrupts: &Interrupts,
    mut fill: impl FnMut(&[Object<'py>], usize, &mut Row<'py>) -> Result<bool>,
) -> Result<bool> {
    stack.checked_reserve(rows * width)?;
    let (first, length) = (stack.as_mut_ptr(), stack.len());
    // SAFETY: the first `length` items are initialised, and only the capacity after them is
    // written.
    let (below, spare) = unsafe { (std::slice::from_raw_parts(first, length), first.add(length)) };
    for row in 0..rows {
        let mut out = Row { next: spare.wrapping_add(row), step: rows, remaining: width };
        let outcome = interrupts
            .check(1 + width)
            .map_err(Into::into)
            .and_then(|()| fill(below, row, &mut out));
        if !matches!(outcome, Ok(true)) || out.remaining > 0 {
            for field in 0..width {
                let filled = row + usize::from(field < width - out.remaining);
                // SAFETY: each of those slots was written, and nothing else will release its
                // reference.
                unsafe {
                    ptr::slice_from_raw_parts_mut(spare.add(field * rows), filled).drop_in_place();
                };
            }
            return outcome.map(|_| false);
        }
    }
    // SAFETY: every reserved slot holds a reference.
    unsafe { stack.set_len(length + rows * width) };
    Ok(true)
}
