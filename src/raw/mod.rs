//! All of the module's unsafe code, behind safe functions.
//!
//! What rests on the GIL, or stands in for it, is in `gil`. Array data and frames can be rewritten
//! by other threads and processes at any moment, so bytes are always copied before they are
//! checked, and no address or size is read twice.

mod advice;
mod arrays;
mod build;
mod copy;
mod dicts;
mod file_lock;
mod foreign;
mod gil;
mod image;
mod inflated;
mod instances;
mod keys;
#[cfg(unix)]
mod map_guard;
mod memory;
mod objects;
mod parallel;
mod piece;
mod pread;
mod pulse;
mod reading;
mod reserve;
#[cfg(target_os = "linux")]
mod shared;
mod spread;
mod stack;
mod strided;
mod texts;
mod times;

pub use advice::{expect_random, read_ahead};
pub use arrays::{
    Array, ArrayType, import_numpy, is_numpy_scalar, numpy_dtype, plain_dtype, scalar_to_array,
};
pub use build::{
    list_of, new_ascii, new_bytearray, new_bytes, new_dict, new_dict_for, new_float, new_int,
    new_list, new_set, new_text, new_tuple, new_wide, new_wide_int, next, padded_bytes, set_entry,
};
pub use copy::{Destination, PARALLEL_FROM, checksum};
pub use dicts::{Template, check_dicts, dict_len, entries, push_values, spread_values};
pub use file_lock::{FileLock, file_id};
pub use foreign::{Foreign, Strides};
pub use gil::{GilCell, Spare, check_interpreter, is_aliased};
pub use image::Image;
pub use inflated::Inflated;
pub use instances::Instances;
pub use keys::{ascii_key, ascii_word, recent_template};
#[cfg(unix)]
pub use map_guard::renew_map_guards;
pub use memory::{Memory, Room, Source};
pub use objects::{
    AHEAD, Builtin, Sequence, Text, builtin, float_bits, int_value, key_hash, prefetch, same_key,
    small_int, sort_by_tag,
};
pub use parallel::in_parallel;
pub use piece::Piece;
pub use pread::read_exact_at;
pub use pulse::Pulse;
pub use reading::read_file;
pub use reserve::{check_headroom, check_memory};
#[cfg(target_os = "linux")]
pub use shared::{COPIED_BELOW, duplicate};
pub use spread::{Row, spread};
pub use stack::check_stack;
pub use strided::Order;
pub use texts::Texts;
pub use times::DateTimeMaker;

pub type Object<'py> = pyo3::Bound<'py, pyo3::PyAny>;

/// Windows does not let a mapped file be cut short.
#[cfg(not(unix))]
pub fn renew_map_guards() {}
