//! The memory of a message of a channel.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use treepack_shm::{Backing, Draft, Lease};

/// A shorter message is copied out of shared memory, so that small arrays that are kept hold no block.
pub const COPIED_BELOW: usize = 4096;
/// From about this size malloc leaves its fast path, so one allocation is kept for the next copy.
const RECYCLED_FROM: usize = 1024;

thread_local! {
    static SPARE: Cell<Vec<u128>> = const { Cell::new(Vec::new()) };
}

/// Writable bytes, and what keeps them valid. They are reused once this is dropped.
pub struct Message {
    pub(super) addresses: Range<usize>,
    keeper: Keeper,
}

enum Keeper {
    Received(Lease),
    Reserved(#[expect(dead_code, reason = "held for its drop")] Arc<Lease>),
    Unsent(
        #[expect(dead_code, reason = "held for its drop")] Arc<dyn Send + Sync>,
        Option<Box<Backing>>,
    ),
    /// In units that are aligned for any dtype.
    Copied(Vec<u128>),
}

impl Message {
    pub(super) fn backing(&self) -> Option<Backing> {
        match &self.keeper {
            Keeper::Received(lease) => lease.backing(),
            Keeper::Unsent(_, backing) => backing.as_deref().cloned(),
            Keeper::Reserved(_) | Keeper::Copied(_) => None,
        }
    }
}

impl From<Lease> for Message {
    #[inline]
    fn from(lease: Lease) -> Self {
        let (first, size) = (lease.as_ptr().cast::<u8>().as_ptr(), lease.as_ptr().len());
        let of = |first: *mut u8| first.expose_provenance()..first.addr() + size;
        if size >= COPIED_BELOW {
            return Self { addresses: of(first), keeper: Keeper::Received(lease) };
        }
        let mut room = if size >= RECYCLED_FROM { SPARE.take() } else { Vec::new() };
        room.reserve_exact(size.div_ceil(size_of::<u128>()));
        let copy = room.as_mut_ptr().cast::<u8>();
        // SAFETY: the lease covers `size` bytes, and the vector has room for them.
        unsafe { copy.copy_from_nonoverlapping(first, size) };
        Self { addresses: of(copy), keeper: Keeper::Copied(room) }
    }
}

/// Never copied, since its writer is yet to fill it.
impl From<Arc<Lease>> for Message {
    fn from(lease: Arc<Lease>) -> Self {
        let (first, size) = (lease.as_ptr().cast::<u8>().as_ptr(), lease.as_ptr().len());
        let addresses = first.expose_provenance()..first.addr() + size;
        Self { addresses, keeper: Keeper::Reserved(lease) }
    }
}

pub(super) fn unsent(draft: &mut Draft) -> Message {
    let Range { start, end } = draft.bytes_mut().as_mut_ptr_range();
    let addresses = start.expose_provenance()..end.addr();
    Message { addresses, keeper: Keeper::Unsent(draft.mapping(), draft.backing().map(Box::new)) }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Keeper::Copied(room) = &mut self.keeper
            && self.addresses.len() >= RECYCLED_FROM
        {
            let _ = SPARE.try_with(|spare| spare.set(std::mem::take(room)));
        }
    }
}

/// A descriptor of our own for the file that `descriptor` has open.
pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    if descriptor < 0 {
        return Err(rustix::io::Errno::BADF.into());
    }
    // SAFETY: it is borrowed for one call, which fails cleanly if it is not open.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}
