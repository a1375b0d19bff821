//! Choices of stored form that several parts of the encoder share.

use treepack_format::{Group, Writer};

use crate::raw::Text;

/// Dicts are stored with a column for each key only if the number of keys is at most this many
/// times the number of dicts. So two dicts may have up to 64 keys.
pub const KEYS_PER_DICT: usize = 32;
/// Once the writer has buffered this many bytes, strings are referenced instead of buffered, and
/// are copied later, straight into the frame.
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

/// Writes the column that groups the parts of `count` objects into records or tuples, and returns
/// its byte offset. `links` are the offsets of the columns already written for the parts. A state
/// of one part, such as a date's ordinal, needs no such column, so that part's offset is returned.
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
