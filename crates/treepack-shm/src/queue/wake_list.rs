//! The event loops that wait for a channel.
//!
//! A loop that has to wait stores the token of its [`WakeSocket`](crate::WakeSocket) in shared
//! memory. The peer that makes the channel ready removes the token, and wakes the loop once it has
//! released the lock. Everything here needs the channel's lock.

use crate::layout::{Field, WakeList};

/// Moves the token in `entry`, if there is one, to `tokens`.
pub fn take_token(entry: &Field, tokens: &mut Vec<u64>) {
    if entry.get() != 0 {
        tokens.push(entry.get());
        entry.set(0);
    }
}

impl WakeList {
    /// Adds `token`, unless it is listed already or the list is full.
    pub(crate) fn add(&self, token: u64) {
        let entry_with = |wanted| self.tokens.iter().find(|entry| entry.get() == wanted);
        self.has_tokens.set(1);
        if let Some(entry) = entry_with(token).or_else(|| entry_with(0)) {
            entry.set(token);
        }
    }

    #[inline]
    pub(crate) fn take_all(&self, tokens: &mut Vec<u64>) {
        if self.has_tokens.get() != 0 {
            self.tokens.iter().for_each(|entry| take_token(entry, tokens));
            self.has_tokens.set(0);
        }
    }
}
