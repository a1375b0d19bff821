//! The first byte of each value in a row column. `docs/format.md` says what follows each tag.

/// Tags up to this one are the ints 0 to 127.
pub const LAST_SMALL_INT: u8 = 0x7f;
/// Each of these four starts a range of tags, whose low bits hold a length.
pub const SHORT_STR: u8 = 0x80;
pub const SHORT_LIST: u8 = 0xa0;
pub const SHORT_DICT: u8 = 0xb0;
pub const SHORT_TUPLE: u8 = 0xc0;
pub const NONE: u8 = 0xc8;
pub const FALSE: u8 = 0xc9;
pub const TRUE: u8 = 0xca;
pub const FLOAT: u8 = 0xcb;
pub const U8: u8 = 0xcc;
pub const U16: u8 = 0xcd;
pub const U32: u8 = 0xce;
pub const U64: u8 = 0xcf;
pub const I8: u8 = 0xd0;
pub const I16: u8 = 0xd1;
pub const I32: u8 = 0xd2;
pub const I64: u8 = 0xd3;
pub const STR: u8 = 0xd4;
pub const BYTES: u8 = 0xd5;
pub const DICT: u8 = 0xd6;
pub const BYTE_ARRAY: u8 = 0xd7;
/// These four are in the order of [`SequenceKind`](crate::SequenceKind).
pub const LIST: u8 = 0xd8;
pub const TUPLE: u8 = 0xd9;
pub const SET: u8 = 0xda;
pub const FROZEN_SET: u8 = 0xdb;
pub const OBJECT: u8 = 0xdc;
pub const RECORD: u8 = 0xdd;
pub const LINK: u8 = 0xde;
pub const LINKED_LIST: u8 = 0xdf;
/// Tags from this one on are the ints -32 to -1.
pub const FIRST_NEGATIVE_INT: u8 = 0xe0;

/// The values of one row column take less than this.
pub const MAX_ROW_SIZE: usize = 1 << 21;
/// A row column lies before this position.
pub const MAX_ROW_POSITION: usize = 1 << 40;
/// A record's mask has a bit for each field.
pub const MAX_RECORD_FIELDS: usize = 64;

/// `datetime.timezone.utc`, which is `timezone(timedelta(0, 0, 0))`. Most aware times end with it.
pub const UTC: &[u8; 28] = b"\xdc\0\x88timezone\xc1\xdc\0\x89timedelta\xc3\0\0\0";
/// How many levels deep [`UTC`] is.
pub const UTC_LEVELS: usize = 4;
