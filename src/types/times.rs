//! `date`, `time`, `datetime` and `timedelta`, which are stored as the ints that they consist of.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{
    PyDate, PyDateAccess, PyDateTime, PyDelta, PyDeltaAccess, PyTime, PyTimeAccess, PyType,
    PyTzInfo, PyTzInfoAccess,
};
use treepack_format::Group;

use super::converter::{Converter, Numbers, StateParts, StateShape};
use super::messages::damaged;
use super::native::Native;
use crate::errors::Result;
use crate::raw::{DateTimeMaker, Object, Row};

// A date is stored as its ordinal, where 1 is 0001-01-01. The conversions below use years that
// start on 1 March, so that a leap day is the last day of its year. Then `(153 * month + 2) / 5`
// days come before a month, where March is month 0.
const DAYS_IN_400_YEARS: u32 = 146_097;
const DAYS_IN_4_YEARS: u32 = 1461;
/// The days from 0000-03-01 to the day before ordinal 1.
const DAYS_BEFORE_ORDINALS: u32 = 305;
/// The ordinal of 9999-12-31.
const LAST_ORDINAL: i64 = 3_652_059;

struct Dates(DateTimeMaker);
struct Times;
struct DateTimes(DateTimeMaker);
struct Deltas;

pub fn native(class: &Bound<PyType>) -> PyResult<Native> {
    let py = class.py();
    let shape = |numbers, tuple_width: Option<usize>| StateShape {
        numbers,
        group: tuple_width.map(Group::Tuple),
        ..StateShape::default()
    };
    Ok(if class.is(py.get_type::<PyDate>()) {
        Native::new("date", shape(1, None), Dates(DateTimeMaker::new(py)))
    } else if class.is(py.get_type::<PyTime>()) {
        Native::new("time", shape(5, Some(6)), Times)
    } else if class.is(py.get_type::<PyDateTime>()) {
        Native::new("datetime", shape(8, Some(9)), DateTimes(DateTimeMaker::new(py)))
    } else if class.is(py.get_type::<PyDelta>()) {
        Native::new("timedelta", shape(3, Some(3)), Deltas)
    } else {
        return Err(PyTypeError::new_err("expected date, time, datetime or timedelta"));
    })
}

impl Converter for Dates {
    fn split<'py>(&self, date: &Object<'py>, numbers: &mut Numbers, _: &mut Row<'py>) -> Result {
        let date =
            self.0.as_date(date).map_or_else(|| date.cast_exact().map_err(PyErr::from), Ok)?;
        let month = u32::from(date.get_month());
        let (month, is_last_year) = if month < 3 { (month + 9, 1) } else { (month - 3, 0) };
        let year = date.get_year().cast_unsigned() - is_last_year;
        let day_of_year = (153 * month + 2) / 5 + u32::from(date.get_day()) - 1;
        numbers[0] = (days_before(year) + day_of_year - DAYS_BEFORE_ORDINALS).into();
        Ok(())
    }

    fn join<'py>(&self, py: Python<'py>, numbers: &[i64], _: StateParts) -> Result<Object<'py>> {
        let ordinal @ 1..=LAST_ORDINAL = numbers[0] else { return Err(damaged("date")) };
        // Counted in quarters of a day, centuries and the years in them have whole lengths.
        let quarters = 4 * (ordinal as u32 + DAYS_BEFORE_ORDINALS) + 3;
        let (century, in_century) =
            (quarters / DAYS_IN_400_YEARS, (quarters % DAYS_IN_400_YEARS) | 3);
        let (year, day_of_year) = (in_century / DAYS_IN_4_YEARS, in_century % DAYS_IN_4_YEARS / 4);
        let month = (5 * day_of_year + 2) / 153;
        let day = day_of_year - (153 * month + 2) / 5 + 1;
        let (month, is_next_year) = if month < 10 { (month + 3, 0) } else { (month - 9, 1) };
        Ok(self.0.make_date(
            py,
            (100 * century + year + is_next_year) as u16,
            month as u8,
            day as u8,
        )?)
    }
}

/// The days from 0000-03-01 to 1 March of `year`.
fn days_before(year: u32) -> u32 {
    365 * year + year / 4 - year / 100 + year / 400
}

impl Converter for Times {
    fn split<'py>(
        &self,
        time: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> Result {
        let time = time.cast_exact::<PyTime>().map_err(PyErr::from)?;
        split_time_of_day(time, time.py(), &mut numbers[..5], parts);
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let [hour @ 0..24, minute @ 0..60, second @ 0..60, micros @ 0..1_000_000, fold @ 0..2, ..] =
            *numbers
        else {
            return Err(damaged("time"));
        };
        let zone = Some(parts.get(0)).filter(|zone| !zone.is_none());
        let zone = zone.map(Bound::cast::<PyTzInfo>).transpose().map_err(|_| damaged("time"))?;
        let [hour, minute, second] = [hour as u8, minute as u8, second as u8];
        let time = PyTime::new_with_fold(py, hour, minute, second, micros as u32, zone, fold == 1)?;
        Ok(time.into_any())
    }
}

impl Converter for DateTimes {
    fn split<'py>(
        &self,
        time: &Object<'py>,
        numbers: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> Result {
        let time = time.cast_exact::<PyDateTime>().map_err(PyErr::from)?;
        let date = [time.get_year().into(), time.get_month().into(), time.get_day().into()];
        numbers[..3].copy_from_slice(&date);
        split_time_of_day(time, time.py(), &mut numbers[3..], parts);
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        numbers: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let time = numbers.first_chunk().map(|&fields| self.0.make(py, fields, parts.get(0)));
        time.transpose()?.flatten().ok_or_else(|| damaged("datetime"))
    }

    fn for_each_field<'py>(
        &self,
        time: &Object<'py>,
        each: &mut dyn FnMut(&Object<'py>),
    ) -> Result {
        if let Some(zone) =
            time.cast_exact::<PyDateTime>().ok().and_then(PyTzInfoAccess::get_tzinfo)
        {
            each(&zone);
        }
        Ok(())
    }
}

/// Sets five `numbers`, from the hour to the fold, and pushes the time zone or `None`.
#[inline(always)]
fn split_time_of_day<'py>(
    time: &(impl PyTimeAccess + PyTzInfoAccess<'py>),
    py: Python<'py>,
    numbers: &mut [i64],
    parts: &mut Row<'py>,
) {
    let [hour, minute, second] =
        [time.get_hour(), time.get_minute(), time.get_second()].map(i64::from);
    let (micros, fold) = (time.get_microsecond().into(), time.get_fold().into());
    numbers.copy_from_slice(&[hour, minute, second, micros, fold]);
    parts.push(time.get_tzinfo().map_or_else(|| py.None().into_bound(py), Bound::into_any));
}

impl Converter for Deltas {
    fn split<'py>(&self, delta: &Object<'py>, numbers: &mut Numbers, _: &mut Row<'py>) -> Result {
        let delta = delta.cast_exact::<PyDelta>().map_err(PyErr::from)?;
        let fields = [delta.get_days(), delta.get_seconds(), delta.get_microseconds()];
        numbers[..3].copy_from_slice(&fields.map(i64::from));
        Ok(())
    }

    fn join<'py>(&self, py: Python<'py>, numbers: &[i64], _: StateParts) -> Result<Object<'py>> {
        let [days @ -999_999_999..1_000_000_000, seconds @ 0..86_400, micros @ 0..1_000_000, ..] =
            *numbers
        else {
            return Err(damaged("timedelta"));
        };
        Ok(PyDelta::new(py, days as i32, seconds as i32, micros as i32, false)?.into_any())
    }
}
