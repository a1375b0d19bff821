//! A *class* is a set of values that can be stored in one column: for example, dicts with the same
//! keys, or arrays with the same dtype and rank.

use super::gathered::BorrowedArray;
use crate::cost::Budget;
use crate::dtype::Plain;
use crate::grow::{self, Grow, NoMemory};
use crate::{ArrayStyle, BlobKind, Flavor, Result, SequenceKind, SmallMap, Span};

/// A span of items in one of the source frames.
///
/// In a row, values are stored one after another. There `span.column` may be the address of one
/// value, and the items are then that value and those that follow it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SourceSpan {
    pub source: usize,
    pub span: Span,
}

/// What the values of a class have in common. Values with equal signatures are of one class.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Signature<'a> {
    #[default]
    None,
    Bool,
    Int,
    /// Unsigned ints, some of which are too large for an `i64`.
    Unsigned,
    Float,
    Blob(BlobKind),
    Array(ArrayStyle, StoredDtype<'a>),
    Sequence(SequenceKind),
    /// Tuples of this length, with one column for all their first items, one for the second, and so
    /// on.
    Tuple(usize),
    /// Dicts whose keys have this number in [`KeySets`](super::keys::KeySets).
    Record(usize),
    /// Dicts with any keys.
    Map,
    /// Objects of the type with this name.
    Custom(Flavor, &'a [u8]),
    /// Custom objects that references point to.
    Target,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum StoredDtype<'a> {
    Plain(Plain),
    Described(&'a [u8]),
}

/// The values of one class, in order. The signature decides which vectors are used.
#[derive(Default)]
pub struct Class<'a> {
    pub signature: Signature<'a>,
    /// The number of values.
    pub count: usize,
    /// Bools, ints, or the bits of floats.
    pub numbers: Vec<i64>,
    pub strings: Vec<&'a [u8]>,
    /// Whether any of the strings comes from a coded column, which stores each distinct string
    /// once. If so, even a temporary frame tries to deduplicate them.
    pub was_coded: bool,
    pub arrays: Vec<BorrowedArray<'a>>,
    /// The arrays that may be repeats, because their source has references: the index of each in
    /// `arrays`, and where its source stores it. The budget is not yet charged for their bytes.
    pub identities: Vec<(usize, SourceSpan)>,
    /// For arrays, all their shapes, end to end. For sequences or maps, the running total of their
    /// lengths.
    pub sizes: Vec<usize>,
    /// The size in bytes of an element of the arrays.
    pub item_size: usize,
    /// For each child column, the spans that it will be gathered from.
    pub children: Vec<Vec<SourceSpan>>,
    /// Where the sources store the first value's keys, if it is a dict, or its type's name, if it
    /// is a custom object. The other values of the class have the same ones.
    pub names: Vec<SourceSpan>,
}

impl Class<'_> {
    /// Records the length of one more sequence or map.
    #[inline(always)]
    pub fn add_length(&mut self, length: usize) -> Result<(), NoMemory> {
        self.sizes.add(self.sizes.last().map_or(length, |end| end.saturating_add(length)))
    }

    /// Appends `span` to the child column with this index.
    #[inline(always)]
    pub fn add_child(&mut self, index: usize, source: usize, span: Span) -> Result<(), NoMemory> {
        self.children[index].add(SourceSpan { source, span })
    }
}

/// The classes of the values of one column.
#[derive(Default)]
pub struct Classes<'a> {
    /// In the order of their first values.
    all: Vec<Class<'a>>,
    /// The *tag* of a class is its index in `all`. This map is empty while there is only one class.
    tags_by_signature: SmallMap<Signature<'a>, usize>,
    /// The tag of the latest value. The next value is usually of the same class.
    current: usize,
    /// The tag of each value before the current run of values of one class.
    tags: Vec<usize>,
    /// The number of values that the current class had before the current run.
    run_start: usize,
    /// The number of spans that the first class reserves capacity for.
    expected: usize,
}

impl<'a> Classes<'a> {
    pub fn new(expected: usize) -> Self {
        Self { expected, ..Self::default() }
    }

    /// Counts `count` more values of the class with `signature`, which has `width` child columns.
    /// Returns that class, for the caller to append the values to.
    #[inline(always)]
    pub fn extend(
        &mut self,
        signature: Signature<'a>,
        (count, width): (usize, usize),
        budget: &mut Budget,
    ) -> Result<&mut Class<'a>> {
        if width > 0 {
            budget.charge(width.saturating_mul(size_of::<SourceSpan>()))?;
        }
        if !(self.current < self.all.len() && self.all[self.current].signature.is(&signature)) {
            self.switch(signature, width, budget)?;
        }
        let class = &mut self.all[self.current];
        class.count += count;
        Ok(class)
    }

    /// Returns the classes and, if there are several, the tag of each value.
    pub fn finish(mut self) -> Result<(Vec<Class<'a>>, Vec<usize>)> {
        if self.all.len() > 1 {
            self.end_run()?;
        }
        Ok((self.all, self.tags))
    }

    /// Makes the class with `signature` the current one, and creates it if it is new.
    #[inline(never)]
    fn switch(
        &mut self,
        signature: Signature<'a>,
        width: usize,
        budget: &mut Budget,
    ) -> Result<()> {
        let mut capacity = 0;
        match &mut self.all[..] {
            [] => {
                capacity = self.expected.min(budget.left() / size_of::<SourceSpan>() / (width + 1));
            }
            [first] => {
                self.tags_by_signature.get_or_insert(first.signature, 0)?;
                // The budget is not charged for reserved capacity, so do not keep what is unused.
                first.children.iter_mut().for_each(Vec::shrink_to_fit);
            }
            _ => {}
        }
        if !self.all.is_empty() {
            self.end_run()?;
            if let Some(tag) = self.tags_by_signature.get_or_insert(signature, self.all.len())? {
                (self.current, self.run_start) = (tag, self.all[tag].count);
                return Ok(());
            }
        }
        budget.charge(width.saturating_mul(size_of::<Vec<SourceSpan>>()))?;
        let children = grow::filled(Vec::new(), width)?;
        let mut class = Class { signature, children, ..Class::default() };
        class.children.iter_mut().try_for_each(|spans| spans.checked_reserve(capacity))?;
        match signature {
            Signature::Bool | Signature::Int | Signature::Unsigned | Signature::Float => {
                class.numbers.checked_reserve(capacity)?;
            }
            Signature::Blob(_) => class.strings.checked_reserve(capacity)?,
            Signature::Array(..) => {
                class.arrays.checked_reserve(capacity)?;
                class.sizes.checked_reserve(3 * capacity)?;
            }
            Signature::Sequence(_) | Signature::Map => class.sizes.checked_reserve(capacity)?,
            _ => {}
        }
        (self.current, self.run_start) = (self.all.len(), 0);
        Ok(self.all.add(class)?)
    }

    /// Records the tags of the current run.
    fn end_run(&mut self) -> Result<(), NoMemory> {
        let length = self.all[self.current].count - self.run_start;
        self.tags.checked_reserve(length)?;
        self.tags.resize(self.tags.len() + length, self.current);
        Ok(())
    }
}

impl Signature<'_> {
    /// The same as `==`, but always inlined. The caller's variant is a constant, so the comparison
    /// shrinks to that of one variant.
    #[inline(always)]
    fn is(&self, other: &Self) -> bool {
        match *other {
            Self::None | Self::Bool | Self::Int | Self::Unsigned | Self::Float | Self::Map => {
                std::mem::discriminant(self) == std::mem::discriminant(other)
            }
            Self::Blob(kind) => matches!(*self, Self::Blob(own) if own == kind),
            Self::Record(keys) => matches!(*self, Self::Record(own) if own == keys),
            Self::Array(style @ ArrayStyle { axes: None, .. }, StoredDtype::Plain(plain)) => {
                matches!(*self, Self::Array(own @ ArrayStyle { axes: None, .. }, StoredDtype::Plain(own_plain))
                    if own_plain == plain
                        && (own.library, own.flags, own.rank, own.device)
                            == (style.library, style.flags, style.rank, style.device))
            }
            _ => self == other,
        }
    }
}
