//! Strings and bytes that go from their objects straight into the frame, with no copy between.

use std::{ptr, slice};

use pyo3::prelude::*;
use treepack_format::grow::{Grow, NoMemory};

use crate::raw::{Destination, Object, Text};

/// Some neighbours in a blob, or parts of them.
#[derive(Default)]
pub struct Texts {
    parts: Vec<Part>,
    size: usize,
}

struct Part {
    /// Immutable, so the characters stay as they are.
    owner: Py<PyAny>,
    address: usize,
    length: u32,
    /// 0 if the bytes are stored as they are.
    width: u8,
}

impl Texts {
    /// Filling a part of one may encode all of it, so none grows much past this.
    const FULL: usize = 16 << 10;

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.size >= Self::FULL || self.parts.len() >= 1024
    }

    /// Adds the mark that the wide text of `object` starts with.
    pub fn add_mark(&mut self, object: &Object, mark: &'static [u8]) -> Result<(), NoMemory> {
        let (owner, address) = (object.clone().unbind(), mark.as_ptr().expose_provenance());
        self.size += mark.len();
        self.parts.add(Part { owner, address, length: mark.len() as u32, width: 0 })
    }

    /// Adds the characters of a `str` or `bytes` from byte `start` on, or the first so many of
    /// them. Returns where to go on if there are more.
    pub fn add(
        &mut self,
        object: &Object,
        start: usize,
        is_wide: bool,
    ) -> Result<Option<usize>, NoMemory> {
        let Some(whole) = Text::stored(object) else { return Ok(None) };
        let end = whole.bytes.len().min(start + Self::FULL);
        // Of this part alone: on Python 3.14, asking scans the characters.
        let is_plain = is_wide || whole.part(start..end).is_plain();
        let text = Text::new(&whole.bytes[start..end], if is_plain { 0 } else { whole.width });
        self.parts.add(Part {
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
        for &Part { address, length, width, .. } in &self.parts {
            // SAFETY: the owner keeps these bytes alive and unchanged.
            let bytes = unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(address), length as usize)
            };
            Text::new(bytes, width).encode(|bytes| {
                let passed = skip.min(bytes.len());
                let mut out = out.take(out.len().min(bytes.len() - passed));
                skip -= passed;
                // SAFETY: `out` is no longer than the rest of the bytes, and is not one of them.
                unsafe { out.write(bytes[passed..].as_ptr()) };
            });
            if out.len() == 0 {
                break;
            }
        }
    }

    pub(in crate::raw) fn release(self, py: Python) {
        self.parts.into_iter().for_each(|part| part.owner.drop_ref(py));
    }
}
