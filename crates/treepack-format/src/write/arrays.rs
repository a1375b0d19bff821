//! Writing a column of arrays: storing a repeated array once, and assigning offsets in the data
//! section.

use std::hash::Hash;

use crate::grow::{self, Grow, NoMemory};
use crate::{ArrayLayout, ArrayStyle, DtypeField, LARGE_BUFFER, SmallMap, Writer};

/// The caller's handle on the bytes of one array, which it copies into the frame later.
pub trait ArrayBytes {
    fn size(&self) -> usize;

    /// Records where the bytes belong, counted from the start of the data section.
    fn set_offset(&mut self, offset: usize);
}

/// Where an array is stored, which is what a reference to the array holds.
#[derive(Debug, Clone, Copy)]
struct Target {
    column: usize,
    index: usize,
}

/// The arrays that the frame already holds, by a key that is equal only for the same array.
#[derive(Debug)]
pub struct SeenArrays<K>(SmallMap<K, Target>);

impl<K> Default for SeenArrays<K> {
    fn default() -> Self {
        Self(SmallMap::default())
    }
}

impl<K: Hash + Eq> SeenArrays<K> {
    /// Records that the array `key` will be the only item of the next column. Returns false, and
    /// records nothing, if the frame already holds that array.
    #[inline]
    pub fn add_alone(&mut self, writer: &Writer, key: K) -> Result<bool, NoMemory> {
        let target = Target { column: writer.position(), index: 0 };
        Ok(self.0.get_or_insert(key, target)?.is_none())
    }

    /// Reserves capacity for `count` more arrays.
    pub fn reserve(&mut self, count: usize) -> Result<(), NoMemory> {
        self.0.reserve(count)
    }
}

/// A column of arrays that is being written. No other column may be written between
/// [`ArrayColumn::new`] and [`ArrayColumn::finish`], because references already hold its position.
#[derive(Debug)]
pub struct ArrayColumn {
    style: ArrayStyle,
    dtype: DtypeField,
    item_size: usize,
    position: usize,
    /// The number of items, repeats included.
    count: usize,
    /// The index of each item that repeats an earlier array, and where that array is stored.
    repeats: Vec<(usize, Target)>,
}

impl ArrayColumn {
    #[inline]
    pub fn new(writer: &Writer, style: ArrayStyle, dtype: DtypeField, item_size: usize) -> Self {
        Self { style, dtype, item_size, position: writer.position(), count: 0, repeats: Vec::new() }
    }

    /// Adds an item, and returns whether its bytes must be stored. They need not be if `key` is
    /// already in `seen`. Pass no key for an array that cannot appear twice.
    #[inline]
    pub fn add<K: Hash + Eq>(
        &mut self,
        seen: &mut SeenArrays<K>,
        key: Option<K>,
    ) -> Result<bool, NoMemory> {
        let item = self.count;
        self.count += 1;
        let Some(key) = key else { return Ok(true) };
        let target = Target { column: self.position, index: item - self.repeats.len() };
        match seen.0.get_or_insert(key, target)? {
            Some(first) => self.repeats.add((item, first)).map(|()| false),
            None => Ok(true),
        }
    }

    /// Assigns an offset to each of `arrays`, writes the column, and returns its position.
    ///
    /// `arrays` are the items for which [`ArrayColumn::add`] returned true, and `stack` ends with
    /// their shapes, which are popped. With `align_large`, every large array is aligned by itself.
    /// Otherwise arrays whose shapes allow it are stacked as the rows of one array.
    #[inline]
    pub fn finish(
        &self,
        writer: &mut Writer,
        arrays: &mut [impl ArrayBytes],
        stack: &mut Vec<usize>,
        align_large: bool,
    ) -> Result<usize, NoMemory> {
        if !arrays.is_empty() {
            let dims_count = arrays.len() * usize::from(self.style.rank);
            let start = stack.len() - dims_count;
            stack.checked_reserve(arrays.len())?;
            stack.resize(stack.len() + arrays.len(), 0);
            let (dims, scratch) = stack[start..].split_at_mut(dims_count);
            self.place(writer, arrays, dims, scratch, align_large);
            stack.truncate(start);
        }
        if self.repeats.is_empty() { Ok(self.position) } else { self.write_repeats(writer) }
    }

    /// Writes the column of the arrays that are stored. `scratch` has one element for each.
    #[inline]
    fn place(
        &self,
        writer: &mut Writer,
        arrays: &mut [impl ArrayBytes],
        dims: &[usize],
        scratch: &mut [usize],
        align_large: bool,
    ) {
        let rank = usize::from(self.style.rank);
        let keep_apart = align_large && arrays.iter().any(|array| array.size() >= LARGE_BUFFER);
        if rank > 0
            && self.style.is_c_order()
            && !keep_apart
            && let Some(size) = stacked_size(dims, rank, self.item_size, scratch)
        {
            let base = writer.place_adjacent(arrays, size);
            let layout = ArrayLayout::Stacked { trailing: &dims[1..rank], ends: scratch };
            writer.arrays(self.style, self.dtype, base, layout);
            return;
        }
        let base = writer.reserve(arrays[0].size());
        for (index, (array, start)) in arrays.iter_mut().zip(&mut *scratch).enumerate() {
            let offset = if index == 0 { base } else { writer.reserve_item(array.size()) };
            array.set_offset(offset);
            *start = offset - base;
        }
        writer.arrays(self.style, self.dtype, base, ArrayLayout::Placed { dims, starts: scratch });
    }

    /// Writes the repeats as references, mixed with the stored arrays if there are any.
    fn write_repeats(&self, writer: &mut Writer) -> Result<usize, NoMemory> {
        let mut tags = grow::filled(0, self.count)?;
        for &(item, _) in &self.repeats {
            tags[item] = 1;
            writer.reuse_array(self.style.rank, self.dtype);
        }
        let columns = grow::collect(self.repeats.iter().map(|(_, target)| target.column))?;
        let indices = grow::collect(self.repeats.iter().map(|(_, target)| target.index))?;
        let references = writer.references(&columns, &indices);
        if self.repeats.len() == self.count {
            return Ok(references);
        }
        Ok(writer.mixed(&tags, &[self.position, references]))
    }
}

impl Writer {
    /// Reserves one buffer for `arrays`, which take `size` bytes in all, and places them in it back
    /// to back. Returns the offset of the buffer.
    #[inline]
    pub fn place_adjacent(&mut self, arrays: &mut [impl ArrayBytes], size: usize) -> usize {
        let base = self.reserve(size);
        let mut offset = base;
        for array in arrays {
            array.set_offset(offset);
            offset += array.size();
        }
        base
    }
}

/// The size in bytes of the arrays with these `dims` when stacked along their first axis, or `None`
/// if their other axes differ. Sets `ends` to the row at which each array ends.
#[inline]
fn stacked_size(
    dims: &[usize],
    rank: usize,
    item_size: usize,
    ends: &mut [usize],
) -> Option<usize> {
    let (trailing, mut rows) = (&dims[1..rank], 0_usize);
    for (shape, end) in dims.chunks_exact(rank).zip(ends) {
        if shape[1..].iter().ne(trailing) {
            return None;
        }
        rows = rows.checked_add(shape[0])?;
        *end = rows;
    }
    // Count each zero as 1, because the strides of an empty array must fit an `isize` too.
    let bound = trailing
        .iter()
        .try_fold(rows.checked_mul(item_size.max(1))?, |size, &dim| size.checked_mul(dim.max(1)))?;
    isize::try_from(bound).ok().map(|_| rows * item_size * trailing.iter().product::<usize>())
}
