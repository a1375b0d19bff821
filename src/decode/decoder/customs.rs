//! Builds the objects of a custom column from their states.

use std::mem::take;
use std::sync::Arc;

use treepack_format::cost::Budget;
use treepack_format::{BlobKind, Column, Error, Flavor, Role, Visit};

use super::Decoder;
use crate::errors::{BoxedError, Result, UnpackError};
use crate::types::Kind;

impl Decoder<'_, '_> {
    /// Pushes an object on `made` for each state in `values[start..]`. For a container, the states
    /// are followed by as many extras. `name` is the byte offset in the frame of the type's name.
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
        let is_built_in = matches!(flavor, Flavor::Value | Flavor::Container);
        let may_be_referenced = self.frame.header().references
            && (!is_built_in || kind.as_ref().is_none_or(|kind| kind.shared));
        if visit.role == Role::Shared && !may_be_referenced {
            return Err(Error::damaged(
                "a reference names a type that is never shared",
                column.position,
            )
            .into());
        }
        if may_be_referenced && self.built.append_to(visit.span, &mut self.made) {
            return Ok(());
        }
        self.join_all(kind, (flavor, visit.in_custom), (start, count), budget)?;
        if may_be_referenced {
            self.built.merge(visit.span, &mut self.made)?;
        }
        Ok(())
    }

    /// Pushes `count` objects on `made`, which has the capacity, from the states in
    /// `values[start..]`. `in_custom` is whether they are inside a custom type's state.
    pub fn join_all(
        &mut self,
        kind: Option<Arc<Kind>>,
        (flavor, in_custom): (Flavor, bool),
        (start, count): (usize, usize),
        budget: &mut Budget,
    ) -> Result {
        // A view leaves the state in place of an object that it cannot build. From then on, skip
        // the user's `decode` hooks, which must get exactly what `encode` returned.
        let kind = kind.filter(|_| flavor != Flavor::Registered || !self.has_stand_in);
        self.has_stand_in |= kind.is_none() && in_custom;
        match (kind.as_ref().and_then(|kind| kind.native()), &kind) {
            (Some(native), _) => self.join_states(native, start, budget),
            (None, Some(kind)) => self.join_in_python(kind, start, count, budget),
            (None, None) => {
                self.made.extend_from_slice(&self.values[start..][..count]);
                Ok(())
            }
        }
    }

    fn join_in_python(
        &mut self,
        kind: &Kind,
        start: usize,
        count: usize,
        budget: &mut Budget,
    ) -> Result {
        self.interrupts.resume_collector();
        let rows = &self.values[start..];
        let has_extras = rows.len() > count;
        // Charge for every object before building any. After an error, the length of `made` tells
        // which object failed, so each object that has been charged gets a placeholder there.
        if let Some(mut next) = kind.costs(rows, has_extras)? {
            for row in &rows[..count] {
                self.interrupts.check(4)?;
                budget.charge(next()?)?;
                self.made.push(row.clone());
            }
            self.made.clear();
        }
        let mut next = Kind::apply(kind.join.bind(self.py), rows, has_extras)?;
        for _ in 0..count {
            self.interrupts.check(16)?;
            self.made.push(next()?);
        }
        Ok(())
    }

    /// The kind that a frame names, or `None` for a type that a view cannot build. `position` is
    /// where the name is stored, for error messages.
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
