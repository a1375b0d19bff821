//! UUIDs whose safety is unknown, as nearly all are.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use treepack_format::Group;

use super::native::{Hooks, Native, Numbers, Parts, Shape};
use crate::errors::tolerate;
use crate::raw::{self, Builtin, Instances, Object, Row};

struct Uuids {
    instances: Instances,
    unknown: Py<PyAny>,
}

pub fn native(class: &Bound<PyType>, unknown: &Object) -> PyResult<Option<Native>> {
    let instances = || Instances::new(class, &[class.getattr("int")?, class.getattr("is_safe")?]);
    Ok(tolerate(class.py(), instances())?.map(|instances| {
        let hooks = Uuids { instances, unknown: unknown.clone().unbind() };
        Native::new(Shape::of(Some(Group::Tuple(2))), hooks)
    }))
}

impl Hooks for Uuids {
    fn split<'py>(
        &self,
        uuid: &Object<'py>,
        _: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        let (py, mut slots) = (uuid.py(), self.instances.slots(uuid).flatten());
        let (Some(int), Some(safety)) = (slots.next(), slots.next()) else { return Ok(false) };
        if raw::builtin(&int) != Builtin::Int || !safety.is(&self.unknown) {
            return Ok(false);
        }
        parts.push(raw::new_bytes(py, &int.extract::<u128>()?.to_be_bytes())?);
        parts.push(py.None().into_bound(py));
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let bytes = parts.get(0).cast_exact::<PyBytes>().ok().filter(|_| parts.get(1).is_none());
        let Some(bytes) = bytes.and_then(|it| it.as_bytes().try_into().ok()) else {
            return Ok(None);
        };
        let slots = [&raw::new_wide_int(py, u128::from_be_bytes(bytes))?, self.unknown.bind(py)];
        self.instances.make(py, 2, |slot| slots[slot].clone()).map(Some)
    }
}
