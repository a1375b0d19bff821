//! Strings and bytes that are copied from their objects straight into the frame, with no buffer
//! between.

use std::{ptr, slice};

use pyo3::prelude::*;
use treepack_format::grow::{Grow, NoMemory};

use crate::raw::{Destination, Object, Text};

/// A batch of strings, or of slices of strings, that are adjacent in the frame.
#[derive(Default)]
pub struct Texts {
    slices: Vec<Slice>,
    size: usize,
}

struct Slice {
    /// The `str` or `bytes` object. It is immutable, so its characters do not change or move.
    owner: Py<PyAny>,
    address: usize,
    length: u32,
    /// The bytes per character of text that must be encoded as UTF-8, or 0 if the bytes are copied
    /// as they are.
    width: u8,
}

impl Texts {
    /// The size at which a batch is full. Writing any range of a batch may encode the whole batch,
    /// so batches are kept small.
    const MAX_SIZE: usize = 16 << 10;

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.slices.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.size >= Self::MAX_SIZE || self.slices.len() >= 1024
    }

    /// Adds `mark`, the prefix of the wide text of `object`.
    pub fn add_mark(&mut self, object: &Object, mark: &'static [u8]) -> Result<(), NoMemory> {
        let (owner, address) = (object.clone().unbind(), mark.as_ptr().expose_provenance());
        self.size += mark.len();
        self.slices.add(Slice { owner, address, length: mark.len() as u32, width: 0 })
    }

    /// Adds the characters of a `str` or `bytes` object from byte `start` on, but at most
    /// [`Texts::MAX_SIZE`] bytes. If any remain, returns the `start` for the next call.
    pub fn add(
        &mut self,
        object: &Object,
        start: usize,
        is_wide: bool,
    ) -> Result<Option<usize>, NoMemory> {
        let Some(whole) = Text::stored(object) else { return Ok(None) };
        let end = whole.bytes.len().min(start + Self::MAX_SIZE);
        // Test only this slice, because on Python 3.14 `is_plain` scans the characters.
        let is_plain = is_wide || whole.part(start..end).is_plain();
        let text = Text::new(&whole.bytes[start..end], if is_plain { 0 } else { whole.width });
        self.slices.add(Slice {
            owner: object.clone().unbind(),
            address: text.bytes.as_ptr().expose_provenance(),
            length: text.bytes.len() as u32,
            width: if is_plain { 0 } else { whole.width },
        })?;
        self.size += text.encoded_size();
        Ok((end < whole.bytes.len()).then_some(end))
    }

    /// Fills `out` with the stored bytes from `skip` on.
    pub(in crate::raw) fn write(&self, mut skip: usize, mut out: Destination) {
        for &Slice { address, length, width, .. } in &self.slices {
            // SAFETY: the owner keeps these bytes alive and unchanged.
            let bytes = unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(address), length as usize)
            };
            Text::new(bytes, width).encode(|bytes| {
                let passed = skip.min(bytes.len());
                let mut out = out.take(out.len().min(bytes.len() - passed));
                skip -= passed;
                // SAFETY: `out` is no longer than the remaining bytes, and a string cannot overlap
                // a writable buffer.
                unsafe { out.write(bytes[passed..].as_ptr()) };
            });
            if out.len() == 0 {
                break;
            }
        }
    }

    pub(in crate::raw) fn release(self, py: Python) {
        self.slices.into_iter().for_each(|slice| slice.owner.drop_ref(py));
    }
}
