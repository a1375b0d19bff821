//! A SIGBUS handler that lets a process survive when a mapped file is truncated, or when a network
//! file system loses the file.
//!
//! Touching a page that the file no longer has raises SIGBUS. If the page is in a guarded map, the
//! handler replaces that whole map with zeros, so the read continues. The map's owner must then
//! notice that the content has changed. Any other SIGBUS is passed to the previous handler.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{mem, ptr};

/// About as many maps as Linux allows a process by default.
const MAX_MAPS: usize = 1 << 16;

/// The start and the size of each guarded map. A free slot has the size 0.
static SLOTS: [[AtomicUsize; 2]; MAX_MAPS] =
    [const { [AtomicUsize::new(0), AtomicUsize::new(0)] }; MAX_MAPS];
/// The handler that ours replaced.
static PREVIOUS: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());
/// The address of the last fault that was passed to the previous handler, or 0.
static PASSED_ON: AtomicUsize = AtomicUsize::new(0);
static HAS_FORKED: AtomicBool = AtomicBool::new(false);

struct FreeSlots {
    reusable: Vec<usize>,
    next: usize,
}

/// The mutex is held only while attached to the interpreter, so a forked child never inherits it
/// locked.
fn free_slots() -> MutexGuard<'static, FreeSlots> {
    static FREE: Mutex<FreeSlots> = Mutex::new(FreeSlots { reusable: Vec::new(), next: 0 });
    FREE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Guards one map for as long as it lives. It holds the index of its slot.
pub struct MapGuard(usize);

impl MapGuard {
    /// # Safety
    /// `map` must be the addresses of one whole map that outlives the guard. Its readers must
    /// tolerate its content changing.
    pub(in crate::raw) unsafe fn new(map: Range<usize>) -> Option<Self> {
        install();
        let mut free = free_slots();
        let slot = free.reusable.pop().or((free.next < MAX_MAPS).then_some(free.next))?;
        free.next = free.next.max(slot + 1);
        SLOTS[slot][0].store(map.start, SeqCst);
        SLOTS[slot][1].store(map.len(), SeqCst);
        Some(Self(slot))
    }
}

impl Drop for MapGuard {
    fn drop(&mut self) {
        SLOTS[self.0][1].store(0, SeqCst);
        free_slots().reusable.push(self.0);
    }
}

/// Reinstalls the handler after a fork. Call this before reading a guarded map, because a
/// `DataLoader` worker installs its own SIGBUS handler when it starts.
#[inline]
pub fn renew_map_guards() {
    if HAS_FORKED.load(Relaxed) {
        install();
    }
}

#[cold]
fn install() {
    static AT_FORK: Once = Once::new();
    extern "C" fn note_fork() {
        HAS_FORKED.store(true, Relaxed);
    }
    HAS_FORKED.store(false, Relaxed);
    // SAFETY: both handlers are plain functions of a library that is never unloaded, and do only
    // what a signal handler may. A zeroed `sigaction` is a valid one, with an empty mask.
    unsafe {
        AT_FORK.call_once(|| _ = libc::pthread_atfork(None, None, Some(note_fork)));
        let (mut own, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        own.sa_sigaction = on_bus_error as *const () as usize;
        own.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        if libc::sigaction(libc::SIGBUS, &raw const own, &raw mut previous) == 0
            && previous.sa_sigaction != own.sa_sigaction
        {
            // The old value is leaked, because a running handler may still be reading it.
            PREVIOUS.store(Box::into_raw(Box::new(previous)), SeqCst);
        }
    }
}

fn guarded_map_at(address: usize) -> Option<(usize, usize)> {
    SLOTS.iter().find_map(|[start, size]| {
        let map = (start.load(SeqCst), size.load(SeqCst));
        // Read the start again, in case the slot was reused between the two loads above.
        (address.wrapping_sub(map.0) < map.1 && start.load(SeqCst) == map.0).then_some(map)
    })
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    let is_fault = (libc::BUS_ADRALN..=libc::BUS_OBJERR).contains(&code);
    if let Some((start, size)) = guarded_map_at(address).filter(|_| is_fault) {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
        let (first, access) = (ptr::with_exposed_provenance_mut(start), libc::PROT_READ);
        // SAFETY: the thread that faulted is reading this map, so the map still exists. Its
        // addresses stay readable, and its owner unmaps them as before.
        if unsafe { libc::mmap(first, size, access, flags, -1, 0) } != libc::MAP_FAILED {
            return;
        }
    }
    // The previous handler may return without fixing the fault, or may raise the signal again.
    // Either way the signal comes back here, and must then kill the process instead of looping.
    let last = PASSED_ON.swap(if is_fault { address } else { 0 }, SeqCst);
    let has_come_back = last != 0 && (last == address || !is_fault);
    // SAFETY: the pointer is null or was leaked by `install`.
    if let Some(previous) = unsafe { PREVIOUS.load(SeqCst).as_ref() }
        && is_fault
        && !has_come_back
        && ![libc::SIG_DFL, libc::SIG_IGN].contains(&previous.sa_sigaction)
    {
        type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
        // SAFETY: this function was installed as a signal handler, and the kernel passes the same
        // three arguments to every handler.
        let handler = unsafe { mem::transmute::<usize, Handler>(previous.sa_sigaction) };
        return handler(signal, info, context);
    }
    let previous = PREVIOUS.swap(ptr::null_mut(), SeqCst);
    // SAFETY: `previous` is null or was leaked by `install`, and a signal handler may make these
    // calls. A fault recurs when this handler returns, but a signal from `kill` must be raised
    // again.
    unsafe {
        if previous.is_null() || has_come_back {
            libc::signal(signal, libc::SIG_DFL);
        } else {
            libc::sigaction(signal, previous, ptr::null_mut());
        }
        if !is_fault {
            libc::raise(signal);
        }
    }
}
