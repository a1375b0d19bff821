//! Dataclasses, named tuples and their like, whose fields are read and set where they are stored.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use treepack_format::Group;

use super::native::{Hooks, Native, Numbers, Parts, Shape};
use crate::errors::tolerate;
use crate::raw::{self, Instances, Object, Row, Template, Text};

enum Storage {
    Items,
    Slots,
    Dict(Template),
}

struct Record {
    instances: Instances,
    names: Py<PyTuple>,
    storage: Storage,
    /// Whether it has a `__dict__` besides, which must then be empty.
    has_spare_dict: bool,
    /// The Python hook, for an instance that stores its fields in an unusual way.
    encode: Py<PyAny>,
}

pub fn native(
    class: &Bound<PyType>,
    names: &Bound<PyTuple>,
    slots: &Bound<PyTuple>,
    has_dict: bool,
    encode: Py<PyAny>,
) -> PyResult<Option<Native>> {
    let (py, keys) = (class.py(), names.as_slice());
    let Some(instances) = tolerate(py, Instances::new(class, slots.as_slice()))? else {
        return Ok(None);
    };
    let template = Template::new(py, keys)?;
    let is_name = |key| Text::of(key).is_some();
    if !keys.iter().all(is_name) || template.width(py) != keys.len() {
        return Ok(None);
    }
    let storage = match slots.len() {
        0 if class.is_subclass_of::<PyTuple>()? => Storage::Items,
        0 if has_dict => Storage::Dict(template),
        count if count == keys.len() => Storage::Slots,
        _ => return Ok(None),
    };
    let has_spare_dict = has_dict && !matches!(storage, Storage::Dict(_));
    let mut shape = Shape::of(Some(Group::Record(keys.len())));
    shape.names.extend(names.iter().map(Bound::unbind));
    let names = names.clone().unbind();
    Ok(Some(Native::new(shape, Record { instances, names, storage, has_spare_dict, encode })))
}

impl Record {
    #[inline(always)]
    fn split_stored<'py>(&self, object: &Object<'py>, parts: &mut Row<'py>) -> PyResult<bool> {
        let (names, dict) =
            (self.names.bind(object.py()).as_slice(), || self.instances.dict(object));
        if self.has_spare_dict && dict()?.map_or(Ok(true), |dict| dict.is_truthy())? {
            return Ok(false);
        }
        Ok(match self.storage {
            Storage::Items => {
                let items = object.cast::<PyTuple>().map(PyTupleMethods::as_slice).ok();
                let items =
                    items.filter(|it| it.len() == names.len() && self.instances.has(object));
                items.map(|items| items.iter().for_each(|it| parts.push(it.clone()))).is_some()
            }
            Storage::Slots => {
                self.instances.slots(object).all(|value| value.map(|it| parts.push(it)).is_some())
            }
            Storage::Dict(_) => dict()?.is_some_and(|dict| {
                dict.is_exact_instance_of::<PyDict>() && raw::push_values(&dict, names, parts)
            }),
        })
    }

    /// Gives the parts that are left, so that equal objects get the same bytes.
    #[cold]
    fn split_in_python<'py>(&self, object: &Object<'py>, parts: &mut Row<'py>) -> PyResult<bool> {
        let (py, width) = (object.py(), self.names.bind(object.py()).len());
        let fields = self.encode.bind(py).call1((object,))?;
        for name in self.names.bind(py).iter().skip(width - parts.remaining()) {
            parts.push(fields.get_item(name)?);
        }
        Ok(true)
    }
}

impl Hooks for Record {
    fn split<'py>(
        &self,
        object: &Object<'py>,
        _: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        Ok(self.split_stored(object, parts)? || self.split_in_python(object, parts)?)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let value = |field| parts.get(field).clone();
        let Storage::Dict(template) = &self.storage else {
            return self.instances.make(py, self.names.bind(py).len(), value).map(Some);
        };
        let object = self.instances.make(py, 0, value)?;
        Instances::set_dict(&object, &template.fill(py, |field| parts.get(field))?)?;
        Ok(Some(object))
    }
}
