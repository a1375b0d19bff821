//! Checking a whole frame without building anything.

use crate::cost::Budget;
use crate::{BlobKind, Column, Error, Form, Reader, Result, Span, Visit, Visitor, Walk, text};

/// Reads every column under the root, and checks it as far as is possible without Python: the
/// checksum, that keys are distinct and that custom states make sense are left to the caller.
pub fn verify(reader: &Reader, walk: &mut Walk, budget: &mut Budget) -> Result<()> {
    walk.run(reader, &[reader.root()], budget, &mut Verifier { reader, points: Vec::new() })
}

struct Verifier<'r, 'a> {
    reader: &'r Reader<'a>,
    points: Vec<u32>,
}

impl Verifier<'_, '_> {
    fn text(&mut self, bytes: &[u8], at: usize) -> Result<()> {
        if bytes.is_ascii() || text::decode(bytes, &mut self.points).is_some() {
            return Ok(());
        }
        Err(Error::damaged(text::INVALID, at))
    }
}

impl Visitor for Verifier<'_, '_> {
    type Error = Error;

    fn leaf(&mut self, column: &Column, visit: Visit, _: &mut Budget) -> Result<()> {
        let (reader, items) = (self.reader, visit.span.items());
        match &column.form {
            Form::Bool(ints) => {
                ints.load(reader, items)?.try_for_each(|bit| column.truth(bit).map(drop))
            }
            Form::Blobs(blobs) => {
                let (bytes, mut ranges) = blobs.load(reader, items)?;
                ranges.try_for_each(|range| match (range?, blobs.kind) {
                    (range, BlobKind::Str) => self.text(&bytes[range], column.position),
                    _ => Ok(()),
                })
            }
            Form::Arrays(arrays) => {
                arrays.try_for_each(reader, items, arrays.dtype(reader)?.item_size(), |_, _| Ok(()))
            }
            _ => Ok(()),
        }
    }

    fn branch(&mut self, column: &Column, visit: Visit, _: &[Visit], _: &mut Budget) -> Result<()> {
        let (reader, items) = (self.reader, visit.span.items());
        match &column.form {
            Form::Sequence { offsets, .. } | Form::Map { offsets, .. } => {
                offsets.load(reader, items)?.try_for_each(|range| range.map(drop))
            }
            Form::Coded { words, codes } => {
                let mut highest = 0;
                codes.load(reader, items)?.try_for_each(|code| {
                    highest = highest.max(code as usize);
                    Ok::<_, Error>(())
                })?;
                reader.column(Span::item(*words, highest)).map(drop)
            }
            Form::Custom { name, .. } => self.text(reader.first_blob(*name, BlobKind::Str)?, *name),
            _ => Ok(()),
        }
    }

    fn again(&mut self, _: Visit, _: &mut Budget) -> Result<()> {
        Ok(())
    }
}
