//! Numbers, strings and bytes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt};
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Blobs, Column, Error, IntSlice, Role, Visit, grow, text};

use super::Decoder;
use crate::errors::Result;
use crate::raw::{self, Object, Output, Source};

/// From this many ints, equal values in a narrow range share one Python object.
const SHARED_INTS_FROM: usize = 256;

impl<'py> Decoder<'_, 'py> {
    #[inline]
    pub fn ints(&mut self, ints: &IntSlice) -> Result {
        let (py, values, interrupts) = (self.py, &mut self.values, &self.interrupts);
        let Some((least, span)) = repeating_range(ints) else {
            let is_u64 = ints.is_u64();
            return ints.try_for_each(|value| {
                values.push(raw::new_int(py, value, is_u64)?);
                Ok(interrupts.check(1)?)
            });
        };
        if span == 1 {
            values.resize(values.len() + ints.count, raw::new_int(py, least, false)?);
            return Ok(());
        }
        let mut known: Vec<Option<Object>> = grow::filled(None, span)?;
        ints.try_for_each(|value| {
            let int = match known.get_mut(value.wrapping_sub(least) as usize) {
                Some(Some(int)) => int.clone(),
                Some(unknown) => unknown.insert(raw::new_int(py, value, false)?).clone(),
                None => raw::new_int(py, value, false)?,
            };
            values.push(int);
            Ok(interrupts.check(1)?)
        })
    }

    #[inline]
    pub fn floats(&mut self, floats: &[[u8; 8]]) -> PyResult<()> {
        for chunk in self.interrupts.chunks(0..floats.len()) {
            for &bits in &floats[chunk?] {
                self.values.push(raw::new_float(self.py, f64::from_le_bytes(bits))?);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn blobs(&mut self, column: &Column, blobs: &Blobs, visit: Visit) -> Result {
        let py = self.py;
        let (bytes, ranges) = blobs.load(&self.reader, visit.span.items())?;
        for range in ranges {
            let bytes = &bytes[range?];
            self.interrupts.check(1 + bytes.len() / 64)?;
            let value = match blobs.kind {
                BlobKind::Str if visit.role == Role::Key => match raw::ascii_key(py, bytes)? {
                    Some(key) => key,
                    None => self.text(bytes, column.position)?,
                },
                BlobKind::Str => self.text(bytes, column.position)?,
                BlobKind::Bytes if bytes.len() >= raw::PARALLEL_FROM => {
                    self.interrupts.resume_collector();
                    Source::new_bytes(py, bytes.len(), |output| {
                        output.destination().copy_from(py, bytes)
                    })?
                }
                BlobKind::Bytes => raw::new_bytes(py, bytes)?,
                BlobKind::ByteArray => raw::new_bytearray(py, bytes)?,
                BlobKind::BigInt => big_int(py, bytes)?,
            };
            self.values.push(value);
        }
        Ok(())
    }

    #[inline]
    pub fn text(&mut self, bytes: &[u8], at: usize) -> Result<Object<'py>> {
        if let Some(ascii) = raw::new_ascii(self.py, bytes)? {
            return Ok(ascii);
        }
        if let Some(wide) = text::Wide::of(self.frame.header(), bytes) {
            return Ok(raw::new_wide(self.py, wide)?);
        }
        self.points.clear();
        self.points.checked_reserve(bytes.len())?;
        let mut widest = 0;
        for piece in text::pieces(bytes, 1 << 16) {
            let decoded = text::decode(piece, &mut self.points);
            widest |= decoded.ok_or_else(|| Error::damaged(text::INVALID, at))?;
            self.interrupts.check(piece.len() / 64)?;
        }
        Ok(raw::new_text(self.py, &self.points, widest)?)
    }

    /// Builds a dictionary-coded column. `words` are its children: the whole vocabulary, or only
    /// the words in use, in order.
    pub fn coded(
        &mut self,
        column: &Column,
        codes: &IntSlice,
        words: &[Visit],
        start: usize,
    ) -> Result {
        let (known, made) = (&self.values[start..], &mut self.made);
        codes.try_for_each(|code| {
            let index = match words {
                [only] => Some((code as usize).wrapping_sub(only.span.start)),
                _ => words.binary_search_by_key(&(code as usize), |word| word.span.start).ok(),
            };
            let word = index.and_then(|index| known.get(index));
            made.push(
                word.ok_or_else(|| Error::damaged("a code names no word", column.position))?
                    .clone(),
            );
            Ok(self.interrupts.check(1)?)
        })
    }
}

/// The minimum and the size of the range, if the range is so narrow that at least half of the ints
/// are repeats.
#[inline]
fn repeating_range(ints: &IntSlice) -> Option<(i64, usize)> {
    if ints.count < SHARED_INTS_FROM || ints.is_u64() {
        return None;
    }
    let narrow =
        ints.narrow_bounds().filter(|&(least, most)| most.abs_diff(least) < ints.count as u64 / 2);
    let (least, most) = narrow.unwrap_or_else(|| ints.bounds());
    let span = most.abs_diff(least).checked_add(1)? as usize;
    (span <= ints.count / 2).then_some((least, span))
}

fn big_int<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    let options = raw::new_dict(py)?.cast_into::<PyDict>()?;
    options.set_item(intern!(py, "signed"), true)?;
    let arguments = (raw::new_bytes(py, bytes)?, intern!(py, "little"));
    py.get_type::<PyInt>().call_method(intern!(py, "from_bytes"), arguments, Some(&options))
}
