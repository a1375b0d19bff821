//! What a transfer copies: regions of device memory, each with its place on the host.

use std::ops::Range;

use crate::byte_source::ByteSource;
use crate::raw::Source;

/// The bytes of one array, or of several that are adjacent both on the host and on the device.
#[derive(Clone, Copy)]
pub struct Region {
    /// The address on the host, where the bytes are contiguous.
    pub host: usize,
    /// Which of the [`Host::buffers`] holds that address.
    pub buffer: usize,
    /// The address of the first item on the device.
    pub device: usize,
    pub size: usize,
    /// If the array is strided on the device, where its layout is among the transfer's layouts.
    pub layout: Option<usize>,
    /// Whether the host bytes between the region before and this one may be copied along with them.
    pub may_bridge: bool,
    /// Whether it comes after the region before in one allocation, with only padding between them.
    pub shares_allocation: bool,
}

/// The host side of a transfer.
pub struct Host {
    /// The memory that the regions lie in. It is one buffer, except for an upload from a frame
    /// that is compressed or in parts.
    pub buffers: Vec<Source>,
    /// For an upload, where the frame came from. `None` for a download.
    pub origin: Option<ByteSource>,
}

impl Host {
    pub fn is_upload(&self) -> bool {
        self.origin.is_some()
    }
}

/// The words of the layout at `start`, in the form that `gather.cu` describes.
pub fn layout_at(layouts: &[i64], start: usize) -> Range<usize> {
    start..start + 2 + 2 * layouts[start] as usize
}
