use std::io;
use std::path::PathBuf;

use crate::layout::{MAX_BLOCKS, MAX_PEERS, VERSION};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no message arrived in time")]
    Empty,
    #[error("the channel is full")]
    Full,
    #[error("the channel has ended: it was shut down, or all of its producers have finished")]
    Ended,
    #[error("the channel is closed")]
    Closed,
    #[error("a stopped process holds the channel's lock")]
    Stalled,
    /// This variant and the next have a message, and the process ID if it is known.
    #[error("{0}")]
    ProducerFailed(String, Option<u32>),
    #[error("{0}")]
    PeerDied(String, Option<u32>),
    #[error("this {0} belongs to the process that made it, and a forked child must make its own")]
    Inherited(&'static str),
    #[error("the path is that of a {0}")]
    OtherKind(&'static str),
    #[error("a message of {needed} bytes cannot fit in max_bytes={limit}")]
    TooLarge { needed: u64, limit: u64 },
    #[error(
        "no room for a message of {needed} bytes within max_bytes={limit}: received messages \
         that are still in use hold the rest. Drop them, receive with copy=True or raise max_bytes"
    )]
    OverLimit { needed: u64, limit: u64 },
    #[error(
        "no room for a message of {needed} bytes: the memory or file system under the channel \
         is full"
    )]
    NoSpace { needed: u64 },
    #[error("this process has no address space left to map {needed} more bytes of the channel")]
    NoAddressSpace { needed: u64 },
    #[error("{MAX_BLOCKS} messages are in use at once. Drop some, or receive with copy=True")]
    TooManyBlocks,
    #[error("the channel has no room for another process: it takes {MAX_PEERS} at once")]
    TooManyPeers,
    #[error("this process could not join the channel when it was forked: {0}")]
    JoinAfterFork(io::Error),
    #[error("{} is not a channel of treepack, and was left as it is", .0.display())]
    NotAChannel(PathBuf),
    /// Has the layout version of the other process.
    #[error(
        "the channel was made by another version of treepack: its layout is version {0}, and this \
         process needs version {VERSION}. Install the same treepack for every process, and restart \
         them. If the channel has a path, delete that file first"
    )]
    OtherVersion(u8),
    #[error("{} belongs to another user, or others may write to it", .0.display())]
    NotPrivate(PathBuf),
    #[error("the channel no longer exists")]
    Gone,
    #[error("the channel is already open with {name}={actual}, not {asked}")]
    Mismatch { name: &'static str, actual: u64, asked: u64 },
    #[error("the channel already exists, and was made without pinned=True")]
    NotPinned,
    #[error("the block was already redeemed or discarded")]
    Spent,
    #[error(transparent)]
    Os(#[from] io::Error),
}
