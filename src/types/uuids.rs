//! UUIDs, which are stored as their 16 bytes and the value of their `is_safe`.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyType};
use treepack_format::Group;

use super::converter::{Converter, Numbers, StateParts, StateShape};
use super::messages::damaged;
use super::native::Native;
use crate::errors::{Result, refusal};
use crate::raw::{self, Instances, Object, Row};

const LABEL: &str = "UUID";

struct Uuids {
    /// Reads and sets the slots `int` and `is_safe`.
    instances: Instances,
    /// Each member of `SafeUUID`, with its value. The usual one is first.
    safeties: [(Py<PyAny>, Py<PyAny>); 3],
}

pub fn native(class: &Bound<PyType>, safety: &Bound<PyType>) -> PyResult<Native> {
    let instances = Instances::new(class, &[class.getattr("int")?, class.getattr("is_safe")?])?;
    let with_value = |name| {
        let member = safety.getattr(name)?;
        let value = member.getattr("value")?;
        PyResult::Ok((member.unbind(), value.unbind()))
    };
    let safeties = [with_value("unknown")?, with_value("safe")?, with_value("unsafe")?];
    let shape = StateShape { group: Some(Group::Tuple(2)), ..StateShape::default() };
    Ok(Native::new(LABEL, shape, Uuids { instances, safeties }))
}

impl Converter for Uuids {
    fn split<'py>(&self, uuid: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        let (py, mut slots) = (uuid.py(), self.instances.slots(uuid).flatten());
        if let (Some(int), Some(safety)) = (slots.next(), slots.next())
            && int.is_instance_of::<PyInt>()
            && let Some((_, safety)) = self.safeties.iter().find(|(member, _)| safety.is(member))
        {
            parts.push(raw::new_bytes(
                py,
                &raw::wide_int(&int).map_or_else(|| int.extract(), Ok)?.to_be_bytes(),
            )?);
            parts.push(safety.bind(py).clone());
            return Ok(());
        }
        Err(refusal("a UUID's `int` must be an int, and its `is_safe` a SafeUUID").into())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let stored = parts.get(1);
        let is_stored =
            |value: &Py<PyAny>| stored.is(value) || raw::same_key(stored, value.bind(py));
        if let Ok(bytes) = parts.get(0).cast_exact::<PyBytes>()
            && let Ok(bytes) = bytes.as_bytes().try_into()
            && let Some((safety, _)) = self.safeties.iter().find(|(_, value)| is_stored(value))
        {
            let slots = [&raw::new_wide_int(py, u128::from_be_bytes(bytes))?, safety.bind(py)];
            return Ok(self.instances.make(py, 2, |slot| slots[slot].clone())?);
        }
        Err(damaged(LABEL))
    }
}
