//! Objects that have a native kind, in a row: records, enums, times and the like.

use std::sync::Arc;

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::PyTzInfo;
use smallvec::SmallVec;
use treepack_format::{BlobKind, Flavor, Group, MAX_DEPTH, SequenceKind, UTC_LEVELS};

use super::{Context, Holder, Outcome, Place, RowEncoder, write_text};
use crate::encode::blank::Blank;
use crate::encode::guard::CUSTOM_WEIGHT;
use crate::encode::job::Sharing;
use crate::errors::{Result, out_of_memory};
use crate::raw::{Object, Text};
use crate::types::{Kind, Numbers, StateParts};

/// With more classes than this, they are looked up in a hash table and not scanned.
const SCANNED_CLASSES: usize = 8;

/// The classes that the rows of one frame have met.
#[derive(Default)]
pub(super) struct Classes<'py> {
    all: SmallVec<[Class<'py>; 4]>,
    /// The index in `all` of each class past the first [`SCANNED_CLASSES`], by its address.
    later: Option<Box<HashMap<usize, usize>>>,
}

struct Class<'py> {
    object: Object<'py>,
    /// `None` if only a column can hold its objects.
    kind: Option<Arc<Kind>>,
    is_timezone: bool,
    /// The position of its template in the frame, once that is written.
    template: Option<usize>,
}

impl<'py> Classes<'py> {
    /// The index of the class of `object`.
    #[inline(always)]
    fn find(&mut self, object: &Object<'py>, context: &mut Context) -> Result<usize> {
        let address = object.get_type_ptr().addr();
        let mut first = self.all.iter().take(SCANNED_CLASSES);
        let known = first.position(|known| known.object.as_ptr().addr() == address);
        match known.or_else(|| self.later.as_ref()?.get(&address).copied()) {
            Some(index) => Ok(index),
            None => self.add(object, context),
        }
    }

    #[inline(never)]
    fn add(&mut self, object: &Object<'py>, context: &mut Context) -> Result<usize> {
        let (class, index) = (object.get_type().into_any(), self.all.len());
        let kind = context.frame.kinds.with_row_form(object)?;
        let name = kind.as_ref().and_then(|kind| kind.native()?.row_form());
        let is_timezone =
            name.is_some_and(|form| form.flavor == Flavor::Value && form.name == b"timezone");
        if let Some(kind) = &kind {
            context.frame.writer.require(kind.feature);
        }
        self.all.try_reserve(1).map_err(out_of_memory)?;
        if index >= SCANNED_CLASSES {
            let later = self.later.get_or_insert_default();
            later.try_reserve(1).map_err(out_of_memory)?;
            later.insert(class.as_ptr().addr(), index);
        }
        self.all.push(Class { object: class, kind, is_timezone, template: None });
        Ok(index)
    }
}

impl<'py> RowEncoder<'py> {
    #[inline(never)]
    pub(super) fn object(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
    ) -> Result<Outcome> {
        let (py, address) = (context.items[index].py(), context.items[index].as_ptr().addr());
        if context.findings.is_some_and(|findings| findings.diverted.contains_key(&address)) {
            return Ok(Outcome::NeedsColumn);
        }
        let number = self.classes.find(&context.items[index].clone(), context)?;
        let Class { kind, is_timezone, .. } = &self.classes.all[number];
        let Some(native) = kind.as_ref().and_then(|kind| kind.native()) else {
            let blank = context.items[index].cast_exact::<Blank>().ok();
            let written = blank.map(|blank| context.frame.write_blank(py, blank.get()));
            return Ok(self.link_if_written(written.transpose()?.flatten()));
        };
        // Until the survey has run, it is not known whether the object appears twice.
        if !context.frame.is_surveyed && kind.as_ref().is_some_and(|kind| kind.has_identity) {
            return Ok(Outcome::NeedsColumn);
        }
        if *is_timezone && context.items[index].is(&*PyTzInfo::utc(py)?) {
            context.reach(place.depth + UTC_LEVELS as u32)?;
            self.buffers.out.utc();
            return Ok(Outcome::Written);
        }
        let (shape, Some(form)) = (&native.shape, native.row_form()) else {
            return Ok(Outcome::NeedsColumn);
        };
        let (levels, weight) =
            (1 + u32::from(shape.group.is_some()), CUSTOM_WEIGHT + shape.objects());
        context.frame.interrupts.check(weight)?;
        let mut children = context.enter(index, place, levels, weight)?;
        // Two objects can share the `__dict__` that holds their fields.
        children.sharing = children.sharing.max(Sharing::Maybe);
        let (object, interrupts) = (context.items[index].clone(), &context.frame.interrupts);
        let (out, class) = (&mut self.buffers.out, number as u32);
        let (first, start) = (context.items.len(), out.size());
        if let Some(template) = &form.template {
            // An empty container is one level deeper, even if only the template holds it.
            let omits_containers = (children.depth as usize) < MAX_DEPTH;
            let mask = form.split(
                (&*native.converter, &object),
                omits_containers,
                context.items,
                interrupts,
            )?;
            let position = self.classes.all[number].template;
            let position = position.unwrap_or_else(|| context.frame.writer.template(template));
            out.record(template, position, mask);
            self.classes.all[number].template = Some(position);
            return self.write_children(
                context,
                (Holder::Record { class, mask }, start, children),
                first,
            );
        }
        let (mut numbers, mut holder) = (Numbers::default(), Holder::Value);
        native.split_one(&object, &mut numbers, context.items, interrupts)?;
        out.object(form.flavor, &form.name);
        match shape.group {
            Some(Group::Record(width)) => {
                out.dict(width);
                for name in shape.names.iter().filter_map(|name| Text::of(name.bind(py))) {
                    write_text(out, BlobKind::Str, name);
                }
                holder = Holder::Record { class, mask: u64::MAX };
            }
            Some(Group::Tuple(width)) => out.sequence(SequenceKind::Tuple, width),
            None => {}
        }
        numbers[..shape.numbers].iter().for_each(|&number| out.int(number));
        context.frame.writer.charge(native.cost(StateParts::single(&context.items[first..])));
        self.write_children(context, (holder, start, children), first)
    }

    /// For an error's path: the name of the field that is child `child` of a [`Holder::Record`].
    pub fn field_name(&self, class: u32, mask: u64, child: usize) -> Option<Object<'py>> {
        let Class { object: class, kind, .. } = &self.classes.all[class as usize];
        let field = (0..u64::BITS as usize).filter(|bit| mask >> bit & 1 != 0).nth(child);
        let name = kind.as_ref()?.native()?.shape.names.get(field.unwrap_or(child))?;
        Some(name.bind(class.py()).clone())
    }
}
