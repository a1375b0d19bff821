//! Checking a whole frame without building anything.

use crate::cost::Budget;
use crate::{
    BlobKind, Column, Error, FieldDefault, Form, Keys, Reader, Result, RowObject, Scalar, Span,
    Template, Visit, Visitor, Walk, text,
};

/// Reads and validates every column under the root, as far as is possible without Python. The
/// caller must check the checksum, that keys are distinct, and that the states of custom objects
/// are valid.
///
/// `progress` is called with the work done, in units of about one item. Its error stops the check.
pub fn verify<E: From<Error>>(
    reader: &Reader,
    walk: &mut Walk,
    budget: &mut Budget,
    progress: impl Fn(usize) -> Result<(), E>,
) -> Result<(), E> {
    let mut verifier = Verifier { reader, points: Vec::new(), progress };
    walk.run(reader, &[reader.root()], budget, &mut verifier)
}

struct Verifier<'r, 'a, P> {
    reader: &'r Reader<'a>,
    points: Vec<u32>,
    progress: P,
}

impl<E: From<Error>, P: Fn(usize) -> Result<(), E>> Verifier<'_, '_, P> {
    fn text(&mut self, bytes: &[u8], at: usize) -> Result<(), E> {
        if text::Wide::of(self.reader.header, bytes).is_some() {
            return Ok(());
        }
        for piece in text::pieces(bytes, 4096) {
            self.points.clear();
            if !piece.is_ascii() && text::decode(piece, &mut self.points).is_none() {
                return Err(Error::damaged(text::INVALID, at).into());
            }
            (self.progress)(1 + piece.len() / 64)?;
        }
        Ok(())
    }
}

impl<E: From<Error>, P: Fn(usize) -> Result<(), E>> Visitor for Verifier<'_, '_, P> {
    type Error = E;

    fn leaf(&mut self, column: &Column, visit: Visit, _: &mut Budget) -> Result<(), E> {
        (self.progress)(1)?;
        let (reader, items) = (self.reader, visit.span.items());
        match &column.form {
            Form::Bool(ints) => {
                Ok(ints.load(reader, items)?.try_for_each(|bit| column.truth(bit).map(drop))?)
            }
            Form::Blobs(blobs) => {
                let (bytes, mut ranges) = blobs.load(reader, items)?;
                ranges.try_for_each(|range| match (range?, blobs.kind) {
                    (range, BlobKind::Str) => self.text(&bytes[range], column.position),
                    _ => Ok(()),
                })
            }
            Form::Arrays(arrays) => {
                arrays.try_for_each(reader, items, arrays.dtype(reader)?.item_size(), |_, _| {
                    (self.progress)(1)
                })
            }
            _ => Ok(()),
        }
    }

    fn scalar(&mut self, scalar: Scalar, row: usize) -> Result<(), E> {
        match scalar {
            Scalar::Str(text) => self.text(text, row),
            _ => (self.progress)(1),
        }
    }

    fn dict(&mut self, keys: Keys) -> Result<(), E> {
        keys.scalars().try_for_each(|key| self.scalar(key?, keys.row))
    }

    fn object(&mut self, object: &RowObject, _: bool, _: &mut Budget) -> Result<(), E> {
        self.text(object.name, object.keys.row)
    }

    fn record(
        &mut self,
        template: &Template,
        _: (u64, usize),
        _: bool,
        _: &mut Budget,
    ) -> Result<(), E> {
        self.text(template.class()?.1, template.position())?;
        template.fields()?.try_for_each(|field| {
            let (name, default) = field?;
            if let FieldDefault::Scalar(default) = default {
                self.scalar(default, template.position())?;
            }
            self.scalar(name, template.position())
        })
    }

    fn branch(
        &mut self,
        column: &Column,
        visit: Visit,
        _: &[Visit],
        _: &mut Budget,
    ) -> Result<(), E> {
        let (reader, items) = (self.reader, visit.span.items());
        match &column.form {
            Form::Sequence { offsets, .. } | Form::Map { offsets, .. } => {
                Ok(offsets.load(reader, items)?.try_for_each(|range| range.map(drop))?)
            }
            Form::Coded { words, codes } => {
                let mut highest = 0;
                codes.load(reader, items)?.try_for_each(|code| {
                    highest = highest.max(code as usize);
                    Ok::<_, Error>(())
                })?;
                Ok(reader.column(Span::item(*words, highest)).map(drop)?)
            }
            Form::Custom { name, .. } => self.text(reader.first_blob(*name, BlobKind::Str)?, *name),
            _ => Ok(()),
        }
    }
}
