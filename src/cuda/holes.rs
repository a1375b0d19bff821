//! The transfers that fill the holes of a planned frame.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use treepack_format::Library;
use treepack_format::grow::Grow;

use super::region::{Host, Region};
use super::transfer::Transfer;
use crate::errors::Result;
use crate::raw::{Hole, Piece, Source};

/// The holes of one library on one device. Each such pair has its own current stream.
struct Group<'py> {
    key: (u32, Library),
    regions: Vec<Region>,
    layouts: Vec<i64>,
    /// Where the last of the `layouts` starts.
    last_layout: usize,
    foreign: Bound<'py, PyList>,
}

impl Group<'_> {
    /// Appends a layout, unless it is the same as the last. Returns where it starts.
    fn add_layout(&mut self, run: usize, axes: &[(usize, isize)]) -> Result<usize> {
        let start = self.layouts.len();
        self.layouts.checked_reserve(4 + 2 * axes.len())?;
        let bits = axes.iter().fold(run as i64, |bits, &(_, stride)| bits | stride as i64);
        self.layouts.extend([axes.len() as i64 + 1, bits, run as i64, 1]);
        self.layouts
            .extend(axes.iter().flat_map(|&(length, stride)| [length as i64, stride as i64]));
        if self.layouts[self.last_layout..start] == self.layouts[start..] {
            self.layouts.truncate(start);
        } else {
            self.last_layout = start;
        }
        Ok(self.last_layout)
    }
}

/// A list with a tuple for each device and library among the holes of `pieces`: the device, the
/// library's code, the [`Transfer`], and the owners that are tuples, as those of foreign arrays are.
///
/// `frame` holds the frame's bytes from offset `start` on. If it `is_filled`, only the holes are
/// written. Otherwise the bytes between them may be too.
///
/// # Panics
/// If `frame` is read-only, or a hole is outside it.
pub fn downloads<'py>(
    py: Python<'py>,
    pieces: &[Piece],
    (frame, start): (Source, usize),
    is_filled: bool,
) -> Result<Bound<'py, PyList>> {
    let (addresses, mut groups, mut last) = (frame.addresses(), Vec::<Group>::new(), None);
    assert!(frame.is_writable());
    Piece::check_holes_unmoved(py, pieces)?;
    for piece in pieces {
        let Some(Hole { address, device, library, strided, owner }) = piece.hole() else {
            continue;
        };
        assert!(start <= piece.offset && piece.range().end - start <= addresses.len());
        let key = (device, library);
        let index = groups.iter().position(|group| group.key == key).unwrap_or(groups.len());
        if index == groups.len() {
            let (mut regions, layouts, foreign) = (Vec::new(), Vec::new(), PyList::empty(py));
            regions.checked_reserve(if index == 0 { pieces.len() } else { 0 })?;
            groups.add(Group { key, regions, layouts, last_layout: 0, foreign })?;
        }
        let group = &mut groups[index];
        let layout = strided.map(|(run, axes)| group.add_layout(run, axes)).transpose()?;
        group.regions.add(Region {
            host: addresses.start + (piece.offset - start),
            buffer: 0,
            device: address,
            size: piece.size(),
            layout,
            may_bridge: last.replace(index) == Some(index) && !is_filled,
            shares_allocation: false,
        })?;
        if let Some(owner) = owner.filter(|owner| owner.bind(py).is_instance_of::<PyTuple>()) {
            group.foreign.append(owner)?;
        }
    }
    let (host, tuples) = (Arc::new(Host { buffers: vec![frame], origin: None }), PyList::empty(py));
    for Group { key: (device, library), regions, layouts, foreign, .. } in groups {
        tuples.append((
            device,
            library.0,
            Transfer { host: host.clone(), regions, layouts },
            foreign,
        ))?;
    }
    Ok(tuples)
}
