//! One run of a frame's bytes, and the memory that it will be copied from.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use treepack_format::grow::Grow;
use treepack_format::{ArrayBytes, Library};

use crate::errors::{out_of_memory, refusal};
use crate::libraries::{self, Style};
use crate::raw::numpy::strided::Strided;
use crate::raw::{
    AHEAD, Array, Destination, Foreign, Memory, Object, Order, Source, Text, Texts, prefetch,
};

pub struct Piece {
    /// Where it goes.
    pub offset: usize,
    size: usize,
    address: usize,
    /// Keeps the memory alive. With none, the detail or the image around the piece does.
    owner: Option<Py<PyAny>>,
    hold: Hold,
    /// `None` for adjacent host bytes, the common case.
    detail: Option<Box<Detail>>,
}

/// How the owner holds the memory. Python code can take it from all but the first.
#[derive(Clone, Copy)]
enum Hold {
    Firm,
    /// The owner is the NumPy array.
    Array,
    /// The owner is of this library, which is asked.
    Movable(Library),
}

enum Detail {
    /// Bytes of an item where `mask` is zero are padding, and are stored as zero.
    Gathered {
        strided: Option<Strided>,
        mask: Option<Arc<Vec<u8>>>,
    },
    Device {
        device: u32,
        library: Library,
        dense: bool,
    },
    Texts(Texts),
    /// Left for the sender to write in place.
    Blank,
    Owned(#[expect(dead_code, reason = "held for its drop")] Vec<u8>),
}

impl Piece {
    /// Made in place: returning it would stall the loop over a long list of arrays. `order` is that
    /// of the array's present signature.
    ///
    /// # Panics
    /// If `pieces` has no room for it.
    #[inline(always)]
    pub fn push_array(
        pieces: &mut Vec<Self>,
        array: Array,
        order: Order,
        mask: Option<&Arc<Vec<u8>>>,
    ) {
        let (item_size, shape) = (array.item_size(), array.shape());
        let size = array.size();
        let is_dense = array.is_c_contiguous() || order != Order::C;
        let detail = match mask {
            None if is_dense => None,
            _ if is_dense => gathered(None, mask),
            _ => gathered(Strided::new(item_size, shape, array.strides()), mask),
        };
        let owner = Some(array.0.clone().unbind());
        let piece =
            Self { offset: 0, size, address: array.address(), owner, hold: Hold::Array, detail };
        pieces.spare_capacity_mut()[0].write(piece);
        // SAFETY: one more piece was just written.
        unsafe { pieces.set_len(pieces.len() + 1) };
    }

    /// `order` is that of the array, and `style` is what its own stands for.
    #[inline(always)]
    pub fn of_foreign(
        array: Foreign,
        (style, order): (&Style, Order),
        item_size: usize,
        mask: Option<&Arc<Vec<u8>>>,
    ) -> Self {
        let Style { library, device, is_movable, .. } = *style;
        let size = array.shape().iter().product::<usize>().saturating_mul(item_size);
        let strided = array
            .strides()
            .filter(|_| order == Order::C)
            .and_then(|strides| Strided::new(item_size, array.shape(), strides));
        let detail = match device {
            _ if size == 0 => None,
            _ if style.is_blank => Some(Box::new(Detail::Blank)),
            None => gathered(strided, mask),
            Some(device) => {
                Some(Box::new(Detail::Device { device, library, dense: strided.is_none() }))
            }
        };
        let hold = if is_movable && size > 0 { Hold::Movable(library) } else { Hold::Firm };
        let (address, owner) = (array.address(), Some(array.into_owner().unbind()));
        Self { offset: 0, size, address, owner, hold, detail }
    }

    /// The content of a `bytes` object, or of a string that is ASCII or wide, which never changes.
    pub fn of_immutable(object: &Object) -> Option<Self> {
        let bytes = Text::stored(object).filter(|text| text.is_plain() || text.is_wide())?.bytes;
        Some(Self { owner: Some(object.clone().unbind()), ..Self::unowned(0, bytes) })
    }

    pub fn of_texts(texts: Texts) -> Self {
        let size = texts.size();
        Self { size, detail: Some(Box::new(Detail::Texts(texts))), ..Self::unowned(0, &[]) }
    }

    pub fn blank(size: usize) -> Self {
        Self { size, detail: Some(Box::new(Detail::Blank)), ..Self::unowned(0, &[]) }
    }

    pub fn is_blank(&self) -> bool {
        matches!(self.detail.as_deref(), Some(Detail::Blank))
    }

    pub fn of_source(py: Python, source: &Source) -> Self {
        Self { owner: Some(source.owner().clone_ref(py)), ..Self::unowned(0, source.bytes()) }
    }

    pub fn owned(offset: usize, bytes: Vec<u8>) -> Self {
        let piece = Self::unowned(offset, &bytes);
        Self { detail: Some(Box::new(Detail::Owned(bytes))), ..piece }
    }

    /// The caller keeps `bytes` alive.
    #[inline]
    pub(in crate::raw) fn unowned(offset: usize, bytes: &[u8]) -> Self {
        let address = bytes.as_ptr().expose_provenance();
        Self { offset, size: bytes.len(), address, owner: None, hold: Hold::Firm, detail: None }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.size
    }

    #[inline]
    pub fn is_of(&self, owner: &Object) -> bool {
        self.owner.as_ref().is_some_and(|own| own.is(owner))
    }

    /// For bytes on a device: their row in the staging layer's table, and their array.
    pub fn hole(&self) -> Option<([usize; 6], &Py<PyAny>)> {
        let Detail::Device { device, library, dense } = **self.detail.as_ref()? else {
            return None;
        };
        let row =
            [self.offset, self.size, self.address, device as usize, library.0.into(), dense.into()];
        Some((row, self.owner.as_ref()?))
    }

    /// Whether [`Piece::lend`] works.
    pub fn is_lendable(&self) -> bool {
        // A library can take a movable array's memory at any time, as torch's `share_memory_` does.
        self.detail.is_none() && self.owner.is_some() && !matches!(self.hold, Hold::Movable(_))
    }

    /// A read-only memoryview of the very bytes.
    ///
    /// # Panics
    /// If it is not lendable.
    pub fn lend<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let owner = self.owner.as_ref().filter(|_| self.is_lendable()).expect("it is lendable");
        Self::check_unmoved(py, slice::from_ref(self))?;
        // SAFETY: the owner has these adjacent bytes, and callers are told not to move it.
        unsafe { Memory::lend(py, self.address..self.address + self.size, false, owner) }
    }

    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let own = self.extent();
        self.size > 0 && own.start < addresses.end && addresses.start < own.end
    }

    /// Fails if an array was given other memory, as by NumPy's `resize(refcheck=False)`.
    #[inline]
    pub(in crate::raw) fn check_unmoved(py: Python, pieces: &[Self]) -> PyResult<()> {
        let mut any_movable = false;
        let mut are_arrays_unmoved = || {
            pieces
                .iter()
                .enumerate()
                .all(|(index, piece)| {
                    if let Some(owner) = pieces.get(index + AHEAD).and_then(|it| it.owner.as_ref())
                    {
                        prefetch(slice::from_ref(owner.bind(py)), 0);
                    }
                    any_movable |= matches!(piece.hold, Hold::Movable(_));
                    let array = || Array::of(piece.owner.as_ref()?.bind(py));
                    let is_same =
                        |it: Array| it.address() == piece.address && it.size() == piece.size;
                    !matches!(piece.hold, Hold::Array) || array().is_some_and(is_same)
                })
                .then_some(any_movable)
        };
        // Asking a library runs Python code, so NumPy's arrays are then looked at again.
        match are_arrays_unmoved() {
            Some(false) => Ok(()),
            Some(true) if Self::are_held(py, pieces)? && are_arrays_unmoved().is_some() => Ok(()),
            _ => Err(refusal("an array was resized or moved while the tree was being packed")),
        }
    }

    /// Asks each library about all of its movable arrays at once.
    fn are_held(py: Python, pieces: &[Self]) -> PyResult<bool> {
        let library_of = |piece: &Self| match piece.hold {
            Hold::Movable(library) => Some(library.0),
            _ => None,
        };
        let (mut claims, mut next) = (Vec::new(), pieces.iter().filter_map(library_of).min());
        claims.checked_reserve(pieces.len()).map_err(out_of_memory)?;
        while let Some(code) = next {
            let own = pieces.iter().filter(|piece| library_of(piece) == next);
            claims.clear();
            claims.extend(own.filter_map(|it| Some((it.owner.as_ref()?.bind(py), it.extent()))));
            if !libraries::holds(py, code, &claims)? {
                return Ok(false);
            }
            next = pieces.iter().filter_map(library_of).filter(|&other| other > code).min();
        }
        Ok(true)
    }

    /// The CRC of its bytes as they are now.
    pub fn checksum(&self, py: Python) -> PyResult<u32> {
        const STEP: usize = 64 << 10;
        Self::check_unmoved(py, slice::from_ref(self))?;
        if self.detail.is_none() && self.size > 0 {
            let first = ptr::with_exposed_provenance(self.address);
            // SAFETY: the owner has these adjacent bytes. They may change, which a CRC allows for.
            let bytes = unsafe { slice::from_raw_parts(first, self.size) };
            return Ok(crate::raw::checksum(py, bytes)?.finalize());
        }
        let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; STEP.min(self.size)]);
        for skip in (0..self.size).step_by(STEP) {
            let part = &mut buffer[..STEP.min(self.size - skip)];
            self.write(skip, Destination::from(&mut *part));
            hasher.update(part);
        }
        Ok(hasher.finalize())
    }

    /// The addresses that it is read from.
    pub fn extent(&self) -> Range<usize> {
        match self.detail.as_deref() {
            Some(Detail::Gathered { strided: Some(strided), .. }) => strided.extent(self.address),
            // No writable buffer is a part of a string.
            Some(Detail::Texts(_) | Detail::Blank) => 0..0,
            _ => self.address..self.address + self.size,
        }
    }

    /// Quicker than a drop, which must ask whether the thread holds the GIL.
    #[inline]
    pub(in crate::raw) fn release(self, py: Python) {
        if let Some(owner) = self.owner {
            owner.drop_ref(py);
        } else if let Some(Detail::Texts(texts)) = self.detail.map(|detail| *detail) {
            texts.release(py);
        }
    }

    /// Fills `out` with the bytes from `skip` on. Device bytes and blanks are left as they are.
    #[inline]
    pub(in crate::raw) fn write(&self, skip: usize, mut out: Destination) {
        assert!(skip + out.len() <= self.size);
        let first = ptr::with_exposed_provenance::<u8>(self.address);
        // SAFETY: the memory is kept alive and has these bytes, and a destination that overlaps
        // it was refused.
        unsafe {
            match self.detail.as_deref() {
                None | Some(Detail::Owned(_)) => out.write(first.add(skip)),
                Some(Detail::Device { .. } | Detail::Blank) => {}
                Some(Detail::Texts(texts)) => texts.write(skip, out),
                Some(Detail::Gathered { strided, mask }) => {
                    let (to, size) = (out.as_mut_ptr(), out.len());
                    match strided {
                        Some(strided) => strided.gather(first, skip, to, size),
                        None => out.write(first.add(skip)),
                    }
                    if let Some(mask) = mask {
                        let masks = mask[skip % mask.len()..].iter().chain(mask.iter().cycle());
                        let bytes = slice::from_raw_parts_mut(to, size);
                        bytes.iter_mut().zip(masks).for_each(|(byte, mask)| *byte &= mask);
                    }
                }
            }
        }
    }
}

impl ArrayBytes for Piece {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn set_offset(&mut self, offset: usize) {
        self.offset = offset;
    }
}

#[inline]
fn gathered(strided: Option<Strided>, mask: Option<&Arc<Vec<u8>>>) -> Option<Box<Detail>> {
    (strided.is_some() || mask.is_some())
        .then(|| Box::new(Detail::Gathered { strided, mask: mask.cloned() }))
}
