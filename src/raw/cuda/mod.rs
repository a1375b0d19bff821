//! CUDA's driver API, which is loaded at run time, so that nothing of CUDA is needed to build.
//!
//! Stream handles and the addresses of copies are trusted, as they would be in C. They come from
//! the array libraries, or from buffers that the pipeline in `treepack.cuda` keeps alive until the
//! copies have ended.

mod api;
mod context;
mod driver;
mod library;
mod stream;

pub use context::{DeviceMemory, Kernel};
pub use driver::{Driver, cuda_devices_in_use, cuda_driver};
pub use stream::{Event, Queue, Stream};
