//! Dates, times and their differences, as the numbers that they are made of.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{
    PyDate, PyDateAccess, PyDateTime, PyDelta, PyDeltaAccess, PyTime, PyTimeAccess, PyType,
    PyTzInfo, PyTzInfoAccess,
};
use treepack_format::Group;

use super::native::{Hooks, Native, Numbers, Parts, Shape};
use crate::raw::{DateTimeMaker, Object, Row};

const DAYS_IN_400_YEARS: i64 = 146_097;
/// From 0000-03-01, where a year ends with its leap day, to the day before ordinal 1.
const BEFORE_ORDINALS: i64 = 305;
const LAST_ORDINAL: i64 = 3_652_059;

struct Dates;
struct Times;
struct DateTimes(DateTimeMaker);
struct Deltas;

pub fn native(class: &Bound<PyType>) -> PyResult<Native> {
    let shape =
        |numbers, width: Option<usize>| Shape { numbers, ..Shape::of(width.map(Group::Tuple)) };
    let py = class.py();
    Ok(match class {
        _ if class.is(py.get_type::<PyDate>()) => Native::new(shape(1, None), Dates),
        _ if class.is(py.get_type::<PyTime>()) => Native::new(shape(5, Some(6)), Times),
        _ if class.is(py.get_type::<PyDateTime>()) => {
            Native::new(shape(8, Some(9)), DateTimes(DateTimeMaker::new(py)))
        }
        _ if class.is(py.get_type::<PyDelta>()) => Native::new(shape(3, Some(3)), Deltas),
        _ => return Err(PyTypeError::new_err("it is not a class of the datetime module")),
    })
}

impl Hooks for Dates {
    fn split<'py>(
        &self,
        date: &Object<'py>,
        numbers: &mut Numbers,
        _: &mut Row<'py>,
    ) -> PyResult<bool> {
        let date = date.cast_exact::<PyDate>()?;
        let month = (i64::from(date.get_month()) + 9) % 12;
        let year = i64::from(date.get_year()) - i64::from(month >= 10);
        let day = (153 * month + 2) / 5 + i64::from(date.get_day()) - 1;
        numbers[0] = days_before(year) + day - BEFORE_ORDINALS;
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        _: Parts,
    ) -> PyResult<Option<Object<'py>>> {
        let ordinal @ 1..=LAST_ORDINAL = numbers[0] else { return Ok(None) };
        let days = ordinal + BEFORE_ORDINALS;
        let guess = (days + 2) * 400 / DAYS_IN_400_YEARS;
        let year = guess - i64::from(days_before(guess) > days);
        let month = (5 * (days - days_before(year)) + 2) / 153;
        let day = days - days_before(year) - (153 * month + 2) / 5 + 1;
        let (year, month) = (year + i64::from(month >= 10), (month + 2) % 12 + 1);
        Ok(Some(PyDate::new(py, year as i32, month as u8, day as u8)?.into_any()))
    }
}

/// In years that start in March.
fn days_before(year: i64) -> i64 {
    365 * year + year / 4 - year / 100 + year / 400
}

impl Hooks for Times {
    fn split<'py>(
        &self,
        time: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        split_clock(time.cast_exact::<PyTime>()?, time.py(), &mut numbers[..5], parts);
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let Some(([hour, minute, second], micros, fold)) = clock(&numbers[..5]) else {
            return Ok(None);
        };
        let time = PyTime::new_with_fold(py, hour, minute, second, micros, zone(parts)?, fold);
        Ok(Some(time?.into_any()))
    }
}

impl Hooks for DateTimes {
    fn split<'py>(
        &self,
        time: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        let time = time.cast_exact::<PyDateTime>()?;
        let date = [time.get_year().into(), time.get_month().into(), time.get_day().into()];
        numbers[..3].copy_from_slice(&date);
        split_clock(time, time.py(), &mut numbers[3..], parts);
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        self.0.make(py, *numbers, parts.get(0))
    }
}

#[inline(always)]
fn split_clock<'py>(
    time: &(impl PyTimeAccess + PyTzInfoAccess<'py>),
    py: Python<'py>,
    numbers: &mut [i64],
    parts: &mut Row<'py>,
) {
    let [hour, minute, second] =
        [time.get_hour(), time.get_minute(), time.get_second()].map(i64::from);
    numbers.copy_from_slice(&[
        hour,
        minute,
        second,
        time.get_microsecond().into(),
        time.get_fold().into(),
    ]);
    parts.push(time.get_tzinfo().map_or_else(|| py.None().into_bound(py), Bound::into_any));
}

#[inline(always)]
fn clock(numbers: &[i64]) -> Option<([u8; 3], u32, bool)> {
    let [hour @ 0..24, minute @ 0..60, second @ 0..60, micros @ 0..1_000_000, fold @ 0..2] =
        *numbers
    else {
        return None;
    };
    Some(([hour as u8, minute as u8, second as u8], micros as u32, fold == 1))
}

#[inline(always)]
fn zone<'a, 'py>(parts: Parts<'a, 'py>) -> PyResult<Option<&'a Bound<'py, PyTzInfo>>> {
    Ok(Some(parts.get(0)).filter(|zone| !zone.is_none()).map(Bound::cast).transpose()?)
}

impl Hooks for Deltas {
    fn split<'py>(
        &self,
        delta: &Object<'py>,
        numbers: &mut Numbers,
        _: &mut Row<'py>,
    ) -> PyResult<bool> {
        let delta = delta.cast_exact::<PyDelta>()?;
        let parts = [delta.get_days(), delta.get_seconds(), delta.get_microseconds()];
        numbers[..3].copy_from_slice(&parts.map(i64::from));
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &Numbers,
        _: Parts,
    ) -> PyResult<Option<Object<'py>>> {
        let [days @ -999_999_999..1_000_000_000, seconds @ 0..86_400, micros @ 0..1_000_000, ..] =
            *numbers
        else {
            return Ok(None);
        };
        Ok(Some(PyDelta::new(py, days as i32, seconds as i32, micros as i32, false)?.into_any()))
    }
}
