//! Addresses of the values inside a row column.
//!
//! A value inside a row has no column of its own. So that views and `gather` need no second way to
//! follow a tree, each such value gets an *address*: a number that stands in for a column's
//! position. Addresses are never stored in a frame.

use super::tags::{MAX_ROW_POSITION, MAX_ROW_SIZE};

// An address is, from its low bits up: the position of the row column, the distance from the value
// to that position, which part of the value is meant, and a bit that no real position has.
const DISTANCE_SHIFT: u32 = MAX_ROW_POSITION.ilog2();
const PART_SHIFT: u32 = DISTANCE_SHIFT + MAX_ROW_SIZE.ilog2();
const IS_ADDRESS: usize = 1 << 63;

/// What an address stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// The value itself.
    Value,
    /// The items of a sequence, as a column.
    Items,
    /// The state of a record: a dict of its fields.
    Fields,
}

/// The address of a `part` of the value that starts `distance` bytes before the position `row`.
#[inline(always)]
pub fn new(row: usize, distance: usize, part: Part) -> usize {
    IS_ADDRESS | (part as usize) << PART_SHIFT | distance << DISTANCE_SHIFT | row
}

#[inline(always)]
pub fn is_address(position: usize) -> bool {
    position & IS_ADDRESS != 0
}

/// Whether `position` is the address of a whole value, which a walk can read as tokens.
#[inline(always)]
pub fn is_value(position: usize) -> bool {
    position >> PART_SHIFT == IS_ADDRESS >> PART_SHIFT
}

/// Whether `position` is the address of a record's dict of fields.
#[inline(always)]
pub fn is_fields(position: usize) -> bool {
    position >> PART_SHIFT == IS_ADDRESS >> PART_SHIFT | Part::Fields as usize
}

/// The position in the frame that `position` refers to, whether or not it is an address.
#[inline(always)]
pub fn real_position(position: usize) -> usize {
    if is_address(position) { position % MAX_ROW_POSITION } else { position }
}

/// How many bytes before its row's position the value at `address` starts.
#[inline(always)]
pub fn distance(address: usize) -> usize {
    (address >> DISTANCE_SHIFT) % MAX_ROW_SIZE
}
