//! `treepack._native`: Python objects to and from the frames of `treepack_format`.
//!
//! `docs/architecture.md` defines the terms: frame, column, row, kind, state and others.

#![deny(unsafe_code)]

mod annotations;
mod backing;
mod buffers;
mod byte_source;
mod callbacks;
mod channel;
mod constants;
mod cuda;
mod dataset;
mod decode;
#[cfg(target_os = "linux")]
mod descriptors;
mod dtypes;
mod encode;
mod errors;
mod frame;
mod key_work;
mod libraries;
mod options;
mod outline;
#[allow(unsafe_code)]
mod raw;
mod revision;
mod runtime;
mod stream_lock;
mod types;
mod view;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    raw::probe_layouts(py)?;
    raw::prepare_caches(py);
    raw::import_numpy(py)?;
    errors::import(py)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    constants::add_to(module)?;
    let plain = wrap_pyfunction!(encode::pack_plain, module)?;
    module.add(
        "pack",
        raw::with_plain_form::<0>(&plain, None, &wrap_pyfunction!(encode::pack, module)?)?,
    )?;
    module.add_function(wrap_pyfunction!(encode::pack_into, module)?)?;
    module.add_function(wrap_pyfunction!(encode::pack_parts, module)?)?;
    let plain = wrap_pyfunction!(decode::unpack_plain, module)?;
    let typed = wrap_pyfunction!(decode::unpack_typed, module)?;
    module.add(
        "unpack",
        raw::with_plain_form::<1>(
            &plain,
            Some(("type", &typed)),
            &wrap_pyfunction!(decode::unpack, module)?,
        )?,
    )?;
    module.add_function(wrap_pyfunction!(decode::verify, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::allocate, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::draft, module)?)?;
    module.add_function(wrap_pyfunction!(options::check_options, module)?)?;
    module.add_function(wrap_pyfunction!(options::check_options_and_device, module)?)?;
    module.add_function(wrap_pyfunction!(types::forget_kinds, module)?)?;
    module.add_function(wrap_pyfunction!(stream_lock::with_stream_lock, module)?)?;
    module.add_function(wrap_pyfunction!(dataset::described_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(dataset::summarise_frame, module)?)?;
    module.add_function(wrap_pyfunction!(dataset::summarise_groups, module)?)?;
    module.add_class::<byte_source::ByteSource>()?;
    module.add_class::<decode::Expected>()?;
    module.add_class::<dataset::Group>()?;
    module.add_class::<dataset::Shard>()?;
    module.add_class::<dataset::Table>()?;
    module.add_class::<types::Native>()?;
    module.add_class::<outline::Outline>()?;
    module.add_class::<encode::Blank>()?;
    module.add_class::<encode::Plan>()?;
    module.add_class::<frame::Frame>()?;
    module.add_class::<raw::Exchange>()?;
    module.add_class::<raw::Memory>()?;
    module.add_class::<view::Items>()?;
    cuda::register(module)?;
    #[cfg(target_os = "linux")]
    module.add_function(wrap_pyfunction!(descriptors::nameless_file, module)?)?;
    channel::register(module)?;
    Ok(())
}
