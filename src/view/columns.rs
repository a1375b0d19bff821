//! Many values at once: numbers as one array, and like arrays as the rows of one.

use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::{ArrayStyle, Column, Error, Form, Library, SequenceKind, Span};

use super::runs::for_each_run;
use crate::dtypes;
use crate::errors::{UnpackError, out_of_memory};
use crate::raw::{ArrayType, Object};
use crate::unpack::{Decoded, Decoder, Frame, Options};

/// The values as a bool, int64, uint64 or float64 array, if one of those holds them all exactly.
pub fn numbers<'py>(
    py: Python<'py>,
    frame: &Frame,
    spans: &[Span],
) -> Decoded<Option<Object<'py>>> {
    let (reader, mut bytes) = (&frame.reader(), Vec::new());
    let (mut name, mut is_uniform) = (None, true);
    let (mut any_negative, mut any_unsigned) = (false, false);
    for_each_run(reader, spans, &mut frame.budget(None), |column, span, budget| {
        let own = match column.form {
            Form::Bool(_) => Some("bool"),
            Form::Int(_) => Some("int64"),
            Form::Float { .. } => Some("float64"),
            _ => None,
        };
        is_uniform &= own.is_some() && *name.get_or_insert(own) == own;
        if !is_uniform {
            return Ok(None);
        }
        budget.charge(span.count().saturating_mul(8))?;
        bytes.try_reserve(span.count() * 8).map_err(out_of_memory)?;
        match &column.form {
            Form::Bool(bits) => bits.load(reader, span.items())?.try_for_each(|bit| {
                bytes.push(column.truth(bit)?.into());
                Ok::<_, Error>(())
            })?,
            Form::Int(ints) => {
                let ints = ints.load(reader, span.items())?;
                let top_bit = if ints.is_u64() { &mut any_unsigned } else { &mut any_negative };
                ints.try_for_each(|value| {
                    *top_bit |= value < 0;
                    bytes.extend(value.to_le_bytes());
                    Ok::<_, Error>(())
                })?;
            }
            Form::Float { at } => bytes.extend(reader.floats(*at, span.items())?.as_flattened()),
            _ => {}
        }
        Ok(None)
    })?;
    let name = name.flatten().filter(|_| is_uniform && !(any_negative && any_unsigned));
    let plain =
        name.and_then(|name| Plain::named(if any_unsigned { "uint64" } else { name }, false));
    Ok(plain.map(|plain| vector(py, plain, &bytes)).transpose()?)
}

/// Like arrays that have been seen so far.
struct Rows {
    column: Column,
    library: Library,
    dtype: Dtype,
    /// The shape of them all as one array.
    shape: Vec<usize>,
    /// Its bytes, if they are adjacent and in C order.
    bytes: Option<Range<usize>>,
}

/// If the values are like arrays: all their rows as one array if they are stored so, and offsets.
pub fn stack<'py>(
    py: Python<'py>,
    frame: &Frame,
    spans: &[Span],
) -> Decoded<Option<(Option<Object<'py>>, Object<'py>)>> {
    let (reader, mut budget) = (&frame.reader(), frame.budget(None));
    let (mut rows, mut offsets, mut are_like) =
        (None::<Rows>, 0_usize.to_le_bytes().to_vec(), true);
    for_each_run(reader, spans, &mut budget, |column, span, budget| {
        let Form::Arrays(arrays) = &column.form else {
            are_like = false;
            return Ok(None);
        };
        let (dtype, style) = (arrays.dtype(reader)?, arrays.style);
        budget.charge(
            span.count().saturating_mul(16).saturating_add(arrays.description(reader)?.len()),
        )?;
        // Once for the run, since a dtype can have thousands of fields.
        are_like &=
            rows.as_ref().is_none_or(|rows| rows.library == style.library && rows.dtype == dtype);
        arrays.try_for_each(reader, span.items(), dtype.item_size(), |shape, bytes| {
            let Some((&length, trailing)) = shape.split_first().filter(|_| are_like) else {
                are_like = false;
                return Ok::<_, Error>(());
            };
            let rows = rows.get_or_insert_with(|| Rows {
                column: *column,
                library: style.library,
                dtype: dtype.clone(),
                shape: [&[0], trailing].concat(),
                bytes: Some(bytes.start..bytes.start),
            });
            are_like = rows.shape[1..] == *trailing;
            rows.shape[0] = rows.shape[0].saturating_add(length);
            let is_next = |before: &Range<usize>| before.end == bytes.start && !style.is_fortran();
            rows.bytes = rows.bytes.take().filter(is_next).map(|before| before.start..bytes.end);
            offsets.extend(rows.shape[0].to_le_bytes());
            Ok(())
        })?;
        Ok(None)
    })?;
    let Some(Rows { column, library, dtype, shape, bytes }) = rows.filter(|_| are_like) else {
        return Ok(None);
    };
    let bound =
        shape.iter().try_fold(dtype.item_size().max(1), |size, &dim| size.checked_mul(dim.max(1)));
    if bound.is_none_or(|bound| isize::try_from(bound).is_err()) {
        return Err(UnpackError::new_err("the rows are too many for one array").into());
    }
    if bytes.is_none() {
        // The caller copies the rows, and many of them may be one array.
        budget
            .charge(shape.iter().fold(dtype.item_size(), |size, &dim| size.saturating_mul(dim)))?;
    }
    let options = Options::viewing();
    let mut decoder = Decoder::new(py, frame, &options);
    let making =
        decoder.making(&column, ArrayStyle { library, device: None, flags: 0, rank: 1 }, &dtype)?;
    let values =
        bytes.map(|bytes| decoder.array(&making, &shape, bytes, &mut budget)).transpose()?;
    // It pauses the collector, and a large copy lets other threads run.
    drop(decoder);
    Ok(Some((values, vector(py, Plain::INT64, &offsets)?)))
}

/// If the values are adjacent lists or tuples: all their members, and offsets.
pub fn nested<'py>(
    py: Python<'py>,
    frame: &Frame,
    spans: &[Span],
) -> Decoded<Option<(Span, Object<'py>)>> {
    let (reader, mut budget, mut runs) = (&frame.reader(), frame.budget(None), Vec::new());
    for_each_run(reader, spans, &mut budget, |column, span, _| {
        if runs.len() < 2 {
            runs.push((column.form, span));
        }
        Ok(None)
    })?;
    let [(Form::Sequence { kind: SequenceKind::List | SequenceKind::Tuple, inner, offsets }, span)] =
        runs[..]
    else {
        return Ok(None);
    };
    budget.charge(span.count().saturating_mul(8))?;
    let (ranges, mut ends) = (offsets.load(reader, span.items())?, 0_usize.to_le_bytes().to_vec());
    let members = Span::new(inner, ranges.extent.clone());
    for range in ranges {
        ends.extend(range?.end.to_le_bytes());
    }
    Ok(Some((members, vector(py, Plain::INT64, &ends)?)))
}

fn vector<'py>(py: Python<'py>, plain: Plain, bytes: &[u8]) -> PyResult<Object<'py>> {
    let array_type = ArrayType::new(dtypes::to_numpy(py, &Dtype::Plain(plain))?, false);
    array_type.copy(bytes, &[bytes.len() / plain.item_size()], false)
}
