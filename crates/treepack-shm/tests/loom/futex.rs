//! A model of the `os::futex` module for loom, whose own atomics cannot be placed in a mapped file.
//!
//! A word is a real atomic while a scenario is set up and torn down. While the scenario runs, each
//! access goes to a *twin*: a loom atomic that is looked up by the word's address.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};

use crate::lock::MAX_SERIAL;

pub const LOCK_SPINS: u32 = 1;
pub const EVENT_SPIN: Duration = Duration::ZERO;
/// A serial that belongs to no live peer. A wait for a lock that it owns times out.
pub const DEAD: u32 = 99;

/// An environment variable. The value `acquire` or `release` removes that half from every memory
/// ordering, to show that the scenarios notice.
pub const WEAKEN: &str = "TREEPACK_WEAKEN";
static WEAKENED: LazyLock<String> = LazyLock::new(|| std::env::var(WEAKEN).unwrap_or_default());

fn weakened(order: Ordering) -> Ordering {
    match (WEAKENED.as_str(), order) {
        ("acquire", Acquire) | ("release", Release) => Relaxed,
        ("acquire", AcqRel) => Release,
        ("release", AcqRel) => Acquire,
        _ => order,
    }
}

struct Twin {
    value: loom::sync::atomic::AtomicU64,
    kernel: Mutex<()>,
    sleepers: Condvar,
}

thread_local! {
    // Loom's threads take turns on one real thread.
    static TWINS: RefCell<HashMap<usize, Rc<Twin>>> = RefCell::default();
}

/// Runs `scenario` with twins of `words`. It may read other words, but must not write to them.
pub fn modelling<T>(words: &[&AtomicU64], scenario: impl FnOnce() -> T) -> T {
    let twin = |word: &AtomicU64| Twin {
        value: word.0.load(Relaxed).into(),
        kernel: Mutex::default(),
        sleepers: Condvar::new(),
    };
    TWINS.set(words.iter().map(|word| (word.address(), Rc::new(twin(word)))).collect());
    let result = scenario();
    let twins = TWINS.take();
    for word in words {
        word.0.store(twins[&word.address()].value.load(Relaxed), Relaxed);
    }
    result
}

#[repr(transparent)]
pub struct AtomicU64(std::sync::atomic::AtomicU64);

macro_rules! changes {
    ($($name:ident -> $result:ty),*) => {$(
        pub fn $name(&self, value: u64, order: Ordering) -> $result {
            match self.twin_to_write() {
                Some(twin) => twin.value.$name(value, weakened(order)),
                None => self.0.$name(value, order),
            }
        }
    )*};
}

impl AtomicU64 {
    changes!(store -> (), swap -> u64, fetch_add -> u64, fetch_sub -> u64);
    changes!(fetch_or -> u64, fetch_and -> u64);

    pub fn load(&self, order: Ordering) -> u64 {
        self.twin().map_or_else(|| self.0.load(order), |twin| twin.value.load(weakened(order)))
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        match self.twin_to_write() {
            Some(twin) => {
                twin.value.compare_exchange(old, new, weakened(success), weakened(failure))
            }
            None => self.0.compare_exchange(old, new, success, failure),
        }
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn twin(&self) -> Option<Rc<Twin>> {
        TWINS.with_borrow(|twins| twins.get(&self.address()).cloned())
    }

    fn twin_to_write(&self) -> Option<Rc<Twin>> {
        let twin = self.twin();
        assert!(twin.is_some() || TWINS.with_borrow(HashMap::is_empty), "a word has no twin");
        twin
    }
}

/// The real futex is 32 bits followed by padding. The model uses the whole 64-bit word.
#[repr(transparent)]
pub struct Futex(AtomicU32);

impl Futex {
    pub fn wait(&self, expected: u32, _: Duration) -> bool {
        let twin = self.0.0.twin().expect("only a scenario waits");
        let kernel = twin.kernel.lock().unwrap();
        // Read with a read-modify-write, because the kernel always sees the latest value.
        if self.fetch_or(0, Relaxed) != expected {
            return true;
        }
        if expected & MAX_SERIAL == DEAD {
            return false;
        }
        drop(twin.sleepers.wait(kernel).unwrap());
        true
    }

    pub fn wake_one(&self) {
        if let Some(twin) = self.0.0.twin() {
            let _kernel = twin.kernel.lock().unwrap();
            twin.sleepers.notify_one();
        }
    }
}

impl Deref for Futex {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}

#[repr(transparent)]
pub struct AtomicU32(AtomicU64);

impl AtomicU32 {
    pub fn load(&self, order: Ordering) -> u32 {
        self.0.load(order) as u32
    }

    pub fn swap(&self, value: u32, order: Ordering) -> u32 {
        self.0.swap(value.into(), order) as u32
    }

    pub fn fetch_or(&self, bits: u32, order: Ordering) -> u32 {
        self.0.fetch_or(bits.into(), order) as u32
    }

    pub fn fetch_and(&self, bits: u32, order: Ordering) -> u32 {
        self.0.fetch_and(bits.into(), order) as u32
    }

    pub fn compare_exchange(
        &self,
        old: u32,
        new: u32,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(old.into(), new.into(), success, failure)
    }
}
