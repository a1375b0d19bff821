//! The lock and the gate, compiled against loom's atomics and a model of the futex.
//!
//! The model never times out unless a test says so. A lost wake-up, which the real timeouts would
//! hide, is therefore a deadlock that loom reports.

#![cfg(target_os = "linux")]

#[path = "../src/gate.rs"]
#[expect(dead_code, reason = "spinning is not modelled")]
mod gate;
#[path = "../src/lock.rs"]
mod lock;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use futex::Futex;
use gate::Gate;
use lock::{Acquired, Lock};

mod futex {
    use std::ops::Deref;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    use loom::sync::atomic::AtomicU32;
    use loom::sync::{Condvar, Mutex};

    pub const LOCK_SPINS: u32 = 1;

    #[derive(Default)]
    pub struct Futex {
        word: AtomicU32,
        kernel: Mutex<()>,
        sleepers: Condvar,
        /// A wait on a word that holds this serial times out.
        pub dead_serial: Option<u32>,
    }

    impl Futex {
        pub fn wait(&self, expected: u32, _: Duration) -> bool {
            let kernel = self.kernel.lock().unwrap();
            // An exchange, because the kernel sees the latest value.
            if self.word.fetch_or(0, Relaxed) != expected {
                return true;
            }
            if self.dead_serial == Some(expected & crate::lock::MAX_SERIAL) {
                return false;
            }
            drop(self.sleepers.wait(kernel).unwrap());
            true
        }

        pub fn wake_one(&self) {
            let _kernel = self.kernel.lock().unwrap();
            self.sleepers.notify_one();
        }
    }

    impl Deref for Futex {
        type Target = AtomicU32;

        fn deref(&self) -> &AtomicU32 {
            &self.word
        }
    }
}

const DEAD: u32 = 99;

struct Queue {
    lock: Lock,
    readable: Gate,
    count: UnsafeCell<u32>,
}

impl Queue {
    fn new() -> Arc<Self> {
        let mut word = Futex::default();
        word.dead_serial = Some(DEAD);
        let readable = Gate(Futex::default());
        Arc::new(Self { lock: Lock(word), readable, count: UnsafeCell::new(0) })
    }

    /// Locks and unlocks as `Locked` does.
    fn locked<T>(&self, serial: u32, change: impl FnOnce(&mut u32) -> T) -> (Acquired, T) {
        let acquired = self.lock.acquire(serial, 1, |owner| owner != DEAD).unwrap();
        let (result, open) = self.count.with_mut(|count| {
            // SAFETY: the lock is held, and loom fails the test if that does not exclude others.
            let count = unsafe { &mut *count };
            (change(count), *count != 0)
        });
        let wake = self.readable.set(open);
        self.lock.release();
        if wake {
            self.readable.wake();
        }
        (acquired, result)
    }

    fn put(&self, serial: u32) -> Acquired {
        self.locked(serial, |count| *count += 1).0
    }

    fn get(&self, serial: u32) {
        let take = |count: &mut u32| std::mem::replace(count, count.saturating_sub(1)) != 0;
        while !self.locked(serial, take).1 {
            self.readable.sleep(Duration::MAX);
        }
    }
}

fn check(preemptions: usize, model: impl Fn() + Sync + Send + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn spawn<T: 'static>(
    queue: &Arc<Queue>,
    work: impl FnOnce(&Queue) -> T + 'static,
) -> thread::JoinHandle<T> {
    let queue = queue.clone();
    thread::spawn(move || work(&queue))
}

#[test]
fn the_lock_excludes_and_wakes_every_sleeper() {
    check(2, || {
        let queue = Queue::new();
        let others = [2, 3].map(|serial| spawn(&queue, move |queue| queue.put(serial)));
        assert_eq!(queue.put(1), Acquired::Released);
        assert_eq!(others.map(|other| other.join().unwrap()), [Acquired::Released; 2]);
        assert_eq!(queue.locked(1, |count| *count).1, 3);
    });
}

#[test]
fn exactly_one_contender_takes_over_from_the_dead() {
    check(4, || {
        let queue = Queue::new();
        queue.lock.0.store(DEAD, Relaxed);
        let other = spawn(&queue, |queue| queue.put(2));
        assert_ne!(queue.put(1), other.join().unwrap());
        assert_eq!(queue.locked(1, |count| *count).1, 2);
    });
}

#[test]
fn two_messages_wake_two_sleepers() {
    check(2, || {
        let queue = Queue::new();
        let readers = [2, 3].map(|serial| spawn(&queue, move |queue| queue.get(serial)));
        queue.put(1);
        queue.put(1);
        for reader in readers {
            reader.join().unwrap();
        }
        assert_eq!(queue.locked(1, |count| *count).1, 0);
    });
}
