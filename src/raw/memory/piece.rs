//! A *piece*: one range of a planned frame, and the memory that it will be copied from.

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
    prefetch_wrapped,
};

const MOVED: &str = "an array was resized or moved while the tree was being packed";

pub struct Piece {
    /// The offset of the piece in the frame. During planning, it is relative to the piece's
    /// section: the structure for a string, and the data for an array.
    pub offset: usize,
    size: usize,
    address: usize,
    /// The object that keeps the memory alive. If there is none, `detail` or the enclosing image
    /// owns the memory.
    owner: Option<Py<PyAny>>,
    stability: Stability,
    /// How the bytes are produced. `None` means contiguous host memory, the common case.
    detail: Option<Box<Detail>>,
}

/// Whether Python code can reallocate the owner's memory, and how to check for that.
#[derive(Clone, Copy)]
enum Stability {
    /// The memory stays in place for as long as the owner lives.
    Fixed,
    /// The owner is a NumPy array, whose address and size are compared with the planned ones.
    Array,
    /// The owner is an array of this library, which is asked whether the memory is still there.
    Movable(Library),
    /// The same for device memory, which only the download reads.
    MovableOnDevice(Library),
}

enum Detail {
    /// A host array that is strided, or whose items have padding. The bytes of an item at which
    /// `mask` is zero are padding, and are stored as zeros.
    Strided {
        strided: Option<Strided>,
        mask: Option<Arc<Vec<u8>>>,
    },
    /// An array in device memory, which the CUDA layer copies.
    Device {
        device: u32,
        library: Library,
        strided: Option<Strided>,
    },
    Texts(Texts),
    /// An array that is not copied, because the sender writes it in place later.
    Blank,
    Owned(#[expect(dead_code, reason = "held for its drop")] Vec<u8>),
}

/// An array in device memory, for which the frame has a hole.
pub struct Hole<'a> {
    pub address: usize,
    pub device: u32,
    pub library: Library,
    /// Unless it is contiguous: the size of its contiguous runs, and the length and stride of each
    /// axis, innermost first.
    pub strided: Option<(usize, &'a [(usize, isize)])>,
    pub owner: Option<&'a Py<PyAny>>,
}

impl Piece {
    /// Pushes the piece of a NumPy array. `order` is from the array's current signature. The piece
    /// is constructed in the vector, because returning it by value stalls the loop over a long list
    /// of arrays.
    ///
    /// # Panics
    /// If `pieces` has no spare capacity.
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
            _ if is_dense => strided_detail(None, mask),
            _ => strided_detail(Strided::new(item_size, shape, array.strides()), mask),
        };
        let owner = Some(array.0.clone().unbind());
        let piece = Self {
            offset: 0,
            size,
            address: array.address(),
            owner,
            stability: Stability::Array,
            detail,
        };
        pieces.spare_capacity_mut()[0].write(piece);
        // SAFETY: one more piece was just written.
        unsafe { pieces.set_len(pieces.len() + 1) };
    }

    /// The piece of a non-NumPy array. `order` is the array's axis order, and `style` is the parsed
    /// form of `array.style`.
    #[inline(always)]
    pub fn of_foreign(
        array: &Foreign,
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
            None => strided_detail(strided, mask),
            Some(device) => Some(Box::new(Detail::Device { device, library, strided })),
        };
        let stability = match device {
            _ if !is_movable || size == 0 => Stability::Fixed,
            None => Stability::Movable(library),
            Some(_) => Stability::MovableOnDevice(library),
        };
        let (address, owner) = (array.address(), Some(array.owner.clone().unbind()));
        Self { offset: 0, size, address, owner, stability, detail }
    }

    /// The piece of a `bytes` object, or of an ASCII or wide string, whose memory is stored as it
    /// is and never changes. Returns `None` for any other object.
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

    /// A piece that has no owner. The caller must keep `bytes` alive.
    #[inline]
    pub(in crate::raw) fn unowned(offset: usize, bytes: &[u8]) -> Self {
        let address = bytes.as_ptr().expose_provenance();
        Self {
            offset,
            size: bytes.len(),
            address,
            owner: None,
            stability: Stability::Fixed,
            detail: None,
        }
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
    pub fn hole(&self) -> Option<Hole<'_>> {
        let &Detail::Device { device, library, ref strided } = self.detail.as_deref()? else {
            return None;
        };
        let (strided, owner) = (strided.as_ref().map(Strided::layout), self.owner.as_ref());
        Some(Hole { address: self.address, device, library, strided, owner })
    }

    /// Whether [`Piece::lend`] works.
    pub fn is_lendable(&self) -> bool {
        // A library can free a movable array's memory at any time, as torch's `share_memory_` does.
        self.detail.is_none()
            && self.owner.is_some()
            && !matches!(self.stability, Stability::Movable(_))
    }

    /// A read-only memoryview of the piece's memory, without a copy.
    ///
    /// # Panics
    /// If the piece is not lendable.
    pub fn lend<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        let owner = self.owner.as_ref().filter(|_| self.is_lendable()).expect("it is lendable");
        Self::check_unmoved(py, slice::from_ref(self))?;
        // SAFETY: the owner holds these contiguous bytes, and the manual tells callers not to
        // resize it.
        unsafe { Memory::lend(py, self.address..self.address + self.size, false, owner) }
    }

    pub fn overlaps(&self, addresses: &Range<usize>) -> bool {
        let own = self.extent();
        self.size > 0 && own.start < addresses.end && addresses.start < own.end
    }

    /// Fails if a host array was reallocated, as by NumPy's `resize(refcheck=False)`.
    #[inline]
    pub(in crate::raw) fn check_unmoved(py: Python, pieces: &[Self]) -> PyResult<()> {
        let mut any_movable = false;
        let mut are_arrays_unmoved = || {
            pieces
                .iter()
                .enumerate()
                .all(|(index, piece)| {
                    if let Some(owner) =
                        pieces.get(index + AHEAD).and_then(|later| later.owner.as_ref())
                    {
                        prefetch(slice::from_ref(owner.bind(py)), 0);
                    }
                    any_movable |= matches!(piece.stability, Stability::Movable(_));
                    let array = || Array::of(piece.owner.as_ref()?.bind(py));
                    let is_same =
                        |now: Array| now.address() == piece.address && now.size() == piece.size;
                    !matches!(piece.stability, Stability::Array) || array().is_some_and(is_same)
                })
                .then_some(any_movable)
        };
        // Asking a library runs Python code, so check the NumPy arrays again afterwards.
        match are_arrays_unmoved() {
            Some(false) => Ok(()),
            Some(true) if Self::are_held(py, pieces, false)? && are_arrays_unmoved().is_some() => {
                Ok(())
            }
            _ => Err(refusal(MOVED)),
        }
    }

    /// Fails if a device array was reallocated. Call this just before the holes are downloaded.
    pub fn check_holes_unmoved(py: Python, pieces: &[Self]) -> PyResult<()> {
        if Self::are_held(py, pieces, true)? { Ok(()) } else { Err(refusal(MOVED)) }
    }

    /// Whether every movable array on the host, or `on_device`, still holds its memory. A library's
    /// `Exchange` checks the owners that it knows. For the others, each library is called once.
    fn are_held(py: Python, pieces: &[Self], on_device: bool) -> PyResult<bool> {
        let movable = || {
            pieces.iter().filter_map(|piece| match piece.stability {
                Stability::Movable(library) if !on_device => {
                    Some((library.0, piece.owner.as_ref()?, piece))
                }
                Stability::MovableOnDevice(library) if on_device => {
                    Some((library.0, piece.owner.as_ref()?, piece))
                }
                _ => None,
            })
        };
        let codes = || movable().map(|(code, ..)| code);
        let (mut claims, mut next) = (Vec::new(), codes().min());
        while let Some(code) = next {
            let exchange = libraries::exchange(py, Library(code))?;
            claims.clear();
            let own = || movable().filter(|&(own, ..)| own == code);
            let mut later = own().skip(AHEAD / 4);
            for (_, owner, piece) in own() {
                if let Some((_, later, _)) = later.next() {
                    prefetch_wrapped(later.bind(py));
                }
                let (owner, extent) = (owner.bind(py), piece.extent());
                match exchange
                    .and_then(|exchange| exchange.still_owns(owner, &extent))
                    .transpose()?
                {
                    Some(true) => {}
                    Some(false) => return Ok(false),
                    None => claims.add((owner, extent)).map_err(out_of_memory)?,
                }
            }
            if !claims.is_empty() && !libraries::holds(py, code, &claims)? {
                return Ok(false);
            }
            next = codes().filter(|&other| other > code).min();
        }
        Ok(true)
    }

    /// The CRC of the piece's current content.
    pub fn checksum(&self, py: Python) -> PyResult<u32> {
        const STEP: usize = 64 << 10;
        Self::check_unmoved(py, slice::from_ref(self))?;
        if self.detail.is_none() && self.size > 0 {
            let first = ptr::with_exposed_provenance(self.address);
            // SAFETY: the owner holds these contiguous bytes. If they change meanwhile, only the
            // CRC is affected.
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

    /// The range of addresses that the piece is copied from.
    pub fn extent(&self) -> Range<usize> {
        match self.detail.as_deref() {
            Some(
                Detail::Strided { strided: Some(strided), .. }
                | Detail::Device { strided: Some(strided), .. },
            ) => strided.extent(self.address),
            // Strings are immutable and blanks have no memory, so neither can overlap a writable
            // buffer.
            Some(Detail::Texts(_) | Detail::Blank) => 0..0,
            _ => self.address..self.address + self.size,
        }
    }

    /// Drops the piece. This is faster than `drop`, which has to look up whether the thread holds
    /// the GIL.
    #[inline]
    pub(in crate::raw) fn release(self, py: Python) {
        if let Some(owner) = self.owner {
            owner.drop_ref(py);
        } else if let Some(Detail::Texts(texts)) = self.detail.map(|detail| *detail) {
            texts.release(py);
        }
    }

    /// Fills `out` with the piece's bytes from `skip` on. For a device array or a blank, `out` is
    /// left as it is.
    #[inline]
    pub(in crate::raw) fn write(&self, skip: usize, mut out: Destination) {
        assert!(skip + out.len() <= self.size);
        let first = ptr::with_exposed_provenance::<u8>(self.address);
        // SAFETY: the owner keeps the memory alive, the assertion keeps the read inside it, and the
        // callers have refused any destination that overlaps it.
        unsafe {
            match self.detail.as_deref() {
                None | Some(Detail::Owned(_)) => out.write(first.add(skip)),
                Some(Detail::Device { .. } | Detail::Blank) => {}
                Some(Detail::Texts(texts)) => texts.write(skip, out),
                Some(Detail::Strided { strided, mask }) => {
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
fn strided_detail(strided: Option<Strided>, mask: Option<&Arc<Vec<u8>>>) -> Option<Box<Detail>> {
    (strided.is_some() || mask.is_some())
        .then(|| Box::new(Detail::Strided { strided, mask: mask.cloned() }))
}
