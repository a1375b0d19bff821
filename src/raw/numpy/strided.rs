//! The memory order of arrays, and copying a strided array into C order.

use std::ops::Range;
use std::ptr;

use smallvec::{SmallVec, smallvec};
use treepack_format::{ArrayStyle, Axes, Library};

/// The order that an array is stored in: its own if it is contiguous, and otherwise C order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Order {
    C,
    Fortran,
    Permuted(Axes),
}

impl Order {
    pub fn of(item_size: usize, shape: &[usize], strides: &[isize]) -> Self {
        let axes = || shape.iter().zip(strides).filter(|axis| *axis.0 != 1);
        let next = |step: usize, (&length, &stride): (&usize, &isize)| {
            step.checked_mul(length).filter(|_| usize::try_from(stride) == Ok(step))
        };
        if shape.contains(&0) || axes().rev().try_fold(item_size, next).is_some() {
            Self::C
        } else if axes().try_fold(item_size, next).is_some() {
            Self::Fortran
        } else {
            Axes::of_dense(item_size, shape, strides).map_or(Self::C, Self::Permuted)
        }
    }

    #[inline]
    pub fn stored(style: ArrayStyle) -> Self {
        style.axes.map_or(if style.is_fortran() { Self::Fortran } else { Self::C }, Self::Permuted)
    }

    /// The style of a host array in this order.
    #[inline]
    pub fn style(self, library: Library, rank: u8) -> ArrayStyle {
        let style = ArrayStyle::plain(library, rank);
        match self {
            Self::C => style,
            Self::Fortran => ArrayStyle { flags: ArrayStyle::FORTRAN, ..style },
            Self::Permuted(axes) => ArrayStyle { axes: Some(axes), ..style },
        }
    }
}

/// A strided array as runs of `run` contiguous bytes. Axes are merged wherever possible.
#[derive(Debug)]
pub(in crate::raw) struct Strided {
    run: usize,
    /// Lengths and strides, innermost first. There is at least one.
    axes: SmallVec<[(usize, isize); 4]>,
}

impl Strided {
    /// `None` if the array is empty or contiguous.
    pub fn new(item_size: usize, shape: &[usize], strides: &[isize]) -> Option<Self> {
        let (mut run, mut axes) = (item_size, SmallVec::<[(usize, isize); 4]>::new());
        for (&length, &stride) in shape.iter().zip(strides).rev().filter(|axis| *axis.0 != 1) {
            match axes.last_mut() {
                None if stride == run as isize => run *= length,
                Some(inner) if inner.1.checked_mul(inner.0 as isize) == Some(stride) => {
                    inner.0 *= length;
                }
                _ => axes.push((length, stride)),
            }
        }
        (item_size > 0 && !axes.is_empty() && !shape.contains(&0)).then_some(Self { run, axes })
    }

    /// The size of a run, and the length and stride of each axis, innermost first.
    pub fn layout(&self) -> (usize, &[(usize, isize)]) {
        (self.run, &self.axes)
    }

    /// The addresses that an array at `address` spans.
    pub fn extent(&self, address: usize) -> Range<usize> {
        let mut extent = address..address + self.run;
        for &(length, stride) in &self.axes {
            let edge = if stride < 0 { &mut extent.start } else { &mut extent.end };
            *edge = edge.saturating_add_signed(stride.saturating_mul(length as isize - 1));
        }
        extent
    }

    /// Copies `size` of the array's bytes, in C order, to `to`, starting at byte `skip`.
    ///
    /// # Safety
    /// The array at `first` is valid for reads and has `skip + size` bytes. `to` is valid for
    /// `size` writes.
    pub unsafe fn gather(&self, first: *const u8, skip: usize, mut to: *mut u8, mut size: usize) {
        let (run, axes) = (self.run, self.axes.as_slice());
        let mut index: SmallVec<[usize; 4]> = smallvec![0; axes.len()];
        let index = index.as_mut_slice();
        let (mut from, mut rest, mut within) = (first, skip / run, skip % run);
        for (at, &(length, stride)) in index.iter_mut().zip(axes) {
            (*at, rest) = (rest % length, rest / length);
            from = from.wrapping_offset(*at as isize * stride);
        }
        let (length, stride) = axes[0];
        while size > 0 {
            let mut count = length - index[0];
            if size < count * run {
                count = size / run;
            }
            let mut copied = count * run;
            // SAFETY: `from` is the run at `index`, and the `count` runs from there are in its row.
            unsafe {
                if within > 0 || count == 0 {
                    (count, copied) = (1, size.min(run - within));
                    ptr::copy_nonoverlapping(from.add(within), to, copied);
                    within = 0;
                } else {
                    match run {
                        1 => copy_runs(from, stride, to, 1, count),
                        2 => copy_runs(from, stride, to, 2, count),
                        4 => copy_runs(from, stride, to, 4, count),
                        8 => copy_runs(from, stride, to, 8, count),
                        _ => copy_runs(from, stride, to, run, count),
                    }
                }
            }
            (to, size) = (to.wrapping_add(copied), size - copied);
            for (at, &(length, stride)) in index.iter_mut().zip(axes) {
                *at += count;
                from = from.wrapping_offset((count as isize).wrapping_mul(stride));
                if *at < length {
                    break;
                }
                from = from.wrapping_offset((length as isize).wrapping_mul(stride).wrapping_neg());
                (*at, count) = (0, 1);
            }
        }
    }
}

/// Inlined, so that a constant `run` makes each copy one move.
///
/// # Safety
/// The runs are valid for reads, and `to` is valid for `count * run` writes.
#[inline(always)]
unsafe fn copy_runs(from: *const u8, stride: isize, to: *mut u8, run: usize, count: usize) {
    for index in 0..count {
        // SAFETY: the caller guarantees that both ranges are valid.
        unsafe {
            ptr::copy_nonoverlapping(
                from.offset(index as isize * stride),
                to.add(index * run),
                run,
            );
        };
    }
}
