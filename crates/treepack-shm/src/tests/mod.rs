//! Tests with real processes. Every store to shared memory is a point where a child can be killed.

mod broadcast;
mod crashes;
mod queue;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Draft, Endpoint, Lease, Result, Settings, Wait};

static STORES_LEFT: AtomicU64 = AtomicU64::new(0);
static SIGNAL: AtomicI32 = AtomicI32::new(libc::SIGKILL);

pub fn crash_point() {
    if STORES_LEFT.load(Relaxed) != 0 && STORES_LEFT.fetch_sub(1, Relaxed) == 1 {
        signal(std::process::id() as i32, SIGNAL.load(Relaxed));
    }
}

/// Kills this process just before its `store`th store from now.
fn crash_before(store: u64) {
    STORES_LEFT.store(store, Relaxed);
}

fn signal(pid: i32, signal: i32) {
    // SAFETY: takes no pointers, and is aimed at this process or its own child.
    unsafe { libc::kill(pid, signal) };
}

/// A fork makes the child a peer of every open channel, so the tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn fork(work: impl FnOnce()) -> i32 {
    // SAFETY: the other tests' threads are parked in `alone`, and the child never returns.
    match unsafe { libc::fork() } {
        -1 => panic!("fork failed"),
        0 => {
            let failed = catch_unwind(AssertUnwindSafe(work)).is_err();
            // SAFETY: ends the child without running the parent's destructors.
            unsafe { libc::_exit(failed.into()) }
        }
        pid => pid,
    }
}

/// Waits until the child ends or stops, and returns whether it ran to its end.
fn completed(pid: i32) -> bool {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, libc::WUNTRACED) }, pid);
    assert!(!libc::WIFEXITED(status) || libc::WEXITSTATUS(status) == 0, "the child panicked");
    assert!(!libc::WIFSIGNALED(status) || libc::WTERMSIG(status) == libc::SIGKILL);
    libc::WIFEXITED(status)
}

const DEFAULTS: (u64, u64) = (1 << 20, 1 << 30);

fn channel(settings: Settings) -> Arc<Endpoint> {
    Arc::new(Endpoint::create(settings, DEFAULTS).unwrap())
}

fn finish<T>(mut slice: impl FnMut(&mut Wait) -> Result<Option<T>>) -> Result<T> {
    let mut wait = Wait::new(Some(Duration::ZERO));
    loop {
        if let Some(value) = slice(&mut wait)? {
            return Ok(value);
        }
    }
}

fn write(channel: &Endpoint, byte: u8, length: usize) -> Result<Draft<'_>> {
    let mut draft = finish(|wait| channel.reserve(length, wait))?;
    draft.bytes_mut().fill(byte);
    Ok(draft)
}

fn put(channel: &Endpoint, byte: u8, length: usize) -> Result<()> {
    let mut draft = write(channel, byte, length)?;
    finish(|wait| draft.publish(wait))
}

fn get(channel: &Endpoint) -> Result<Lease> {
    finish(|wait| channel.receive(wait))
}

/// The byte that fills a message.
fn filling(lease: &Lease) -> u8 {
    let bytes = lease.bytes();
    assert!(bytes.iter().all(|&byte| byte == bytes[0]), "a torn message");
    bytes[0]
}
