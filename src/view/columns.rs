//! Reading many values at once: numbers as one array, and similar arrays as the rows of one.

use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::dtype::{Dtype, Plain};
use treepack_format::grow::Grow;
use treepack_format::{Column, Error, Form, Library, SequenceKind, Span, Values};

use crate::decode::{Decoder, Reading};
use crate::dtypes;
use crate::errors::{Result, UnpackError};
use crate::options::{Purpose, UnpackOptions};
use crate::raw::{ArrayType, Object, Order};
use crate::runtime::Interrupts;

/// A progress callback for a long search of a frame. It checks for interrupts.
pub fn progress(py: Python) -> impl Fn(usize) -> Result {
    let interrupts = Interrupts::new(py);
    move |work| Ok(interrupts.check(work)?)
}

/// The values as a bool, int64, uint64 or float64 array, if one of those holds them all exactly.
/// With `scalars`, NumPy scalars that all have one dtype, such as `float32`, give an array of that
/// dtype.
pub fn numbers<'py>(
    py: Python<'py>,
    frame: &Reading,
    values: &Values,
    scalars: bool,
) -> Result<Option<Object<'py>>> {
    let (reader, mut bytes) = (&frame.reader(), Vec::new());
    let (mut name, mut is_uniform) = (None, true);
    let (mut any_negative, mut any_unsigned) = (false, false);
    values.for_each_span(reader, &mut reader.budget(), progress(py), |column, span, budget| {
        let own = match column.form {
            Form::Bool(_) => Some("bool"),
            Form::Int(_) => Some("int64"),
            Form::Float { .. } => Some("float64"),
            Form::Arrays(arrays) if scalars && arrays.style.library == Library::NUMPY_SCALAR => {
                let is_number = |plain: &Plain| plain.is_in_numpy() && !plain.is_big_endian();
                arrays
                    .plain_dtype()
                    .filter(is_number)
                    .filter(|_| arrays.style.rank == 0)
                    .map(Plain::name)
            }
            _ => None,
        };
        is_uniform &= own.is_some() && *name.get_or_insert(own) == own;
        if !is_uniform {
            return Ok(None);
        }
        budget.charge(span.count().saturating_mul(8))?;
        bytes.checked_reserve(span.count() * 8)?;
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
            Form::Arrays(arrays) => {
                let size = arrays.plain_dtype().map_or(0, Plain::item_size);
                bytes.checked_reserve(span.count() * size)?;
                arrays.try_for_each(reader, span.items(), size, |_, range| {
                    reader.data(range).map(|item| bytes.extend_from_slice(item))
                })?;
                any_negative |= own == Some("int64");
            }
            _ => {}
        }
        Ok(None)
    })?;
    let name = name.flatten().filter(|_| is_uniform && !(any_negative && any_unsigned));
    let plain =
        name.and_then(|name| Plain::named(if any_unsigned { "uint64" } else { name }, false));
    Ok(plain.map(|plain| vector(py, plain, &bytes)).transpose()?)
}

/// The arrays seen so far, which have the same library, dtype and trailing dims.
struct Rows {
    column: Column,
    library: Library,
    dtype: Dtype,
    /// The shape of their concatenation.
    shape: Vec<usize>,
    /// The ranges of their bytes, or `None` if any is not in C order.
    bytes: Option<Vec<Range<usize>>>,
}

/// If the values are arrays that can be concatenated, returns the concatenation and the row
/// offsets. The concatenation is `None` if any array is not in C order.
pub fn stack<'py>(
    py: Python<'py>,
    frame: &Reading,
    values: &Values,
) -> Result<Option<(Option<Object<'py>>, Object<'py>)>> {
    let (reader, mut budget) = (&frame.reader(), frame.budget(None));
    let (mut rows, mut offsets, mut are_similar) =
        (None::<Rows>, 0_usize.to_le_bytes().to_vec(), true);
    let mut last: Option<(usize, Dtype)> = None;
    values.for_each_span(reader, &mut budget, progress(py), |column, span, budget| {
        let Form::Arrays(arrays) = &column.form else {
            are_similar = false;
            return Ok(None);
        };
        budget.charge(span.count().saturating_mul(16))?;
        // Reordered rows arrive one at a time, mostly from one column, so parse its dtype once.
        if last.as_ref().is_none_or(|&(position, _)| position != column.position) {
            budget.charge(arrays.description(reader)?.len())?;
            let dtype = arrays.dtype(reader)?;
            let is_similar =
                |rows: &Rows| rows.library == arrays.style.library && rows.dtype == dtype;
            are_similar &= rows.as_ref().is_none_or(is_similar);
            last = Some((column.position, dtype));
        }
        let (Some((_, dtype)), style) = (&last, arrays.style) else { return Ok(None) };
        offsets.checked_reserve(span.count() * 8)?;
        let mut add = |shape: &[usize], bytes: Range<usize>| {
            let Some((&length, trailing)) = shape.split_first().filter(|_| are_similar) else {
                are_similar = false;
                return Ok::<_, Error>(0);
            };
            let rows = rows.get_or_insert_with(|| Rows {
                column: *column,
                library: style.library,
                dtype: dtype.clone(),
                shape: [&[0], trailing].concat(),
                bytes: Some(Vec::new()),
            });
            are_similar = rows.shape[1..] == *trailing;
            rows.shape[0] = rows.shape[0].saturating_add(length);
            match rows.bytes.as_mut() {
                _ if !style.is_c_order() => rows.bytes = None,
                Some(ranges) => match ranges.last_mut() {
                    Some(last) if last.end == bytes.start => last.end = bytes.end,
                    _ => ranges.add(bytes)?,
                },
                None => {}
            }
            Ok(rows.shape[0])
        };
        let (items, item_size) = (span.items(), dtype.item_size());
        if let Some((all, ranges)) = arrays.stack(reader, items.clone(), item_size)? {
            let start = add(&all.shape, all.bytes)?.saturating_sub(all.shape[0]);
            for range in ranges {
                offsets.extend((start + range?.end).to_le_bytes());
            }
        } else {
            arrays.try_for_each(reader, items, item_size, |shape, bytes| {
                add(shape, bytes).map(|end| offsets.extend(end.to_le_bytes()))
            })?;
        }
        Ok(None)
    })?;
    let Some(Rows { column, library, dtype, shape, bytes }) = rows.filter(|_| are_similar) else {
        return Ok(None);
    };
    let bound =
        shape.iter().try_fold(dtype.item_size().max(1), |size, &dim| size.checked_mul(dim.max(1)));
    if bound.is_none_or(|bound| isize::try_from(bound).is_err()) {
        return Err(UnpackError::new_err("the rows are too many for one array").into());
    }
    let size = shape.iter().product::<usize>() * dtype.item_size();
    if bytes.as_ref().is_none_or(|ranges| ranges.len() > 1) {
        // The rows will be copied, and one stored array can appear many times, so charge the copy.
        budget.charge(size)?;
    }
    let options = UnpackOptions::of(Purpose::View);
    let values = bytes.map(|ranges| {
        Decoder::new(py, frame, &options).joined(
            &column,
            (library, &dtype),
            &shape,
            &ranges,
            &mut budget,
        )
    });
    Ok(Some((values.transpose()?, vector(py, Plain::INT64, &offsets)?)))
}

/// If the values are lists or tuples, returns the spans of all their items, and an array of
/// offsets: value `i` has the items from `offsets[i]` to `offsets[i + 1]`.
pub fn nested<'py>(
    py: Python<'py>,
    frame: &Reading,
    values: &Values,
) -> Result<Option<(Vec<Span>, Object<'py>)>> {
    let (reader, mut members, mut are_lists) = (&frame.reader(), Vec::new(), !values.is_empty());
    let (mut ends, mut total) = (0_usize.to_le_bytes().to_vec(), 0_usize);
    values.for_each_span(reader, &mut reader.budget(), progress(py), |column, span, budget| {
        let Form::Sequence { kind: SequenceKind::List | SequenceKind::Tuple, inner, offsets } =
            column.form
        else {
            are_lists = false;
            return Ok(None);
        };
        let ranges = offsets.load(reader, span.items())?;
        budget.charge(span.count().saturating_add(ranges.extent.len()).saturating_mul(8))?;
        ends.checked_reserve(span.count() * 8)?;
        members.add(Span::new(inner, ranges.extent.clone()))?;
        for range in ranges {
            total += range?.len();
            ends.extend(total.to_le_bytes());
        }
        Ok(None)
    })?;
    Ok(are_lists.then(|| vector(py, Plain::INT64, &ends)).transpose()?.map(|ends| (members, ends)))
}

fn vector<'py>(py: Python<'py>, plain: Plain, bytes: &[u8]) -> PyResult<Object<'py>> {
    let array_type = ArrayType::new(dtypes::to_numpy(py, &Dtype::Plain(plain))?, Order::C);
    array_type.copy(bytes, &[bytes.len() / plain.item_size()], false)
}
