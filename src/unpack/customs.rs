//! Objects that hooks rebuild from their state.

use foldhash::HashMap;
use pyo3::prelude::*;
use treepack_format::cost::Budget;
use treepack_format::{BlobKind, Column, Error, Flavor, Role, Visit};

use super::decoder::Decoder;
use crate::errors::{Done, UnpackError, out_of_memory};
use crate::raw;
use crate::registry::{self, DecodeHooks, KNOWN_MEMBERS};

/// By flavor and the position of the name. A type that a view does not know has `None`.
pub type KnownHooks<'py> = Option<HashMap<(Flavor, usize), Option<DecodeHooks<'py>>>>;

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
        let (hooks, count) = (self.hooks(flavor, name)?, visit.span.count());
        // A user's hook must never be given anything but what its `encode` returned.
        let hooks = hooks.filter(|_| flavor != Flavor::Registered || !self.has_stand_in);
        self.has_stand_in |= hooks.is_none() && visit.in_custom;
        let is_built_in = matches!(flavor, Flavor::Value | Flavor::Container);
        let may_be_target = self.frame.header.references
            && (!is_built_in || hooks.as_ref().is_some_and(|hooks| hooks.shared));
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
        let (states, extras) = self.values[start..].split_at(count);
        let mut members: Vec<usize> = Vec::new();
        for (index, state) in states.iter().enumerate() {
            self.pulse.tick(16)?;
            let Some(hooks) = &hooks else {
                self.made.push(state.clone());
                continue;
            };
            if let Some(&known) = members.iter().find(|&&known| states[known].is(state)) {
                self.made.push(self.made[known].clone());
                continue;
            }
            if flavor == Flavor::Enum && members.len() < KNOWN_MEMBERS {
                members.push(index);
            }
            self.made.push(if let Some(extra) = extras.get(index) {
                let pair = raw::new_tuple(self.py, &mut [state, extra].into_iter().cloned(), 2)?;
                budget.charge(registry::cost_of(hooks.cost.as_ref(), &pair)?)?;
                hooks.decode.call1((state, extra))?
            } else {
                budget.charge(registry::cost_of(hooks.cost.as_ref(), state)?)?;
                hooks.decode.call1((state,))?
            });
        }
        if may_be_target {
            self.built.merge(visit.span, &mut self.made)?;
        }
        Ok(())
    }

    fn hooks(&mut self, flavor: Flavor, position: usize) -> Done<Option<DecodeHooks<'py>>> {
        if let Some(known) = self.hooks.get_or_insert_default().get(&(flavor, position)) {
            return Ok(known.clone());
        }
        let name = self.text(self.reader.first_blob(position, BlobKind::Str)?, position)?;
        let options = self.options;
        let is_optional = options.viewing && !matches!(flavor, Flavor::Value | Flavor::Container);
        let hooks = match DecodeHooks::named(
            flavor,
            &name,
            options.trusted,
            options.context.as_ref(),
            options.is_lazy,
        ) {
            Err(error) if is_optional && error.is_instance_of::<UnpackError>(self.py) => None,
            found => Some(found?),
        };
        let known = self.hooks.get_or_insert_default();
        known.try_reserve(1).map_err(out_of_memory)?;
        known.insert((flavor, position), hooks.clone());
        Ok(hooks)
    }
}
