//! The format's codes and limits, and [`Span`], which addresses items.

use std::ops::Range;

/// The first bytes of every frame.
pub const MAGIC: [u8; 4] = *b"\x89TPK";
/// Frame lengths, the data section and large buffers are multiples of this.
pub const FRAME_ALIGNMENT: usize = 64;
pub const MAX_DEPTH: usize = 512;
pub const MAX_RANK: usize = 64;

/// The first byte of each kind of column.
pub(crate) mod kind {
    pub const NONE: u8 = 1;
    pub const BOOL: u8 = 2;
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const BIG_INT: u8 = 5;
    pub const STR: u8 = 6;
    pub const BYTES: u8 = 7;
    pub const BYTE_ARRAY: u8 = 8;
    pub const CODED: u8 = 9;
    pub const ARRAY: u8 = 10;
    pub const SEQUENCE: u8 = 11;
    pub const TUPLE: u8 = 12;
    pub const RECORD: u8 = 13;
    pub const MAP: u8 = 14;
    pub const MIXED: u8 = 15;
    pub const CUSTOM: u8 = 16;
    pub const REFERENCE: u8 = 17;
    pub const ROW: u8 = 18;
}

/// The types whose items are stored as byte strings, back to back in one *blob*.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum BlobKind {
    BigInt = kind::BIG_INT,
    Str = kind::STR,
    Bytes = kind::BYTES,
    ByteArray = kind::BYTE_ARRAY,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SequenceKind {
    List,
    Tuple,
    Set,
    FrozenSet,
}

/// The category of a custom type. It tells a reader what the state of an object looks like.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Flavor {
    Value,
    Container,
    Registered,
    Dataclass,
    NamedTuple,
    Enum,
}

impl Flavor {
    /// In the order of their codes.
    pub const ALL: [Self; 6] = [
        Self::Value,
        Self::Container,
        Self::Registered,
        Self::Dataclass,
        Self::NamedTuple,
        Self::Enum,
    ];

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    /// Whether the state is a dict of the object's attributes.
    pub fn has_fields(self) -> bool {
        matches!(self, Self::Dataclass | Self::NamedTuple)
    }
}

/// A range of the items of one column, which is identified by its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    pub column: usize,
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn new(column: usize, items: Range<usize>) -> Self {
        Self { column, start: items.start, end: items.end }
    }

    pub fn item(column: usize, index: usize) -> Self {
        Self { column, start: index, end: index.saturating_add(1) }
    }

    pub fn items(&self) -> Range<usize> {
        self.start..self.end
    }

    pub fn count(&self) -> usize {
        self.items().len()
    }
}

/// Writers store tuples up to this length with a column for each position, and longer ones as
/// sequences.
pub const MAX_TUPLE_WIDTH: usize = 16;

/// The container that holds the parts of an object's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// A tuple of this many items.
    Tuple(usize),
    /// A dict of this many entries.
    Record(usize),
}
