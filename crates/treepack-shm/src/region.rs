//! One process's mappings of the file.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::layout::{
    BROADCAST_MAGIC, Block, DESCRIPTOR, Header, LISTED, MAGIC, MAX_BLOCKS, PAGE, PAYLOAD_START,
    PINNED_MAGIC, TABLE_START, TOPIC_START, Topic,
};
use crate::sys::{HUGE_PAGE, Mapping};
use crate::{Error, Result, sys};

/// Payloads lie in segments that double in size. Each is mapped on first use and never moves, and
/// where it lies follows from its number, so growing needs no agreement between processes.
const FIRST_SEGMENT: u64 = 16 << 20;
const SEGMENTS: usize = 32;

pub struct Region {
    pub file: File,
    control: Mapping,
    is_broadcast: bool,
    /// Not `OnceLock`s, which a fork could catch half initialised.
    segments: [AtomicPtr<Mapping>; SEGMENTS],
}

impl Region {
    /// Lays out an empty file that nobody else has yet.
    pub fn create(file: File, capacity: u64, max_bytes: u64, magic: u64) -> Result<Self> {
        sys::commit(&file, 0, TABLE_START)?;
        let mut region = Self::map(file)?;
        if magic == BROADCAST_MAGIC {
            sys::commit(&region.file, TOPIC_START, size_of::<Topic>() as u64)?;
            region.is_broadcast = true;
        }
        let header = region.header();
        header.id.set(sys::random()?);
        header.capacity.set(capacity);
        header.max_bytes.set(max_bytes);
        header.extent.set(PAYLOAD_START);
        header.magic.set(magic);
        Ok(region)
    }

    /// The channel's ID, read without touching a file that may be something else.
    pub fn identify(file: &File) -> Result<Option<u64>> {
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() < TABLE_START {
            return Ok(None);
        }
        let word_at = |offset| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, offset).map(|()| u64::from_ne_bytes(bytes))
        };
        if ![MAGIC, PINNED_MAGIC, BROADCAST_MAGIC].contains(&word_at(0)?) {
            return Ok(None);
        }
        Ok(Some(word_at(8)?))
    }

    /// The file must be a channel: see `identify`.
    pub fn map(file: File) -> Result<Self> {
        let control = Mapping::new(&file, 0, PAYLOAD_START)?;
        let mut region = Self { control, file, is_broadcast: false, segments: Default::default() };
        region.is_broadcast = region.header().magic.get() == BROADCAST_MAGIC;
        Ok(region)
    }

    #[inline]
    pub fn topic(&self) -> Option<&Topic> {
        // SAFETY: as for the header; a broadcast has memory there.
        self.is_broadcast
            .then(|| unsafe { &*self.control.as_ptr().add(TOPIC_START as usize).cast() })
    }

    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is larger than a header and lives as long as `self`. A header is all
        // atomics, so any bytes are valid and other processes may write them.
        unsafe { &*self.control.as_ptr().cast() }
    }

    #[inline]
    pub fn block(&self, index: u64) -> &Block {
        assert!(index <= MAX_BLOCKS);
        // SAFETY: as for the header; the mapping covers descriptors up to `MAX_BLOCKS`.
        unsafe { &*self.control.as_ptr().add(descriptor_offset(index) as usize).cast() }
    }

    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = (u64, &Block)> {
        (1..=self.header().blocks.get()).map(|index| (index, self.block(index)))
    }

    /// The address of a block's payload, valid for its whole size while `self` lives.
    #[inline]
    pub fn payload(&self, block: &Block) -> Result<NonNull<u8>> {
        let (number, start, size) = segment_of(block.offset());
        let within = block.offset() - start;
        assert!(within + block.size() <= size);
        let mut mapping = self.segments[number].load(Acquire);
        if mapping.is_null() {
            mapping = self.map_segment(number, start, size)?;
        }
        // SAFETY: a stored mapping is freed only with `self`, is not at null, and is `size` long.
        Ok(unsafe { NonNull::new_unchecked((*mapping).as_ptr().add(within as usize)) })
    }

    /// Starts fetching a queued message, and the descriptor after it, from another core's cache.
    /// Needs no lock: if the queue moves on meanwhile, the wrong lines are fetched.
    #[inline]
    pub fn prefetch(&self, index: u64) {
        let block = self.block(index);
        let after = self.block(block.link.get() & !LISTED);
        sys::prefetch(ptr::from_ref(after).cast(), DESCRIPTOR);
        if let Ok(start) = self.payload(block) {
            sys::prefetch(start.as_ptr(), block.length.get().min(PAGE));
        }
    }

    #[cold]
    fn map_segment(&self, number: usize, start: u64, size: u64) -> Result<*mut Mapping> {
        let mapping =
            Mapping::new(&self.file, start, size).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => Error::NoAddressSpace { needed: size },
                _ => error.into(),
            })?;
        let ours = Box::into_raw(Box::new(mapping));
        match self.segments[number].compare_exchange(ptr::null_mut(), ours, AcqRel, Acquire) {
            Ok(_) => Ok(ours),
            Err(theirs) => {
                // SAFETY: made by `into_raw` above, and never shared.
                drop(unsafe { Box::from_raw(ours) });
                Ok(theirs)
            }
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        for mapping in &mut self.segments {
            if !mapping.get_mut().is_null() {
                // SAFETY: made by `into_raw` in `map_segment`, and nothing borrows `self` now.
                drop(unsafe { Box::from_raw(*mapping.get_mut()) });
            }
        }
    }
}

pub fn descriptor_offset(index: u64) -> u64 {
    TABLE_START + index * DESCRIPTOR
}

/// The number, start and size of the segment that holds `offset`.
fn segment_of(offset: u64) -> (usize, u64, u64) {
    let number = ((offset - PAYLOAD_START) / FIRST_SEGMENT + 1).ilog2();
    let size = FIRST_SEGMENT << number;
    (number as usize, PAYLOAD_START + size - FIRST_SEGMENT, size)
}

/// The first place from `extent` on where `size` bytes lie within one segment, and are aligned
/// as far as a huge page.
pub fn place_after(extent: u64, size: u64) -> u64 {
    let mut offset = extent.next_multiple_of(size.min(HUGE_PAGE));
    loop {
        let (_, start, length) = segment_of(offset);
        if offset + size <= start + length {
            return offset;
        }
        offset = start + length;
    }
}
