//! The axis order of a contiguous array that is in neither C nor Fortran order, such as a
//! transpose.

use std::num::NonZeroU64;

/// A permutation of axes, packed as four bits for each. The outermost axis is in the lowest bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Axes(NonZeroU64);

impl Axes {
    pub const MAX_RANK: usize = 16;

    /// Returns `None` unless `order` is a permutation of two or more axes.
    pub fn new(order: &[u8]) -> Option<Self> {
        let (mut seen, mut packed) = (0_u32, 0);
        for (place, &axis) in order.iter().enumerate() {
            if usize::from(axis) >= order.len() || order.len() > Self::MAX_RANK {
                return None;
            }
            seen |= 1 << axis;
            packed |= u64::from(axis) << (4 * place);
        }
        NonZeroU64::new(packed).filter(|_| seen.count_ones() as usize == order.len()).map(Self)
    }

    /// The axis order of an array with these `strides`, in bytes. Returns `None` unless the array
    /// is contiguous, with no gaps and no overlapping items.
    pub fn of_dense(item_size: usize, shape: &[usize], strides: &[isize]) -> Option<Self> {
        let mut order: [u8; Self::MAX_RANK] = std::array::from_fn(|axis| axis as u8);
        let order = order.get_mut(..shape.len())?;
        order.sort_by_key(|&axis| std::cmp::Reverse(strides[usize::from(axis)]));
        let mut step = item_size;
        for axis in order.iter().rev().map(|&axis| usize::from(axis)) {
            if shape[axis] != 1 && usize::try_from(strides[axis]) != Ok(step) {
                return None;
            }
            step = step.checked_mul(shape[axis])?;
        }
        Self::new(order).filter(|_| step > 0)
    }

    /// Whether the first `rank` entries are a permutation of `0..rank`.
    pub fn has_rank(self, rank: usize) -> bool {
        rank <= Self::MAX_RANK
            && self.order(rank).fold(0, |seen, axis| seen | 1 << axis) == (1_u32 << rank) - 1
    }

    /// The axes, from the outermost in memory to the innermost.
    pub fn order(self, rank: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..rank).map(move |place| (self.0.get() >> (4 * place)) as usize & 0xf)
    }

    /// The strides in bytes of an array of this `shape`, whose rank must match the permutation.
    pub fn strides(self, item_size: usize, shape: &[usize]) -> [usize; Self::MAX_RANK] {
        let (mut strides, mut step) = ([0; Self::MAX_RANK], item_size);
        for axis in self.order(shape.len()).rev() {
            strides[axis] = step;
            step = step.saturating_mul(shape[axis].max(1));
        }
        strides
    }
}
