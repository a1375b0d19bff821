//! NumPy's dtypes to and from those of the format.

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use treepack_format::dtype::{
    Dtype, Field, LongDouble, MAX_ITEM_SIZE, MAX_NESTING, Plain, TIME_UNITS,
};

use crate::errors::{UnpackError, caused_by, out_of_memory, refusal, text_of, tolerate};
use crate::raw::{self, Object};

/// The limit on all fields, nested ones too. Dtypes can share parts, so a small one can describe
/// exponentially many.
const MAX_FIELDS: usize = 1 << 18;

const MEMORY_PER_FIELD: usize = 1024;

pub type NumPyDtype<'py> = Bound<'py, PyArrayDescr>;

/// Converts a NumPy dtype that holds no Python objects.
pub fn from_numpy(dtype: &NumPyDtype) -> PyResult<Dtype> {
    let converted = convert(dtype, 0, &mut 0)?;
    // Some dtypes do not survive a round trip, such as fields laid over an integer.
    if dtype.has_fields() && !to_numpy(dtype.py(), &converted)?.eq(dtype)? {
        return Err(unsupported(dtype));
    }
    Ok(converted)
}

/// `count` is the number of fields converted so far, nested ones included.
fn convert(dtype: &NumPyDtype, nesting: usize, count: &mut usize) -> PyResult<Dtype> {
    if let Some(plain) = raw::plain_dtype(dtype) {
        return Ok(Dtype::Plain(plain));
    }
    if !dtype.getattr("metadata")?.is_none() {
        return Err(refusal(
            "the dtype has metadata, which is not kept; view the array with a dtype that has none",
        ));
    }
    if nesting >= MAX_NESTING || dtype.itemsize() > MAX_ITEM_SIZE {
        return Err(refusal(format!(
            "the dtype nests more than {MAX_NESTING} deep, or its items are 2 GiB or more"
        )));
    }
    let (class, size, big_endian) = (dtype.typeobj(), dtype.itemsize(), dtype.byteorder() == b'>');
    let (module, name) = (text_of(class.module()?.as_any())?, text_of(class.name()?.as_any())?);
    Ok(match (module.as_str(), name.as_str()) {
        ("numpy", "void") if dtype.has_subarray() => Dtype::Subarray {
            shape: dtype.shape(),
            base: Box::new(convert(&dtype.base(), nesting + 1, count)?),
        },
        ("numpy", "void" | "record") if dtype.has_fields() => Dtype::Structured {
            aligned: dtype.is_aligned_struct(),
            record: name == "record",
            item_size: size,
            fields: fields(dtype, nesting, count)?,
        },
        _ if dtype.has_fields() => return Err(unsupported(dtype)),
        ("numpy", "void") => Dtype::Void(size),
        ("numpy", "bytes_") => Dtype::Bytes(size),
        ("numpy", "str_") => Dtype::Unicode { length: size / 4, big_endian },
        ("numpy", "longdouble" | "clongdouble") => Dtype::LongDouble {
            form: long_double(dtype.py())?,
            complex: name == "clongdouble",
            big_endian,
        },
        ("numpy", "datetime64" | "timedelta64") => {
            let data = dtype.py().import("numpy")?.call_method1("datetime_data", (dtype,))?;
            let (unit, multiple): (String, usize) = data.extract()?;
            let unit = TIME_UNITS.iter().position(|&known| known == unit).filter(|_| multiple > 0);
            let unit = unit.ok_or_else(|| unsupported(dtype))? as u8;
            Dtype::Time { delta: name == "timedelta64", unit, multiple, big_endian }
        }
        ("numpy", _) => {
            let native = raw::plain_dtype(&PyArrayDescr::new(dtype.py(), &class)?);
            let plain = native.and_then(|native| Plain::named(native.name(), big_endian));
            Dtype::Plain(plain.ok_or_else(|| unsupported(dtype))?)
        }
        ("ml_dtypes", _) => {
            let plain = Plain::named(&name, big_endian).filter(|plain| plain.item_size() == size);
            Dtype::Plain(plain.ok_or_else(|| unsupported(dtype))?)
        }
        _ => return Err(unsupported(dtype)),
    })
}

fn fields(dtype: &NumPyDtype, nesting: usize, count: &mut usize) -> PyResult<Vec<Field>> {
    let text = |text: &Object| {
        let is_str = text.is_exact_instance_of::<PyString>();
        tolerate(text.py(), text.extract())?
            .filter(|_| is_str)
            .ok_or_else(|| refusal("the names and titles of a dtype's fields must be valid str"))
    };
    let by_name = dtype.getattr("fields")?;
    let field = |name: PyResult<Object>| {
        let name = name?;
        *count += 1;
        if *count > MAX_FIELDS {
            return Err(refusal(format!("the dtype has more than {MAX_FIELDS} fields")));
        }
        if count.is_multiple_of(256) {
            // Some later allocations would abort if they failed, so check for free memory first.
            raw::check_headroom(*count * MEMORY_PER_FIELD).map_err(out_of_memory)?;
        }
        let entry = by_name.get_item(&name)?;
        Ok(Field {
            name: text(&name)?,
            title: tolerate(dtype.py(), entry.get_item(2))?
                .filter(|title| !title.is_none())
                .as_ref()
                .map(text)
                .transpose()?,
            offset: entry.get_item(1)?.extract()?,
            dtype: convert(entry.get_item(0)?.cast()?, nesting + 1, count)?,
        })
    };
    dtype.getattr("names")?.try_iter()?.map(field).collect()
}

#[inline]
pub fn to_numpy<'py>(py: Python<'py>, dtype: &Dtype) -> PyResult<NumPyDtype<'py>> {
    if let Dtype::Plain(plain) = dtype
        && let Some(built_in) = raw::numpy_dtype(py, *plain)
    {
        return Ok(built_in.clone());
    }
    let built = build(py, dtype)?;
    if built.itemsize() != dtype.item_size() || built.has_object() {
        return Err(UnpackError::new_err(format!(
            "this NumPy lays out the dtype {} differently",
            text_of(&built)?
        )));
    }
    Ok(built)
}

fn build<'py>(py: Python<'py>, dtype: &Dtype) -> PyResult<NumPyDtype<'py>> {
    let coded = |big_endian: bool, code: String| {
        PyArrayDescr::new(py, format!("{}{code}", if big_endian { '>' } else { '=' }))
    };
    match *dtype {
        Dtype::Plain(plain) => {
            let native = if plain.is_in_numpy() {
                PyArrayDescr::new(py, plain.name())?
            } else {
                let class = py.import("ml_dtypes").and_then(|module| module.getattr(plain.name()));
                PyArrayDescr::new(py, class.map_err(|cause| lacks_ml_dtypes(py, plain, cause))?)?
            };
            if plain.is_big_endian() {
                return Ok(native.call_method1("newbyteorder", (">",))?.cast_into()?);
            }
            Ok(native)
        }
        Dtype::LongDouble { form, complex, big_endian } => {
            let native = long_double(py)?;
            if form != native {
                let cause =
                    format!("the frame's longdouble is {form:?}, and this machine's is {native:?}");
                return Err(UnpackError::new_err(cause));
            }
            coded(big_endian, (if complex { "G" } else { "g" }).into())
        }
        Dtype::Time { delta, unit, multiple, big_endian } => {
            let code = if delta { "m8" } else { "M8" };
            match TIME_UNITS[usize::from(unit)] {
                "generic" => coded(big_endian, code.into()),
                unit => coded(big_endian, format!("{code}[{multiple}{unit}]")),
            }
        }
        Dtype::Bytes(size) => coded(false, format!("S{size}")),
        Dtype::Unicode { length, big_endian } => coded(big_endian, format!("U{length}")),
        Dtype::Void(size) => coded(false, format!("V{size}")),
        Dtype::Subarray { ref shape, ref base } => {
            PyArrayDescr::new(py, (to_numpy(py, base)?, PyTuple::new(py, shape)?))
        }
        Dtype::Structured { aligned, record, item_size, ref fields } => {
            if fields.len() >= 256 {
                raw::check_headroom(fields.len() * MEMORY_PER_FIELD).map_err(out_of_memory)?;
            }
            let formats = fields.iter().map(|field| to_numpy(py, &field.dtype));
            let layout = PyDict::new(py);
            layout.set_item("formats", formats.collect::<PyResult<Vec<_>>>()?)?;
            layout.set_item("names", fields.iter().map(|field| &field.name).collect::<Vec<_>>())?;
            layout
                .set_item("offsets", fields.iter().map(|field| field.offset).collect::<Vec<_>>())?;
            if fields.iter().any(|field| field.title.is_some()) {
                layout.set_item(
                    "titles",
                    fields.iter().map(|field| &field.title).collect::<Vec<_>>(),
                )?;
            }
            layout.set_item("itemsize", item_size)?;
            layout.set_item("aligned", aligned)?;
            let plain = PyArrayDescr::new(py, layout)?;
            if record {
                PyArrayDescr::new(py, (py.import("numpy")?.getattr("record")?, plain))
            } else {
                Ok(plain)
            }
        }
    }
}

fn long_double(py: Python) -> PyResult<LongDouble> {
    let limits = py.import("numpy")?.call_method1("finfo", ("longdouble",))?;
    Ok(match limits.getattr("nmant")?.extract::<u32>()? {
        52 => LongDouble::Double,
        63 => LongDouble::X87,
        112 => LongDouble::Quad,
        _ => LongDouble::DoublePair,
    })
}

fn unsupported(dtype: &NumPyDtype) -> PyErr {
    let explain = |name| refusal(format!("the dtype {name} is not supported"));
    text_of(dtype).map_or_else(|urgent| urgent, explain)
}

fn lacks_ml_dtypes(py: Python, plain: Plain, cause: PyErr) -> PyErr {
    let name = plain.name();
    let message = format!("the dtype {name} needs the ml_dtypes package; install or upgrade it");
    caused_by(py, cause, |_| UnpackError::new_err(message))
}
