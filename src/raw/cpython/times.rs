//! Creating a `datetime` directly. CPython's constructor checks the fields and the zone again,
//! which doubles the time.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDate, PyDateTime, PyType, PyTzInfo};

use crate::raw::Object;

pub struct DateTimeMaker {
    class: Py<PyType>,
    date_class: Py<PyType>,
    zone_class: Py<PyType>,
}

impl DateTimeMaker {
    pub fn new(py: Python) -> Self {
        Self {
            class: py.get_type::<PyDateTime>().unbind(),
            date_class: py.get_type::<PyDate>().unbind(),
            zone_class: py.get_type::<PyTzInfo>().unbind(),
        }
    }

    /// `None` if the fields are not a valid time, or `zone` is neither a `tzinfo` nor `None`.
    #[inline(always)]
    pub fn make<'py>(
        &self,
        py: Python<'py>,
        fields: [i64; 8],
        zone: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let [year @ 1..=9999, month @ 1..=12, day @ 1..=31, hour @ 0..24, minute @ 0..60, ..] =
            fields
        else {
            return Ok(None);
        };
        let [.., second @ 0..60, micros @ 0..1_000_000, fold @ 0..2] = fields else {
            return Ok(None);
        };
        let zone = Some(zone).filter(|zone| !zone.is_none());
        if (day > 28 && day > days_in(year, month)) || zone.is_some_and(|zone| !self.is_zone(zone))
        {
            return Ok(None);
        }
        let data =
            [year >> 8, year, month, day, hour, minute, second, micros >> 16, micros >> 8, micros];
        // SAFETY: `datetime`'s allocator takes a flag in place of an item count, and allocates the
        // `tzinfo` field only if it is set. Every field of the layout in `datetime.h` is written.
        unsafe {
            let class = self.class.bind(py).as_type_ptr();
            let Some(allocate) = (*class).tp_alloc else { return Ok(None) };
            let object = Bound::from_owned_ptr_or_err(py, allocate(class, zone.is_some().into()))?;
            let time = object.as_ptr().cast::<ffi::PyDateTime_DateTime>();
            (*time).hashcode = -1;
            (*time).hastzinfo = zone.is_some().into();
            (*time).data = data.map(|byte| byte as u8);
            (*time).fold = fold as u8;
            if let Some(zone) = zone {
                (&raw mut (*time).tzinfo).write(zone.clone().into_ptr());
            }
            Ok(Some(object))
        }
    }

    /// The `date` of a day that exists. Python does not check its fields again.
    #[inline(always)]
    pub fn make_date<'py>(
        &self,
        py: Python<'py>,
        year: u16,
        month: u8,
        day: u8,
    ) -> PyResult<Object<'py>> {
        // A wrong month would index past a table in CPython.
        assert!((1..=12).contains(&month));
        // SAFETY: a `date` is not tracked by the collector, and is freed by `PyObject_Free`. Every
        // field of the layout in `datetime.h` is set.
        unsafe {
            let date = ffi::PyObject_New::<ffi::PyObject>(self.date_class.bind(py).as_type_ptr());
            let object = Bound::from_owned_ptr_or_err(py, date)?;
            let (date, [high, low]) = (date.cast::<ffi::PyDateTime_Date>(), year.to_be_bytes());
            ((*date).hashcode, (*date).hastzinfo, (*date).data) = (-1, 0, [high, low, month, day]);
            Ok(object)
        }
    }

    /// Like `cast_exact`, which looks up the class on each call.
    #[inline(always)]
    pub fn as_date<'a, 'py>(&self, object: &'a Object<'py>) -> Option<&'a Bound<'py, PyDate>> {
        // SAFETY: its type was just checked.
        (object.get_type_ptr().cast() == self.date_class.as_ptr())
            .then(|| unsafe { object.cast_unchecked() })
    }

    #[inline(always)]
    fn is_zone(&self, object: &Object) -> bool {
        // SAFETY: the object's class is alive.
        let base = unsafe { (*object.get_type_ptr()).tp_base };
        base.cast() == self.zone_class.as_ptr() || object.is_instance_of::<PyTzInfo>()
    }
}

fn days_in(year: i64, month: i64) -> i64 {
    match month {
        2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}
