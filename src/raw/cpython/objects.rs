//! Reading CPython's built-in objects directly from their memory. Nothing here runs Python code or
//! allocates an object while it holds a reference borrowed from a container.

use std::ops::Range;
use std::{ptr, slice};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt};
use treepack_format::grow::Grow;
use treepack_format::{Scalar, SequenceKind, text};

use super::gil::with_locked;
use super::private::{DIGIT_BITS, int_digits};
use crate::errors::Result;
use crate::raw::Object;
use crate::raw::numpy::arrays;

/// An object's exact type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Builtin {
    None,
    Bool,
    Int,
    Float,
    Str,
    Bytes,
    ByteArray,
    List,
    Tuple,
    Dict,
    Set,
    FrozenSet,
    Array,
    Other,
}

impl Builtin {
    /// Whether an object of this type is immutable, and refers to no other.
    #[inline(always)]
    pub fn is_scalar(self) -> bool {
        matches!(self, Self::None | Self::Bool | Self::Int | Self::Float | Self::Str | Self::Bytes)
    }
}

#[inline(always)]
pub fn builtin(object: &Object) -> Builtin {
    match object.get_type_ptr() {
        class if class == &raw mut ffi::PyUnicode_Type => Builtin::Str,
        class if class == &raw mut ffi::PyLong_Type => Builtin::Int,
        class if class == &raw mut ffi::PyFloat_Type => Builtin::Float,
        class if class == &raw mut ffi::PyDict_Type => Builtin::Dict,
        class if class == &raw mut ffi::PyList_Type => Builtin::List,
        class if class == arrays::array_class() => Builtin::Array,
        _ if object.is_none() => Builtin::None,
        class if class == &raw mut ffi::PyBool_Type => Builtin::Bool,
        class if class == &raw mut ffi::PyTuple_Type => Builtin::Tuple,
        class if class == &raw mut ffi::PyBytes_Type => Builtin::Bytes,
        class if class == &raw mut ffi::PyByteArray_Type => Builtin::ByteArray,
        class if class == &raw mut ffi::PySet_Type => Builtin::Set,
        class if class == &raw mut ffi::PyFrozenSet_Type => Builtin::FrozenSet,
        _ => Builtin::Other,
    }
}

/// The longest string that is a [`plain_scalar`].
pub const SHORT_STRING: usize = 255;

/// How many items ahead a loop should [`prefetch`].
pub const AHEAD: usize = 16;

/// Prefetches the object at `index`, if there is one, into the processor's cache.
#[inline(always)]
pub fn prefetch(items: &[Object], index: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(ahead) = items.get(index) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let first = ahead.as_ptr().cast::<i8>();
        // SAFETY: a hint never faults, and every x86-64 processor has SSE.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(first);
            _mm_prefetch::<_MM_HINT_T0>(first.wrapping_add(64));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (items, index);
}

/// Prefetches what the first field of `object` points to. A tensor or a storage is a thin wrapper
/// whose first field points to the C++ object that its getters read. For any other object, this
/// only wastes a hint.
#[inline(always)]
pub fn prefetch_wrapped(object: &Object) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the object is alive, and its class says that it has the field. The field is only used
    // as the address of a hint, which never faults, and every x86-64 processor has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        if (*object.get_type_ptr()).tp_basicsize as usize >= size_of::<(ffi::PyObject, usize)>() {
            let wrapped = object.as_ptr().add(1).cast::<*const i8>().read_volatile();
            for line in 0..4 {
                _mm_prefetch::<_MM_HINT_T0>(wrapped.wrapping_add(64 * line));
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = object;
}

/// The value of an exact `int`, if its magnitude is below 2^90.
#[inline]
pub fn int_value(object: &Object) -> Option<i128> {
    #[cold]
    fn by_public_call(object: &Object) -> Option<i128> {
        let value = object.cast_exact::<PyInt>().ok()?.extract::<i128>().ok()?;
        (value.unsigned_abs() < 1 << 90).then_some(value)
    }
    let Some((digits, negative)) = int_digits(object) else { return by_public_call(object) };
    let magnitude = match *digits {
        [only] => return Some(i128::from(if negative { -i64::from(only) } else { only.into() })),
        [_, _, _, _, ..] => return None,
        _ => digits.iter().rfold(0, |high, &digit| (high << DIGIT_BITS) | i128::from(digit)),
    };
    Some(if negative { -magnitude } else { magnitude })
}

/// The value of an exact `int`, if it fits in an `i64`.
#[inline(always)]
pub fn small_int(object: &Object) -> Option<i64> {
    match int_digits(object) {
        Some((&[digit], false)) => Some(digit.into()),
        _ => int_value(object)?.try_into().ok(),
    }
}

/// The value of an exact `int` from 0 to 2^128, if its digits can be read directly.
#[inline]
pub fn wide_int(object: &Object) -> Option<u128> {
    let (digits, false) = int_digits(object)? else { return None };
    digits.iter().try_rfold(0_u128, |high, &digit| {
        (high.leading_zeros() >= DIGIT_BITS).then(|| high << DIGIT_BITS | u128::from(digit))
    })
}

/// `object` as a row stores it, if it is `None`, a bool, a float, an int that fits in an `i64`, or
/// `bytes` or an ASCII string of at most [`SHORT_STRING`] bytes.
#[inline(always)]
pub fn plain_scalar<'a>(object: &'a Object) -> Option<Scalar<'a>> {
    let class = object.get_type_ptr();
    if class == &raw mut ffi::PyUnicode_Type {
        let text =
            Text::of(object).filter(|text| text.is_plain() && text.bytes.len() <= SHORT_STRING)?;
        Some(Scalar::Str(text.bytes))
    } else if class == &raw mut ffi::PyLong_Type {
        small_int(object).map(Scalar::Int)
    } else if let Some(bits) = float_bits(object) {
        Some(Scalar::Float(bits.to_le_bytes()))
    } else if class == &raw mut ffi::PyBool_Type {
        Some(Scalar::Bool(object.is(PyBool::new(object.py(), true))))
    } else if object.is_none() {
        Some(Scalar::None)
    } else {
        let bytes = object.cast_exact::<PyBytes>().ok()?.as_bytes();
        (bytes.len() <= SHORT_STRING).then_some(Scalar::Bytes(bytes))
    }
}

/// The bits of an exact `float`.
#[inline]
pub fn float_bits(object: &Object) -> Option<i64> {
    (object.get_type_ptr() == &raw mut ffi::PyFloat_Type).then(|| {
        // SAFETY: it is a float.
        unsafe { (*object.as_ptr().cast::<ffi::PyFloatObject>()).ob_fval.to_bits() as i64 }
    })
}

/// The characters of an exact `str`, or the content of `bytes`. Equal strings have the same width
/// and the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Text<'a> {
    pub bytes: &'a [u8],
    pub width: u8,
    known_plain: Option<bool>,
}

impl<'a> Text<'a> {
    #[inline(always)]
    pub fn of(object: &'a Object) -> Option<Self> {
        let string = object.as_ptr();
        // SAFETY: the type is checked first, and a ready string's characters never move.
        unsafe {
            if object.get_type_ptr() != &raw mut ffi::PyUnicode_Type {
                return None;
            }
            #[cfg(not(Py_3_14))]
            if ffi::PyUnicode_IS_COMPACT_ASCII(string) != 0 {
                let head = string.cast::<ffi::PyASCIIObject>();
                return Some(Self::new(
                    slice::from_raw_parts(head.add(1).cast(), (*head).length as usize),
                    0,
                ));
            }
            if ffi::PyUnicode_READY(string) != 0 {
                return None;
            }
            let width = ffi::PyUnicode_KIND(string) as u8;
            #[cfg(not(Py_3_14))]
            let known_plain = Some(ffi::PyUnicode_IS_ASCII(string) != 0);
            #[cfg(Py_3_14)]
            let known_plain = None;
            let size = ffi::PyUnicode_GET_LENGTH(string) as usize * usize::from(width);
            Some(Self {
                bytes: slice::from_raw_parts(ffi::PyUnicode_DATA(string).cast(), size),
                width,
                known_plain,
            })
        }
    }

    /// The content of an exact `str` or `bytes`.
    #[inline(always)]
    pub fn stored(object: &'a Object) -> Option<Self> {
        Self::of(object)
            .or_else(|| Some(Self::new(object.cast_exact::<PyBytes>().ok()?.as_bytes(), 0)))
    }

    /// `width` is the bytes per character, or 0 for bytes that need no encoding.
    #[inline(always)]
    pub(in crate::raw) fn new(bytes: &'a [u8], width: u8) -> Self {
        Self { bytes, width: width.max(1), known_plain: Some(width == 0) }
    }

    pub(in crate::raw) fn part(self, bytes: Range<usize>) -> Self {
        Self { bytes: &self.bytes[bytes], ..self }
    }

    /// Whether the bytes go into a frame unchanged: ASCII text, or `bytes`.
    #[inline]
    pub fn is_plain(self) -> bool {
        self.known_plain.unwrap_or_else(|| self.width == 1 && self.bytes.is_ascii())
    }

    #[inline]
    pub fn characters(self) -> usize {
        self.bytes.len() >> (self.width / 2)
    }

    /// Whether to store the code points and not UTF-8, which would be slow to encode and save
    /// little.
    #[inline(always)]
    pub fn is_wide(self) -> bool {
        const SAMPLES: usize = 16;
        let is_dense = || {
            let points = self.points::<u16>();
            let samples = (0..SAMPLES).map(|sample| points[sample * points.len() / SAMPLES]);
            samples.filter(|&point| point >= 0x80).count() >= SAMPLES / 3
        };
        self.characters() >= SAMPLES
            && !self.is_plain()
            && (self.width == 1 || (self.width == 2 && is_dense()))
    }

    /// Passes the text to `out` as UTF-8. CPython's encoder would cache a copy inside the string.
    #[inline(always)]
    pub fn encode(self, mut out: impl FnMut(&[u8])) {
        if self.is_plain() { out(self.bytes) } else { self.transcode(out) }
    }

    #[inline(never)]
    fn transcode(self, out: impl FnMut(&[u8])) {
        match self.width {
            1 => text::encode(self.bytes, out),
            2 => text::encode(self.points::<u16>(), out),
            _ => text::encode(self.points::<u32>(), out),
        }
    }

    pub fn encoded_size(self) -> usize {
        match self.width {
            _ if self.is_plain() => self.bytes.len(),
            1 => text::encoded_size(self.bytes),
            2 => text::encoded_size(self.points::<u16>()),
            _ => text::encoded_size(self.points::<u32>()),
        }
    }

    fn points<T: Into<u32>>(self) -> &'a [T] {
        // SAFETY: `T` is always an unsigned integer, for which any bytes are valid.
        unsafe { self.bytes.align_to() }.1
    }
}

/// An exact list or tuple.
#[derive(Clone, Copy)]
pub struct Sequence<'a, 'py>(&'a Object<'py>);

impl<'a, 'py> Sequence<'a, 'py> {
    #[inline]
    pub fn of(object: &'a Object<'py>) -> Option<Self> {
        let class = object.get_type_ptr();
        (class == &raw mut ffi::PyList_Type || class == &raw mut ffi::PyTuple_Type)
            .then_some(Self(object))
    }

    #[inline]
    pub fn kind(self) -> SequenceKind {
        let is_list = self.0.get_type_ptr() == &raw mut ffi::PyList_Type;
        if is_list { SequenceKind::List } else { SequenceKind::Tuple }
    }

    #[inline]
    pub fn len(self) -> usize {
        // SAFETY: lists and tuples have a size.
        unsafe { ffi::Py_SIZE(self.0.as_ptr()) as usize }
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<Object<'py>> {
        // SAFETY: taking a reference runs no code.
        unsafe { self.with_items(|items| items.get(index).cloned()) }
    }

    /// Appends the items in `part`. Returns false if the sequence has become too short.
    #[inline]
    pub fn append_items(self, part: Range<usize>, out: &mut Vec<Object<'py>>) -> bool {
        // SAFETY: taking references runs no code.
        unsafe {
            self.with_items(|items| {
                items.get(part).map(|items| out.extend_from_slice(items)).is_some()
            })
        }
    }

    /// Appends the values in `part`. Returns false unless all exist and are ints that fit in an
    /// `i64`.
    #[inline]
    pub fn append_ints(self, part: Range<usize>, out: &mut Vec<i64>) -> bool {
        // SAFETY: reading a number runs no code.
        unsafe {
            self.with_items(|items| {
                items.get(part).is_some_and(|items| append_all(items, out, small_int))
            })
        }
    }

    /// Like [`Self::append_ints`], for the bits of floats.
    #[inline]
    pub fn append_floats(self, part: Range<usize>, out: &mut Vec<i64>) -> bool {
        // SAFETY: reading a number runs no code.
        unsafe {
            self.with_items(|items| {
                items.get(part).is_some_and(|items| append_all(items, out, float_bits))
            })
        }
    }

    /// # Safety
    /// `read` runs no Python code.
    #[inline(always)]
    pub(super) unsafe fn with_items<R>(self, read: impl FnOnce(&[Object<'py>]) -> R) -> R {
        // SAFETY: the lock keeps other threads from changing the sequence, and `read` does not.
        with_locked(self.0, || read(unsafe { self.items() }))
    }

    /// # Safety
    /// Nothing may change the sequence while the slice is in use.
    #[inline]
    pub(super) unsafe fn items(self) -> &'a [Object<'py>] {
        let object = self.0.as_ptr();
        if self.len() == 0 {
            return &[];
        }
        // SAFETY: both types hold `len` pointers to live objects, and a `Bound` is such a pointer.
        unsafe {
            let first = if self.0.get_type_ptr() == &raw mut ffi::PyList_Type {
                (*object.cast::<ffi::PyListObject>()).ob_item
            } else {
                (&raw mut (*object.cast::<ffi::PyTupleObject>()).ob_item).cast()
            };
            slice::from_raw_parts(first.cast(), self.len())
        }
    }
}

#[inline]
fn append_all(items: &[Object], out: &mut Vec<i64>, read: impl Fn(&Object) -> Option<i64>) -> bool {
    let mut all = true;
    out.extend(items.iter().map(|item| {
        read(item).unwrap_or_else(|| {
            all = false;
            0
        })
    }));
    all
}

/// A stable counting sort of `items` by their `tags`. `next[tag]` is where that tag's items start.
///
/// The references are moved, not cloned: a raised reference count would make an object look shared.
///
/// # Panics
/// If `next` does not match the tags. `items` is then unchanged.
pub fn sort_by_tag(
    items: &mut [Object],
    tags: &[usize],
    next: &mut [usize],
    spare: &mut Vec<i64>,
) -> Result {
    spare.clear();
    spare.checked_reserve(items.len())?;
    spare.resize(items.len(), 0);
    for (item, &tag) in items.iter().zip(&tags[..items.len()]) {
        assert!(
            std::mem::replace(&mut spare[next[tag]], item.as_ptr().expose_provenance() as i64) == 0
        );
        next[tag] += 1;
    }
    for (item, &address) in items.iter_mut().zip(&*spare) {
        // SAFETY: each of the slots took one item, so every reference is still held just once.
        unsafe {
            let object = ptr::with_exposed_provenance_mut(address as usize);
            ptr::write(item, Bound::from_owned_ptr(item.py(), object));
        }
    }
    Ok(())
}

/// Whether the two are equal strings, equal bytes, or equal ints below 2^90.
#[inline]
pub fn same_key(left: &Object, right: &Object) -> bool {
    match (builtin(left), builtin(right)) {
        (Builtin::Str, Builtin::Str) => left.is(right) || Text::of(left) == Text::of(right),
        (Builtin::Int, Builtin::Int) => {
            int_value(left).is_some() && int_value(left) == int_value(right)
        }
        (Builtin::Bytes, Builtin::Bytes) => left.extract::<&[u8]>().ok() == right.extract().ok(),
        _ => false,
    }
}

/// Python's hash of a string, which it caches, or of bytes or an int; 0 for anything else.
#[inline(always)]
pub fn key_hash(key: &Object) -> u64 {
    if key.get_type_ptr() == &raw mut ffi::PyUnicode_Type {
        // SAFETY: every string starts with these fields.
        let cached = unsafe { (*key.as_ptr().cast::<ffi::PyASCIIObject>()).hash };
        if cached != -1 {
            return cached as u64;
        }
    } else if !matches!(builtin(key), Builtin::Int | Builtin::Bytes) {
        return 0;
    }
    // SAFETY: these types hash without failing or running code.
    unsafe { ffi::PyObject_Hash(key.as_ptr()) as u64 }
}
