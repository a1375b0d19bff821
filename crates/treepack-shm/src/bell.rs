//! Waking an event loop, which cannot sleep on a futex, with no thread to do that for it.
//!
//! A loop has a datagram socket that is named after a random token, and leaves the token at a gate.
//! Whoever opens the gate takes the token and sends a byte there. A loop in another network
//! namespace hears nothing, so every loop also looks again from time to time.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::layout::{Bells, Field};
use crate::sys;

pub struct Bell {
    socket: OwnedFd,
    token: u64,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let (socket, token) = (socket()?, sys::random()? | 1);
        net::bind(&socket, &address(token)?)?;
        Ok(Self { socket, token })
    }

    pub(crate) fn token(&self) -> u64 {
        self.token
    }

    /// Forgets one ring. The socket stays readable if there was another.
    pub fn quiet(&self) {
        let _ = net::recv(&self.socket, &mut [0], RecvFlags::empty());
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?)
}

fn address(token: u64) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("treepack-{token:x}").as_bytes())?)
}

/// To be called without the lock. A failure only delays a loop.
#[cold]
pub fn ring(mut tokens: Vec<u64>) {
    tokens.sort_unstable();
    tokens.dedup();
    // A new socket, since a forked child may have closed one that was kept, and reused its number.
    let Ok(socket) = socket() else { return };
    for address in tokens.into_iter().filter_map(|token| address(token).ok()) {
        let _ = net::sendto(&socket, &[0], SendFlags::NOSIGNAL, &address);
    }
}

/// With the lock held, as are the methods below.
pub fn take(cell: &Field, tokens: &mut Vec<u64>) {
    if cell.get() != 0 {
        tokens.push(cell.get());
        cell.set(0);
    }
}

impl Bells {
    pub(crate) fn leave(&self, token: u64) {
        let holding = |wanted| self.tokens.iter().find(|cell| cell.get() == wanted);
        self.any.set(1);
        if let Some(cell) = holding(token).or_else(|| holding(0)) {
            cell.set(token);
        }
    }

    #[inline]
    pub(crate) fn take_all(&self, tokens: &mut Vec<u64>) {
        if self.any.get() != 0 {
            self.tokens.iter().for_each(|cell| take(cell, tokens));
            self.any.set(0);
        }
    }
}
