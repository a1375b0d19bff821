//! Objects that their kinds join from their states.

use std::mem::take;
use std::sync::Arc;

use treepack_format::cost::Budget;
use treepack_format::{BlobKind, Column, Error, Flavor, Role, Visit};

use super::Decoder;
use crate::errors::{BoxedError, Result, UnpackError};
use crate::types::Kind;

impl Decoder<'_, '_> {
    pub fn customs(
        &mut self,
        column: &Column,
        (flavor, name): (Flavor, usize),
        visit: Visit,
        start: usize,
        budget: &mut Budget,
    ) -> Result {
        let named = (flavor, self.reader.first_blob(name, BlobKind::Str)?);
        let (kind, count) = (self.kind(named, name)?, visit.span.count());
        // A user's hook must never be given anything but what its `encode` returned.
        let kind = kind.filter(|_| flavor != Flavor::Registered || !self.has_stand_in);
        self.has_stand_in |= kind.is_none() && visit.in_custom;
        let is_built_in = matches!(flavor, Flavor::Value | Flavor::Container);
        let may_be_target = self.frame.header().references
            && (!is_built_in || kind.as_ref().is_none_or(|kind| kind.shared));
        if visit.role == Role::Shared && !may_be_target {
            return Err(Error::damaged(
                "a reference names a type that is never shared",
                column.position,
            )
            .into());
        }
        if may_be_target && self.built.append_to(visit.span, &mut self.made) {
            return Ok(());
        }
        if let Some(native) = kind.as_ref().and_then(|kind| kind.native())
            && !may_be_target
            && self.join_rows(native, None, count, start, budget)?
        {
            return Ok(());
        }
        self.interrupts.resume_collector();
        let rows = &self.values[start..];
        if let Some(kind) = kind {
            // The length of `made` says which row an error is about.
            if let Some(mut next) = kind.costs(rows, rows.len() > count)? {
                for row in &rows[..count] {
                    self.interrupts.check(4)?;
                    budget.charge(next()?)?;
                    self.made.push(row.clone());
                }
                self.made.clear();
            }
            let mut next = kind.apply(kind.join.bind(self.py), rows, rows.len() > count)?;
            for _ in 0..count {
                self.interrupts.check(16)?;
                self.made.push(next()?);
            }
        } else {
            self.made.extend_from_slice(&rows[..count]);
        }
        if may_be_target {
            self.built.merge(visit.span, &mut self.made)?;
        }
        Ok(())
    }

    /// `None` for a type that a view does not know. The name lies at `position`.
    #[inline]
    pub fn kind(&mut self, named: (Flavor, &[u8]), position: usize) -> Result<Option<Arc<Kind>>> {
        let (mut kinds, flavor) = (take(&mut self.kinds), named.0);
        let kind = kinds.named(self.py, named, |name| {
            let (name, options) = (self.text(name, position)?, self.options);
            let is_optional =
                options.is_view() && !matches!(flavor, Flavor::Value | Flavor::Container);
            match self.interrupts.unpaused(|| Kind::named(flavor, &name, options)) {
                Err(error) if is_optional && error.is_instance_of::<UnpackError>(self.py) => {
                    Ok((None, false))
                }
                found => Ok::<_, BoxedError>(found?),
            }
        });
        self.kinds = kinds;
        kind
    }
}
