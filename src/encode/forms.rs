//! The choices of form that the encoder and its short cut share.

use treepack_format::{Group, Writer};

use crate::raw::Text;

/// Longer tuples are taken to be sequences, and not rows.
pub const MAX_TUPLE_WIDTH: usize = 16;
/// A column for each key pays when there are few keys, or many dicts.
pub const KEYS_PER_DICT: usize = 32;
/// One repeat of a string this long is worth finding.
pub const LONG_STRING: usize = 256;
/// Once the structure takes this much, strings go from their objects straight to the frame.
pub const HELD_AT_MOST: usize = 2 << 20;

/// Returns how many bytes that took.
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

/// The column of `count` states of a native kind, given the links to their parts.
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
