//! Objects that their kinds join from their states.

use treepack_format::cost::Budget;
use treepack_format::{BlobKind, Column, Error, Flavor, Role, Visit};

use super::Decoder;
use crate::errors::{Done, UnpackError, out_of_memory};
use crate::kinds::Kind;

impl<'py> Decoder<'_, 'py> {
    pub fn customs(
        &mut self,
        column: &Column,
        (flavor, name): (Flavor, usize),
        visit: Visit,
        start: usize,
        budget: &mut Budget,
    ) -> Done {
        self.pulse.resume_collector();
        let (kind, count) = (self.kind(flavor, name)?, visit.span.count());
        // A user's hook must never be given anything but what its `encode` returned.
        let kind = kind.filter(|_| flavor != Flavor::Registered || !self.has_stand_in);
        self.has_stand_in |= kind.is_none() && visit.in_custom;
        let is_built_in = matches!(flavor, Flavor::Value | Flavor::Container);
        let may_be_target = self.frame.header().references
            && (!is_built_in || kind.as_ref().is_some_and(|kind| kind.shared));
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
        let rows = &self.values[start..];
        if let Some(kind) = kind {
            // The length of `made` says which row an error is about.
            if let Some(mut next) = kind.costs(rows, rows.len() > count)? {
                for row in &rows[..count] {
                    self.pulse.tick(4)?;
                    budget.charge(next()?)?;
                    self.made.push(row.clone());
                }
                self.made.clear();
            }
            let mut next = kind.apply(&kind.join, rows, rows.len() > count)?;
            for _ in 0..count {
                self.pulse.tick(16)?;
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

    fn kind(&mut self, flavor: Flavor, position: usize) -> Done<Option<Kind<'py>>> {
        if let Some(known) = self.kinds.get_or_insert_default().get(&(flavor, position)) {
            return Ok(known.clone());
        }
        let name = self.text(self.reader.first_blob(position, BlobKind::Str)?, position)?;
        let options = self.options;
        let is_optional = options.is_view() && !matches!(flavor, Flavor::Value | Flavor::Container);
        let kind = match Kind::named(flavor, &name, options) {
            Err(error) if is_optional && error.is_instance_of::<UnpackError>(self.py) => None,
            found => Some(found?),
        };
        let known = self.kinds.get_or_insert_default();
        known.try_reserve(1).map_err(out_of_memory)?;
        known.insert((flavor, position), kind.clone());
        Ok(kind)
    }
}
