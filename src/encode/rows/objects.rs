//! Objects that have a native kind, in a row: records, enums, times and the like.

use std::num::NonZero;

use foldhash::HashMap;
use pyo3::prelude::*;
use pyo3::types::PyTzInfo;
use smallvec::SmallVec;
use treepack_format::grow::Grow;
use treepack_format::{MAX_DEPTH, RowWriter, UTC_LEVELS};

use super::{Context, Holder, Outcome, Place, RowEncoder};
use crate::encode::blank::Blank;
use crate::encode::builder::FrameBuilder;
use crate::encode::guard::CUSTOM_WEIGHT;
use crate::encode::job::Sharing;
use crate::errors::{Result, out_of_memory};
use crate::raw::Object;
use crate::types::{Native, Numbers, StateParts};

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
    kind: Option<Bound<'py, Native>>,
    /// The position of its template in the frame, once that is written.
    template: Option<NonZero<usize>>,
}

impl<'py> Classes<'py> {
    /// The index of the class of `object`.
    #[inline(always)]
    fn find(&mut self, object: &Object<'py>, frame: &mut FrameBuilder) -> Result<usize> {
        let address = object.get_type_ptr().addr();
        let mut first = self.all[..self.all.len().min(SCANNED_CLASSES)].iter();
        let known = first.position(|known| known.object.as_ptr().addr() == address);
        match known.or_else(|| self.later.as_ref()?.get(&address).copied()) {
            Some(index) => Ok(index),
            None => self.add(object, frame),
        }
    }

    #[inline(never)]
    fn add(&mut self, object: &Object<'py>, frame: &mut FrameBuilder) -> Result<usize> {
        let (class, index) = (object.get_type().into_any(), self.all.len());
        let kind = frame.kinds.with_row_form(object)?;
        if let Some(form) = kind.as_ref().and_then(|kind| kind.get().row_form()) {
            frame.writer.require(form.traits.feature);
        }
        self.all.try_reserve(1).map_err(out_of_memory)?;
        if index >= SCANNED_CLASSES {
            let later = self.later.get_or_insert_default();
            later.try_reserve(1).map_err(out_of_memory)?;
            later.insert(class.as_ptr().addr(), index);
        }
        self.all.push(Class { object: class, kind, template: None });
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
        let number = self.classes.find(&context.items[index], context.frame)?;
        let Class { kind, template: position, .. } = &mut self.classes.all[number];
        let Some(native) = kind.as_ref().map(Bound::get) else { return self.blank(context, index) };
        let out = &mut self.buffers.out;
        // Until the survey has run, it is not known whether the object appears twice.
        let form =
            native.row_form().filter(|form| !form.traits.has_identity || context.frame.is_surveyed);
        let Some(form) = form else {
            return Ok(Outcome::NeedsColumn);
        };
        if form.is_timezone && context.items[index].is(&*PyTzInfo::utc(py)?) {
            context.reach(place.depth + UTC_LEVELS as u32)?;
            out.utc();
            return Ok(Outcome::Written);
        }
        let (levels, parts) = (1 + u32::from(native.shape.group.is_some()), native.shape.objects());
        context.frame.interrupts.check(CUSTOM_WEIGHT + parts)?;
        let mut children = context.enter(index, place, levels, CUSTOM_WEIGHT + parts)?;
        // Two objects can share the `__dict__` that holds their fields.
        children.sharing = children.sharing.max(Sharing::Maybe);
        context.items.checked_reserve(parts)?;
        let (object, class) = (context.items[index].clone(), number as u32);
        let (first, start) = (context.items.len(), out.size());
        let Some(template) = &form.template else {
            out.snippet(&form.head);
            split_state(native, &object, out, context)?;
            let is_record = !native.shape.names.is_empty();
            let holder =
                if is_record { Holder::Record { class, mask: u64::MAX } } else { Holder::Value };
            return self.write_children(context, (holder, start, children), first);
        };
        if position.is_none() {
            *position = NonZero::new(context.frame.writer.template(template));
        }
        let position = position.map_or(0, NonZero::get);
        // An empty container is one level deeper, even if only the template holds it.
        let omits_containers = (children.depth as usize) < MAX_DEPTH;
        if omits_containers
            && let Some(fields) = &form.fields
            && let Some(mask) =
                fields.split(&object, (template, position), out, context.rest(children.depth))
        {
            let pushed = context.items.len() - first;
            let skipped = if pushed == 0 { 0 } else { mask.count_ones() as usize - pushed };
            let container = (Holder::Record { class, mask }, start, children);
            return self.continue_container(context, container, (first, first, skipped));
        }
        let (record, interrupts) = ((&*native.converter, &object), &context.frame.interrupts);
        let mask = form.split(record, omits_containers, context.items, interrupts)?;
        out.record(template, position, mask);
        self.write_children(context, (Holder::Record { class, mask }, start, children), first)
    }

    /// Writes the object at `index` if it is a [`Blank`] of a plain dtype.
    #[inline(never)]
    fn blank(&mut self, context: &mut Context<'_, 'py>, index: usize) -> Result<Outcome> {
        let blank = context.items[index].cast_exact::<Blank>().ok();
        let written = blank.map(|blank| context.frame.write_blank(blank.py(), blank.get()));
        Ok(self.link_if_written(written.transpose()?.flatten()))
    }

    /// For an error's path: the name of the field that is child `child` of a [`Holder::Record`].
    pub fn field_name(&self, class: u32, mask: u64, child: usize) -> Option<Object<'py>> {
        let Class { object: class, kind, .. } = &self.classes.all[class as usize];
        let field = (0..u64::BITS as usize).filter(|bit| mask >> bit & 1 != 0).nth(child);
        let name = kind.as_ref()?.get().shape.names.get(field.unwrap_or(child))?;
        Some(name.bind(class.py()).clone())
    }
}

/// Writes the leading ints of the state of `object`, and pushes its other parts.
#[inline(never)]
fn split_state<'py>(
    native: &Native,
    object: &Object<'py>,
    out: &mut RowWriter,
    context: &mut Context<'_, 'py>,
) -> Result {
    let (mut numbers, first) = (Numbers::default(), context.items.len());
    native.split_one(object, &mut numbers, context.items, &context.frame.interrupts)?;
    for &number in &numbers[..native.shape.numbers] {
        out.int(number);
    }
    context.frame.writer.charge(native.cost(StateParts::single(&context.items[first..])));
    Ok(())
}
