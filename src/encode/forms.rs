//! Choices of stored form that several parts of the encoder share.

use treepack_format::{Group, Writer};

use crate::raw::Text;

/// Dicts get a column for each key only if there are at most this many keys per dict in the column.
pub const KEYS_PER_DICT: usize = 32;
/// Once the structure is this large, strings are referenced and copied later, straight into the
/// frame.
pub const HELD_AT_MOST: usize = 2 << 20;

/// Appends `text` to the current blob, and returns its stored size.
#[inline(always)]
pub fn append_text(writer: &mut Writer, text: Text) -> usize {
    #[inline(never)]
    fn append_unusual(writer: &mut Writer, text: Text) -> usize {
        let start = writer.position();
        if text.is_wide() {
            let mark = writer.wide_text(text.width);
            writer.append(mark);
            writer.append(text.bytes);
        } else {
            text.encode(|bytes| writer.append(bytes));
        }
        writer.position() - start
    }
    if !text.is_plain() {
        return append_unusual(writer, text);
    }
    writer.append(text.bytes);
    text.bytes.len()
}

/// Writes the column of `count` states of a native kind, given the links to their fields.
#[inline]
pub fn write_states(
    writer: &mut Writer,
    group: Option<Group>,
    count: usize,
    links: &[usize],
) -> usize {
    match group {
        Some(Group::Record(_)) => writer.records(count, links),
        Some(_) => writer.tuples(count, links),
        None => links[0],
    }
}
