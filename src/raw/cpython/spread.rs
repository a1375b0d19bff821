//! Turning rows into columns, in place on a stack.

use std::ptr;

use treepack_format::grow::Grow;

use crate::errors::Result;
use crate::raw::Object;
use crate::runtime::Interrupts;

/// Where the values of one row go.
pub struct Row<'py> {
    next: *mut Object<'py>,
    step: usize,
    room: usize,
}

impl<'py> Row<'py> {
    /// How many values it still lacks.
    pub fn remaining(&self) -> usize {
        self.room
    }

    /// # Panics
    /// If the row is full.
    #[inline(always)]
    pub fn push(&mut self, value: Object<'py>) {
        self.room = self.room.checked_sub(1).expect("the row has room");
        // SAFETY: this slot is reserved, and empty.
        unsafe { self.next.write(value) };
        self.next = self.next.wrapping_add(self.step);
    }
}

/// Pushes `width` columns of `rows` values on `stack`, if `fill` gives each row all of its values.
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
    // SAFETY: those items are there, and only the room after them is written.
    let (below, spare) = unsafe { (std::slice::from_raw_parts(first, length), first.add(length)) };
    for row in 0..rows {
        let mut out = Row { next: spare.wrapping_add(row), step: rows, room: width };
        let outcome = interrupts
            .check(1 + width)
            .map_err(Into::into)
            .and_then(|()| fill(below, row, &mut out));
        if !matches!(outcome, Ok(true)) || out.room > 0 {
            for field in 0..width {
                let filled = row + usize::from(field < width - out.room);
                // SAFETY: those slots each hold a reference, which nothing else will give up.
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
