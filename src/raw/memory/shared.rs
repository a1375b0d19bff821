//! The memory of a message of a channel.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use treepack_format::grow::{self, NoMemory};
use treepack_shm::{Backing, Draft, Lease, PrivateView};

/// A shorter message is copied out of shared memory, so that small arrays that are kept hold no block.
pub const COPIED_BELOW: usize = 4096;
/// A broadcast's shorter message is copied sooner than it is mapped.
const MAPPED_FROM: usize = 64 << 10;
/// From about this size malloc leaves its fast path, so one allocation is kept for the next copy.
const RECYCLED: Range<usize> = 1024..COPIED_BELOW;

thread_local! {
    static SPARE: Cell<Vec<u128>> = const { Cell::new(Vec::new()) };
}

/// Writable bytes, and what keeps them valid. They are reused once this is dropped.
pub struct Message {
    pub(in crate::raw) addresses: Range<usize>,
    keeper: Keeper,
}

enum Keeper {
    Received(Lease),
    Private(#[expect(dead_code, reason = "held for its drop")] Box<PrivateView>),
    Reserved(#[expect(dead_code, reason = "held for its drop")] Arc<Lease>),
    Unsent(
        #[expect(dead_code, reason = "held for its drop")] Arc<dyn Send + Sync>,
        Option<Box<Backing>>,
    ),
    /// In units that are aligned for any dtype.
    Copied(Vec<u128>),
}

impl Message {
    pub(in crate::raw) fn backing(&self) -> Option<Backing> {
        match &self.keeper {
            Keeper::Received(lease) => lease.backing(),
            Keeper::Unsent(_, backing) => backing.as_deref().cloned(),
            Keeper::Private(_) | Keeper::Reserved(_) | Keeper::Copied(_) => None,
        }
    }
}

impl Message {
    /// Nobody else sees what is written to it.
    #[inline]
    pub fn received(mut lease: Lease) -> Result<Self, NoMemory> {
        let (first, size) = (lease.as_ptr().cast::<u8>().as_ptr(), lease.as_ptr().len());
        let of = |first: *mut u8| first.expose_provenance()..first.addr() + size;
        // A fork can make only whole pages private.
        if size >= COPIED_BELOW && size >= rustix::param::page_size() && !lease.is_broadcast() {
            return Ok(Self { addresses: of(first), keeper: Keeper::Received(lease) });
        }
        if size >= MAPPED_FROM {
            match PrivateView::new(lease) {
                Ok(view) => {
                    let addresses = view.addresses();
                    return Ok(Self { addresses, keeper: Keeper::Private(Box::new(view)) });
                }
                Err(unmapped) => lease = unmapped,
            }
        }
        let mut room = if RECYCLED.contains(&size) { SPARE.take() } else { Vec::new() };
        room.try_reserve_exact(size.div_ceil(size_of::<u128>())).map_err(grow::no_memory)?;
        let copy = room.as_mut_ptr().cast::<u8>();
        // SAFETY: the lease covers `size` bytes, and the vector has room for them.
        unsafe { copy.copy_from_nonoverlapping(first, size) };
        drop(lease);
        Ok(Self { addresses: of(copy), keeper: Keeper::Copied(room) })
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

pub(in crate::raw) fn unsent(draft: &mut Draft) -> Message {
    let Range { start, end } = draft.bytes_mut().as_mut_ptr_range();
    let addresses = start.expose_provenance()..end.addr();
    Message { addresses, keeper: Keeper::Unsent(draft.mapping(), draft.backing().map(Box::new)) }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Keeper::Copied(room) = &mut self.keeper
            && RECYCLED.contains(&self.addresses.len())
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
