//! Records: dataclasses, named tuples, and the classes of attrs and msgspec. A record's state is a
//! dict of its fields.
//!
//! Fields are read and set directly in the instance's storage, so no `__init__`, property or
//! `__setattr__` converts a value a second time.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyTuple, PyType};
use treepack_format::Group;

use super::converter::{Converter, Numbers, Runs, StateParts, StateShape};
use super::messages::{USE_HOOKS, quote};
use super::native::Native;
use crate::errors::{Result, UnpackError, final_refusal, refusal, tolerate};
use crate::raw::{self, Instances, Object, Row, Template, Text};

/// What Python finds out about a record class, once.
pub struct Description<'py> {
    pub class: Bound<'py, PyType>,
    /// The name of the class in error messages.
    pub label: String,
    /// The field names, in order.
    pub names: Bound<'py, PyTuple>,
    /// By field name, a function that returns the field's default value.
    pub defaults: Bound<'py, PyDict>,
    /// For each field, its default if that is a constant, and otherwise `None`.
    pub constants: Vec<Py<PyAny>>,
    /// By name, the descriptor of each of the class's `__slots__`, including inherited ones.
    pub slots: Bound<'py, PyDict>,
    /// Attributes that are not part of the value, such as caches. They are not stored.
    pub ignored: Bound<'py, PyFrozenSet>,
    /// Those of `ignored` that must be `None` in a new instance, rather than unset.
    pub cleared: Vec<Object<'py>>,
}

/// Where an instance keeps its fields.
enum Storage {
    /// They are the items of a tuple.
    Items,
    /// They are exactly its slots.
    Slots,
    /// They are in its `__dict__`.
    Dict(Template),
    /// Anything else: some fields are in slots and some in the `__dict__`, a slot is not a field,
    /// or an attribute must be cleared.
    Mixed { slots: Vec<Initial>, dict: Option<(Template, Vec<Initial>)> },
}

/// What an attribute of a new instance is set to.
#[derive(Clone, Copy)]
enum Initial {
    Field(usize),
    None,
}

struct Record {
    class: Py<PyType>,
    label: String,
    names: Py<PyTuple>,
    ignored: Py<PyFrozenSet>,
    instances: Instances,
    /// The names of the slots that `instances` reads, in its order.
    slot_names: Vec<Py<PyAny>>,
    storage: Storage,
    has_dict: bool,
    is_abstract: bool,
    has_finalizer: bool,
}

pub fn native(description: &Description) -> PyResult<Native> {
    let Description { class, label, names, defaults, constants, slots, ignored, cleared } =
        description;
    let py = class.py();
    let unsupported = |why: &str| refusal(format!("{label} {why}: {USE_HOOKS}"));
    let are_strings = names.iter().all(|name| Text::of(&name).is_some());
    if !are_strings || PyFrozenSet::new(py, names)?.len() != names.len() {
        return Err(unsupported("has field names that are not distinct strings"));
    }
    let has_dict = class.getattr("__dictoffset__")?.is_truthy()?;
    let is_tuple = class.is_subclass_of::<PyTuple>()?;

    // Divide the attributes that a new instance gets between its slots and its `__dict__`.
    let (mut slot_names, mut in_slots) = (Vec::new(), Vec::new());
    let (mut dict_keys, mut in_dict) = (Vec::new(), Vec::new());
    let fields = names.iter().enumerate().map(|(index, name)| (name, Initial::Field(index)));
    for (name, initial) in fields.chain(cleared.iter().map(|name| (name.clone(), Initial::None))) {
        if slots.contains(&name)? {
            slot_names.push(name);
            in_slots.push(initial);
        } else if has_dict {
            dict_keys.push(name);
            in_dict.push(initial);
        } else if matches!(initial, Initial::None) {
            return Err(unsupported(&format!("has no slot {}", quote(&name)?)));
        }
    }
    // The other slots are only read, to refuse an instance that has a value in one.
    for (name, _) in slots {
        if !names.contains(&name)? && !ignored.contains(&name)? {
            slot_names.push(name);
        }
    }
    let storage = if is_tuple {
        Storage::Items
    } else if cleared.is_empty() && slot_names.is_empty() && has_dict {
        Storage::Dict(Template::new(py, &dict_keys)?)
    } else if cleared.is_empty() && [in_slots.len(), slot_names.len()] == [names.len(); 2] {
        Storage::Slots
    } else {
        let template =
            (!dict_keys.is_empty()).then(|| Template::new(py, &dict_keys)).transpose()?;
        Storage::Mixed { slots: in_slots, dict: template.map(|template| (template, in_dict)) }
    };

    let descriptors = slot_names.iter().map(|name| slots.as_any().get_item(name));
    let descriptors = descriptors.collect::<PyResult<Vec<_>>>()?;
    let instances = tolerate(py, Instances::new(class, &descriptors))?
        .ok_or_else(|| unsupported("keeps more than plain attributes in its instances"))?;
    let abstract_methods = class.getattr_opt("__abstractmethods__")?;
    let record = Record {
        class: class.clone().unbind(),
        label: label.clone(),
        names: names.clone().unbind(),
        ignored: ignored.clone().unbind(),
        instances,
        slot_names: slot_names.into_iter().map(Bound::unbind).collect(),
        storage,
        has_dict,
        // Python does not stop an abstract subclass of `tuple` from being instantiated.
        is_abstract: !is_tuple && abstract_methods.map_or(Ok(false), |set| set.is_truthy())?,
        has_finalizer: class.hasattr("__del__")?,
    };
    let default = |name| Ok(defaults.get_item(name)?.map(Bound::unbind));
    let shape = StateShape {
        group: Some(Group::Record(names.len())),
        names: names.iter().map(Bound::unbind).collect(),
        defaults: names.iter().map(default).collect::<PyResult<_>>()?,
        constants: constants.iter().map(|constant| constant.clone_ref(py)).collect(),
        ..StateShape::default()
    };
    Ok(Native::new(label, shape, record))
}

impl Record {
    /// Pushes the fields that `object` stores in the class's order, and returns whether that was
    /// all of them. It pushes nothing if `object` may have attributes besides its fields.
    #[inline(always)]
    fn push_in_order<'py>(&self, object: &Object<'py>, parts: &mut Row<'py>) -> PyResult<bool> {
        let names = self.names.bind(object.py()).as_slice();
        if let Storage::Dict(_) = self.storage {
            return Ok(self.instances.dict(object)?.is_some_and(|dict| {
                dict.is_exact_instance_of::<PyDict>() && raw::push_values(&dict, names, parts)
            }));
        }
        if self.has_dict
            && self.instances.dict(object)?.map_or(Ok(true), |dict| dict.is_truthy())?
        {
            return Ok(false);
        }
        Ok(match self.storage {
            Storage::Items => self.push_items(object, parts),
            Storage::Slots => {
                let mut slots = self.instances.slots(object);
                slots.all(|slot| slot.map(|value| parts.push(value)).is_some())
            }
            _ => false,
        })
    }

    /// Pushes the items of a named tuple, and returns whether it has one for each field.
    #[inline(always)]
    fn push_items<'py>(&self, object: &Object<'py>, parts: &mut Row<'py>) -> bool {
        let Ok(items) = object.cast::<PyTuple>().map(PyTupleMethods::as_slice) else {
            return false;
        };
        if items.len() != parts.remaining() || !self.instances.has(object) {
            return false;
        }
        for item in items {
            parts.push(item.clone());
        }
        true
    }

    /// Pushes the fields that `parts` still lacks, by looking up their names. So the order in which
    /// an instance's attributes were assigned does not change the frame.
    #[inline(never)]
    fn push_by_name<'py>(&self, object: &Object<'py>, parts: &mut Row<'py>) -> PyResult<()> {
        let (names, attributes) = (self.names.bind(object.py()), self.attributes(object)?);
        self.refuse_other_attributes(&attributes)?;
        if let Storage::Items = self.storage {
            if self.push_items(object, parts) {
                return Ok(());
            }
            let cause = format!("this {} does not have one item for each field", self.label);
            return Err(refusal(cause));
        }
        for name in names.iter().skip(names.len() - parts.remaining()) {
            parts.push(attributes.get_item(&name)?.map_or_else(|| self.class_default(&name), Ok)?);
        }
        Ok(())
    }

    /// A new dict of what `object` has in its `__dict__` and its slots.
    fn attributes<'py>(&self, object: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
        let py = object.py();
        let dict = if self.has_dict { self.instances.dict(object)? } else { None };
        let attributes = dict.map_or(Ok(None), |dict| dict.cast::<PyDict>()?.copy().map(Some))?;
        let attributes =
            attributes.map_or_else(|| Ok(raw::new_dict(py)?.cast_into()?), PyResult::Ok)?;
        for (name, value) in self.slot_names.iter().zip(self.instances.slots(object)) {
            if let Some(value) = value {
                attributes.set_item(name, value)?;
            }
        }
        if !self.instances.has(object) {
            return Err(final_refusal(py, "the object's type changed while it was being packed"));
        }
        Ok(attributes)
    }

    fn refuse_other_attributes(&self, attributes: &Bound<PyDict>) -> PyResult<()> {
        let (names, ignored) =
            (self.names.bind(attributes.py()), self.ignored.bind(attributes.py()));
        // An attribute of a named tuple is not a field, even if it has a field's name.
        let fields = if let Storage::Items = self.storage { &[] } else { names.as_slice() };
        let (mut others, mut next_field) = (Vec::new(), 0);
        for (name, _) in attributes {
            // Attributes are mostly in the fields' order, which makes this search short.
            let mut candidates = (next_field..fields.len()).chain(0..next_field);
            if let Some(index) = candidates.find(|&index| raw::same_key(&fields[index], &name)) {
                next_field = index + 1;
            } else if !ignored.contains(&name)? {
                others.push(name.repr()?.to_string_lossy().into_owned());
            }
        }
        if others.is_empty() {
            return Ok(());
        }
        others.sort();
        Err(refusal(format!(
            "this {} has attributes beyond its fields, which would be lost ({}): make them fields, \
             or {USE_HOOKS}",
            self.label,
            others.join(", ")
        )))
    }

    /// The value of a field that an instance does not store. A dataclass leaves the default of a
    /// field with `init=False` on the class.
    #[cold]
    fn class_default<'py>(&self, name: &Object<'py>) -> PyResult<Object<'py>> {
        let py = name.py();
        for base in self.class.bind(py).mro() {
            let namespace = base.getattr(intern!(py, "__dict__"))?;
            if namespace.contains(name)? {
                let default = namespace.get_item(name)?;
                // A descriptor, such as a property or the slot itself, is not a value.
                if default.get_type().hasattr(intern!(py, "__get__"))? {
                    break;
                }
                return Ok(default);
            }
        }
        Err(refusal(format!(
            "this {} stores no value for its field {}: set it, or {USE_HOOKS}",
            self.label,
            quote(name)?
        )))
    }

    #[inline(never)]
    fn join_mixed<'py>(
        &self,
        py: Python<'py>,
        slots: &[Initial],
        dict: Option<&(Template, Vec<Initial>)>,
        parts: StateParts<'_, 'py>,
    ) -> PyResult<Object<'py>> {
        let none = py.None().into_bound(py);
        let value = |initial| match initial {
            Initial::Field(index) => parts.get(index),
            Initial::None => &none,
        };
        let object = self.instances.make(py, slots.len(), |slot| value(slots[slot]).clone())?;
        if let Some((template, values)) = dict {
            Instances::set_dict(&object, &template.fill(py, |entry| value(values[entry]))?)?;
        }
        Ok(object)
    }
}

impl Converter for Record {
    fn split<'py>(&self, object: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        if !self.push_in_order(object, parts)? {
            self.push_by_name(object, parts)?;
        }
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        if self.is_abstract {
            let cause = format!("{} is an abstract class here, so it has no instances", self.label);
            return Err(UnpackError::new_err(cause).into());
        }
        let value = |field| parts.get(field).clone();
        Ok(match &self.storage {
            Storage::Items | Storage::Slots => {
                self.instances.make(py, self.names.bind(py).len(), value)?
            }
            Storage::Dict(template) => {
                let object = self.instances.make(py, 0, value)?;
                Instances::set_dict(&object, &template.fill(py, |field| parts.get(field))?)?;
                object
            }
            Storage::Mixed { slots, dict } => self.join_mixed(py, slots, dict.as_ref(), parts)?,
        })
    }

    fn instances(&self) -> Option<&Instances> {
        let is_plain = matches!(self.storage, Storage::Slots | Storage::Items)
            && !(self.has_dict || self.is_abstract);
        is_plain.then_some(&self.instances)
    }

    fn for_each_field<'py>(
        &self,
        object: &Object<'py>,
        each: &mut dyn FnMut(&Object<'py>),
    ) -> Result {
        self.instances.slots(object).flatten().for_each(|value| each(&value));
        if let Ok(items) = object.cast::<PyTuple>() {
            items.as_slice().iter().for_each(each);
        } else if self.has_dict
            && let Some(dict) = self.instances.dict(object)?
        {
            raw::entries(&dict)?.for_each(|(_, value)| each(&value));
        }
        Ok(())
    }

    fn join_runs(&self) -> Runs {
        if self.has_finalizer { Runs::UserCode } else { Runs::NoPython }
    }
}
