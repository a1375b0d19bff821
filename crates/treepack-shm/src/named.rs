//! Channels that unrelated processes find by a path.
//!
//! A file gets its name only when it is complete and has a member, and loses it only to a process
//! that holds its lock. So nobody meets half a channel, or removes the one that came after.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::endpoint::{Endpoint, Settings};
use crate::fork::Registry;
use crate::locked::{Locked, Patience};
use crate::member::Member;
use crate::region::Region;
use crate::{Error, Result, sys};

impl Endpoint {
    /// Joins the channel at the absolute `path`, or creates it, also in place of a deserted one.
    /// `defaults` fill in for what a new channel's `settings` leave out.
    pub fn open(path: &Path, settings: Settings, defaults: (u64, u64)) -> Result<Self> {
        loop {
            let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
            let endpoint = match rustix::fs::open(path, flags | OFlags::NOCTTY, Mode::empty()) {
                Ok(file) => join(file.into(), path)?,
                Err(Errno::NOENT) => create(path, settings, defaults)?,
                Err(Errno::LOOP | Errno::ISDIR) => return Err(Error::Foreign(path.into())),
                Err(errno) => return Err(errno.into()),
            };
            if let Some(endpoint) = endpoint {
                endpoint.agree_on(settings)?;
                return Ok(endpoint);
            }
        }
    }
}

/// `None` if another process took the name first.
fn create(path: &Path, settings: Settings, defaults: (u64, u64)) -> Result<Option<Endpoint>> {
    let folder = path.parent().ok_or_else(|| Error::Foreign(path.into()))?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR)?;
    let endpoint = Endpoint::found(file.into(), Some(path.into()), settings, defaults)?;
    match rustix::fs::linkat(CWD, sys::path_of(&endpoint), CWD, path, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => Ok(Some(endpoint)),
        Err(Errno::EXIST) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// `None` if the channel was deserted, and has now been removed.
fn join(file: File, path: &Path) -> Result<Option<Endpoint>> {
    let id = Region::identify(&file)?.ok_or_else(|| Error::Foreign(path.into()))?;
    // Members trust each other, and a folder such as /dev/shm is open to every user.
    let metadata = file.metadata()?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(Error::NotPrivate(path.into()));
    }
    let mut registry = Registry::lock();
    let member = match registry.find(id) {
        Some(member) => member,
        None => registry.join(Region::map(file)?, Some(path.into()))?,
    };
    let locked = member.lock(Patience::Long)?;
    if is_deserted(&locked) {
        remove(&locked, path)?;
        return Ok(None);
    }
    if !locked.is_anyone_present() {
        // Only the messages, and the failures among them, concern those who come now.
        locked.header.peers.consumer_gone.set(0);
        locked.header.peers.killed_holder.set(0);
    }
    Endpoint::new(&registry, member.clone()).map(Some)
}

impl Member {
    pub fn remove_if_deserted(&self) {
        if let Some(path) = &self.name
            && let Ok(locked) = self.lock(Patience::Slice)
            && is_deserted(&locked)
        {
            // A file that stays is replaced by whoever opens it next.
            let _ = remove(&locked, path);
        }
    }
}

fn is_deserted(locked: &Locked) -> bool {
    locked.sweep();
    locked.header.peers.unnamed.get() != 0
        || !(locked.is_anyone_present() || awaits_receiver(locked))
}

/// Unread messages wait in the file, unless they are the rest of a finished stream that its
/// consumers have left.
fn awaits_receiver(locked: &Locked) -> bool {
    let header = locked.header;
    let is_given_up = header.ended.get() != 0 && header.peers.had_consumer.get() != 0;
    header.busy.queued.get() != 0 && locked.region.topic().is_none() && !is_given_up
}

fn remove(locked: &Locked, path: &Path) -> Result<()> {
    locked.header.peers.unnamed.set(1);
    let ours = locked.region.file.metadata()?;
    match fs::symlink_metadata(path) {
        Ok(named) if (named.dev(), named.ino()) == (ours.dev(), ours.ino()) => {
            Ok(fs::remove_file(path)?)
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
