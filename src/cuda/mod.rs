//! The work for each array of a download or an upload. The pipeline in `treepack.cuda` gets it in
//! bulk: a [`Transfer`] for each device and library, which it runs one chunk at a time.

mod chunk;
mod chunking;
mod holes;
mod region;
mod transfer;
mod uploads;

use pyo3::prelude::*;

use crate::raw::cuda as driver;

pub use holes::downloads;
pub use region::Host;
pub use uploads::{ArrayColumn, Uploads};

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(driver::cuda_devices_in_use, module)?)?;
    module.add_function(wrap_pyfunction!(driver::cuda_driver, module)?)?;
    module.add_class::<driver::DeviceMemory>()?;
    module.add_class::<driver::Driver>()?;
    module.add_class::<driver::Event>()?;
    module.add_class::<driver::Kernel>()?;
    module.add_class::<driver::Stream>()?;
    module.add_class::<chunk::Chunk>()?;
    module.add_class::<transfer::Transfer>()?;
    module.add_class::<Uploads>()
}
