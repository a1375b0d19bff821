//! Writing a frame's structure and laying out its data. Children are written before their parents.

use std::ops::Range;

use crate::dtype::Plain;
use crate::grow::{self, Grow};
use crate::layout::terms::kind;
use crate::read::arrays::{BUFFER_ALIGNMENT, DESCRIBED, PERMUTED, STACKED};
use crate::read::mixed;
use crate::read::vectors::{write_ints, write_offsets, write_sizes};
use crate::write::out::{Out, varint};
use crate::{
    ArrayStyle, BlobKind, Extensions, FRAME_ALIGNMENT, Flavor, FrameLayout, HEADER_SIZE, Header,
    LARGE_BUFFER, Library, Result, SequenceKind,
};
use crate::{cost, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DtypeField {
    Plain(Plain),
    /// A bytes column that holds a description of `size` bytes.
    Described {
        position: usize,
        size: usize,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum ArrayLayout<'a> {
    /// One buffer of rows, and the row at which each item ends.
    Stacked { trailing: &'a [usize], ends: &'a [usize] },
    /// The dims of every item, and its offset from the base.
    Placed { dims: &'a [usize], starts: &'a [usize] },
}

#[derive(Debug, Clone, Copy)]
pub struct Checkpoint {
    held: usize,
    data_size: usize,
    cost: usize,
    extensions: Extensions,
}

/// Each method that writes a column returns its position, for its parent to link to.
#[derive(Debug)]
pub struct Writer {
    /// The header's room and the structure.
    out: Out,
    data_size: usize,
    large_buffers: Vec<Range<usize>>,
    cost: usize,
    references: bool,
    extensions: Extensions,
}

impl Writer {
    /// Starts a frame in `bytes`, whose capacity is reused.
    #[inline(always)]
    pub fn new(bytes: Vec<u8>) -> Self {
        let out = Out::new(bytes, HEADER_SIZE);
        Self {
            out,
            data_size: 0,
            large_buffers: Vec::new(),
            cost: 0,
            references: false,
            extensions: Extensions::NONE,
        }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.out.position()
    }

    /// How much memory the structure takes so far.
    #[inline]
    pub fn buffered(&self) -> usize {
        self.out.held()
    }

    /// Appends to a blob, which [`Writer::blobs`] then closes.
    #[inline(always)]
    pub fn append(&mut self, bytes: &[u8]) {
        self.out.put(bytes);
    }

    /// What must be appended before a string that is stored as code points of `width` bytes.
    pub fn wide_text(&mut self, width: u8) -> &'static [u8] {
        self.extensions.insert(Extensions::WIDE_TEXT);
        text::mark(width)
    }

    #[inline]
    pub fn checkpoint(&self) -> Checkpoint {
        let Self { data_size, cost, extensions, .. } = *self;
        Checkpoint { held: self.buffered(), data_size, cost, extensions }
    }

    /// Forgets what was written since, which left no gap and has no references.
    pub fn roll_back(&mut self, to: Checkpoint) {
        self.out.truncate(to.held);
        while self.large_buffers.pop_if(|buffer| buffer.start >= to.data_size).is_some() {}
        (self.data_size, self.cost, self.extensions) = (to.data_size, to.cost, to.extensions);
    }

    /// Appends `size` bytes to a blob without holding them: the caller puts them in the frame.
    pub fn leave_gap(&mut self, size: usize) {
        self.out.skip(size);
    }

    /// Makes room for a buffer in the data section, and returns its offset there.
    #[inline]
    pub fn reserve(&mut self, size: usize) -> usize {
        if size >= LARGE_BUFFER {
            return self.reserve_large(size);
        }
        self.data_size = self.data_size.next_multiple_of(BUFFER_ALIGNMENT);
        self.reserve_adjacent(size)
    }

    fn reserve_large(&mut self, size: usize) -> usize {
        self.data_size = self.data_size.next_multiple_of(FRAME_ALIGNMENT);
        let offset = self.reserve_adjacent(size);
        if self.large_buffers.add(offset..self.data_size).is_err() {
            self.out.fail();
        }
        offset
    }

    /// Makes room for a further item of the column whose first item was just reserved.
    #[inline]
    pub fn reserve_item(&mut self, size: usize) -> usize {
        if size >= LARGE_BUFFER { self.reserve_large(size) } else { self.reserve_adjacent(size) }
    }

    /// Broadcast arrays can claim any size. Capping the sum leaves the failure to the allocation.
    fn reserve_adjacent(&mut self, size: usize) -> usize {
        let offset = self.data_size;
        self.data_size = offset.saturating_add(size).min(1 << 60);
        offset
    }

    #[inline(always)]
    pub fn nones(&mut self, count: usize) -> usize {
        self.begin(kind::NONE, count, cost::each(count, cost::SLOT))
    }

    #[inline(always)]
    pub fn bools(&mut self, bits: &[i64]) -> usize {
        let position = self.begin(kind::BOOL, bits.len(), cost::each(bits.len(), cost::SLOT));
        write_ints(&mut self.out, bits, false, |bit| bit);
        position
    }

    /// With `as_u64`, the values that read as negative stand for 2^63 and more.
    #[inline(always)]
    pub fn ints<T: Copy + Into<i64>>(&mut self, values: &[T], as_u64: bool) -> usize {
        let position = self.begin(kind::INT, values.len(), cost::each(values.len(), cost::NUMBER));
        write_ints(&mut self.out, values, as_u64, Into::into);
        position
    }

    #[inline(always)]
    pub fn floats(&mut self, bits: &[i64]) -> usize {
        let position = self.begin(kind::FLOAT, bits.len(), cost::each(bits.len(), cost::NUMBER));
        self.out.put_each(bits.iter().map(|bits| bits.to_le_bytes()));
        position
    }

    /// As [`Writer::ints`], for one.
    #[inline(always)]
    pub fn one_int(&mut self, value: i64) -> usize {
        let (zigzag, size) = varint(((value << 1) ^ (value >> 63)) as usize);
        self.one(kind::INT, cost::NUMBER, zigzag << 8, 1 + size)
    }

    #[inline(always)]
    pub fn one_bool(&mut self, truth: bool) -> usize {
        self.one(kind::BOOL, cost::SLOT, u128::from(truth) << 9, 2)
    }

    #[inline(always)]
    pub fn one_float(&mut self, bits: i64) -> usize {
        self.one(kind::FLOAT, cost::NUMBER, bits.cast_unsigned().into(), 8)
    }

    /// Closes the blob that was just appended, given where each item ends in it.
    #[inline(never)]
    pub fn blobs(&mut self, kind: BlobKind, ends: &[usize]) -> usize {
        let size = ends.last().copied().unwrap_or(0);
        let position = self.begin(kind as u8, ends.len(), cost::blobs(kind, ends.len(), size));
        self.out.varint(size);
        write_offsets(&mut self.out, ends);
        position
    }

    /// As [`Writer::blobs`], for one item of `size` bytes.
    #[inline(always)]
    pub fn one_blob(&mut self, kind: BlobKind, size: usize) -> usize {
        let Ok(short @ 0..0x80) = u8::try_from(size) else { return self.blobs(kind, &[size]) };
        let fields = u32::from(short) * 0x1_0001;
        self.one(kind as u8, cost::blobs(kind, 1, short.into()), fields.into(), 3)
    }

    /// `words` is a column of `kind`, strings or bytes, or else of built-in values.
    pub fn coded(&mut self, kind: Option<BlobKind>, words: usize, codes: &[usize]) -> usize {
        self.extensions.insert(match kind {
            Some(BlobKind::Str) => Extensions::NONE,
            Some(_) => Extensions::CODED_BYTES,
            None => Extensions::CODED_VALUES,
        });
        // A read of part of the column may visit a word for each item.
        let cost = cost::each(codes.len(), cost::SLOT + cost::VISIT);
        let position = self.begin(kind::CODED, codes.len(), cost);
        self.link(position, words);
        write_sizes(&mut self.out, codes);
        position
    }

    /// Writes the description of a dtype that is not [`Plain`], for array columns to link to.
    pub fn dtype_description(&mut self, description: &[u8]) -> DtypeField {
        self.append(description);
        let size = description.len();
        DtypeField::Described { position: self.blobs(BlobKind::Bytes, &[size]), size }
    }

    #[inline]
    pub fn arrays(
        &mut self,
        style: ArrayStyle,
        dtype: DtypeField,
        base: usize,
        layout: ArrayLayout,
    ) -> usize {
        let (count, stacked) = match layout {
            ArrayLayout::Stacked { ends, .. } => (ends.len(), STACKED),
            ArrayLayout::Placed { starts, .. } => (starts.len(), 0),
        };
        let position = self.begin(kind::ARRAY, count, cost::arrays(count, style.rank.into(), 0));
        self.out
            .put(&[style.flags | stacked | style.axes.map_or(0, |_| PERMUTED), style.library.0]);
        self.out.varint(style.device.map_or(0, |device| device as usize + 1));
        match dtype {
            DtypeField::Plain(plain) => self.out.put(&[plain.code()]),
            DtypeField::Described { position: description, size } => {
                self.charge(cost::arrays(0, 0, size));
                self.out.put(&[DESCRIBED]);
                self.link(position, description);
            }
        }
        self.out.put(&[style.rank]);
        self.out.varint(base);
        if style.library == Library::JAX {
            self.extensions.insert(Extensions::LIBRARY_VALUES);
        }
        if let Some(axes) = style.axes {
            self.extensions.insert(Extensions::PERMUTED_AXES);
            axes.order(style.rank.into()).for_each(|axis| self.out.put(&[axis as u8]));
        }
        match layout {
            ArrayLayout::Stacked { trailing, ends } => {
                write_sizes(&mut self.out, trailing);
                write_offsets(&mut self.out, ends);
            }
            ArrayLayout::Placed { dims, starts } => {
                write_sizes(&mut self.out, dims);
                write_sizes(&mut self.out, starts);
            }
        }
        position
    }

    #[inline(always)]
    pub fn sequences(&mut self, kind: SequenceKind, inner: usize, ends: &[usize]) -> usize {
        let cost = cost::sequences(kind, ends.len(), ends.last().copied().unwrap_or(0));
        let position = self.begin(kind::SEQUENCE, ends.len(), cost);
        self.out.put(&[kind as u8]);
        self.link(position, inner);
        write_offsets(&mut self.out, ends);
        position
    }

    pub fn tuples(&mut self, count: usize, fields: &[usize]) -> usize {
        let position = self.begin(kind::TUPLE, count, cost::tuples(count, fields.len()));
        self.out.varint(fields.len());
        self.links(position, fields)
    }

    /// `links` is the key columns, then as many value columns.
    #[inline(always)]
    pub fn records(&mut self, count: usize, links: &[usize]) -> usize {
        let position = self.begin(kind::RECORD, count, cost::records(count, links.len() / 2));
        self.out.varint(links.len() / 2);
        self.links(position, links)
    }

    pub fn maps(&mut self, keys: usize, values: usize, ends: &[usize]) -> usize {
        let cost = cost::dicts(ends.len(), ends.last().copied().unwrap_or(0));
        let position = self.begin(kind::MAP, ends.len(), cost);
        self.links(position, &[keys, values]);
        write_offsets(&mut self.out, ends);
        position
    }

    /// Each tag is an index into `variants`.
    pub fn mixed(&mut self, tags: &[usize], variants: &[usize]) -> usize {
        let position = self.begin(kind::MIXED, tags.len(), cost::mixed(tags.len(), variants.len()));
        self.out.varint(variants.len());
        write_sizes(&mut self.out, tags);
        match mixed::ranks(tags, variants.len()) {
            Ok(ranks) => write_sizes(&mut self.out, &ranks),
            Err(grow::NoMemory) => self.out.fail(),
        }
        self.links(position, variants)
    }

    /// As [`Writer::mixed`], with a variant for each item.
    ///
    /// # Panics
    /// If there are more than 16.
    #[inline]
    pub fn one_by_one(&mut self, items: &[usize]) -> usize {
        let count = items.len();
        assert!(count <= 16);
        let position = self.begin(kind::MIXED, count, cost::mixed(count, count));
        self.out.put(&[count as u8, 1]);
        self.out.put_short(u128::from_le_bytes(std::array::from_fn(|tag| tag as u8)), count);
        self.out.put(&[0, 0]);
        self.links(position, items)
    }

    /// `states` is the state column, and for a container its extra column.
    pub fn customs(
        &mut self,
        count: usize,
        flavor: Flavor,
        name: usize,
        states: &[usize],
    ) -> usize {
        let position = self.begin(kind::CUSTOM, count, cost::each(count, cost::CUSTOM));
        self.out.put(&[flavor as u8]);
        self.link(position, name);
        self.links(position, states)
    }

    /// For the features that go with the names of custom types.
    pub fn require(&mut self, features: Extensions) {
        self.extensions.insert(features);
    }

    pub fn references(&mut self, positions: &[usize], indices: &[usize]) -> usize {
        self.references = true;
        let count = positions.len();
        let position = self.begin(kind::REFERENCE, count, cost::each(count, cost::REFERENCE));
        write_sizes(&mut self.out, positions);
        write_sizes(&mut self.out, indices);
        position
    }

    /// Counts one more read of a key or name of `size` bytes that is already written.
    pub fn reuse_blob(&mut self, size: usize) {
        self.charge(cost::VISIT + cost::blobs(BlobKind::Str, 1, size));
    }

    /// Counts one more read of an array that is already written, through a reference.
    pub fn reuse_array(&mut self, rank: u8, dtype: DtypeField) {
        let described = match dtype {
            DtypeField::Plain(_) => 0,
            DtypeField::Described { size, .. } => size,
        };
        self.charge(cost::VISIT + cost::arrays(1, rank.into(), described));
    }

    /// Counts memory that rebuilding a custom type takes besides its state.
    #[inline(always)]
    pub fn charge(&mut self, cost: usize) {
        self.cost = self.cost.saturating_add(cost);
    }

    /// The most that a read of this frame can be charged, copies of all its arrays included.
    pub fn cost(&self) -> usize {
        self.cost.saturating_add(self.data_size)
    }

    /// Returns the header, and the bytes of the header, legend and structure less the gaps.
    #[inline(always)]
    pub fn finish(self, root: usize, checksum: bool) -> Result<(FrameLayout, Vec<u8>)> {
        let has_legend = self.extensions != Extensions::NONE;
        let legend = if has_legend { self.extensions.legend() } else { Vec::new() };
        let mut header = Header {
            length: 0,
            structure_size: self.position() - HEADER_SIZE,
            data_size: self.data_size,
            root,
            checksum,
            codec: None,
            references: self.references,
            extensions: self.extensions,
            legend_size: legend.len(),
        };
        let cost = self.cost();
        header.fit(header.stored_data().end, cost);
        let mut bytes = self.out.finish()?;
        bytes[..HEADER_SIZE].copy_from_slice(&header.to_bytes());
        if has_legend {
            bytes.try_reserve_exact(legend.len()).map_err(grow::no_memory)?;
            bytes.splice(HEADER_SIZE..HEADER_SIZE, legend);
        }
        Ok((FrameLayout { header, cost, large_buffers: self.large_buffers }, bytes))
    }

    /// A column of one item, whose fields are the low `size` bytes of `fields`.
    #[inline(always)]
    fn one(&mut self, kind: u8, cost: usize, fields: u128, size: usize) -> usize {
        let position = self.position();
        self.charge(cost::VISIT + cost);
        self.out.put_short(fields << 16 | 0x100 | u128::from(kind), 2 + size);
        position
    }

    #[inline(always)]
    fn begin(&mut self, kind: u8, count: usize, cost: usize) -> usize {
        let position = self.position();
        self.charge(cost.saturating_add(cost::VISIT));
        let (count, size) = varint(count);
        self.out.put_short(count << 8 | u128::from(kind), 1 + size);
        position
    }

    #[inline(always)]
    fn link(&mut self, from: usize, to: usize) {
        self.out.varint(from - to);
    }

    #[inline(always)]
    fn links(&mut self, from: usize, targets: &[usize]) -> usize {
        for &to in targets {
            self.link(from, to);
        }
        from
    }
}
