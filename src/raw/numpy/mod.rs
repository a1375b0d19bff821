//! Arrays: NumPy's through its C API, and other libraries' by address.

pub(super) mod arrays;
pub(super) mod foreign;
pub(super) mod strided;
