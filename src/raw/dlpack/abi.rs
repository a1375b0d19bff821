//! The C structures of DLPack 1.x.

use std::ffi::{c_int, c_void};

use pyo3::ffi::{self, PyObject};
use treepack_format::dtype::Plain;

use crate::raw::Object;

/// The version that these declarations follow. Only a new major version may change a layout.
pub const VERSION: Version = Version { major: 1, minor: 2 };
pub const HOST: Device = Device { kind: 1, number: 0 };
/// The kind of a device for CUDA's own memory.
pub const CUDA: i32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Version {
    major: u32,
    minor: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Device {
    pub kind: i32,
    pub number: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    /// `None` if DLPack has no code for `plain`, or if it packs several values into one item, as
    /// torch's pairs of 4-bit floats do.
    pub fn of(plain: Plain) -> Option<Self> {
        let code = match plain.name() {
            "int8" | "int16" | "int32" | "int64" => 0,
            "uint8" | "uint16" | "uint32" | "uint64" => 1,
            "float16" | "float32" | "float64" => 2,
            "bfloat16" => 4,
            "complex32" | "complex64" | "complex128" => 5,
            "bool" => 6,
            "float8_e4m3fn" => 10,
            "float8_e4m3fnuz" => 11,
            "float8_e5m2" => 12,
            "float8_e5m2fnuz" => 13,
            "float8_e8m0fnu" => 14,
            _ => return None,
        };
        Some(Self { code, bits: (plain.item_size() * 8) as u8, lanes: 1 })
    }
}

/// `DLTensor`.
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device: Device,
    pub rank: i32,
    pub dtype: DataType,
    pub shape: *mut i64,
    /// In items, not bytes.
    pub strides: *mut i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`: a tensor whose consumer calls `deleter` when it is done with it.
#[repr(C)]
pub struct ManagedTensor {
    pub version: Version,
    pub context: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut ManagedTensor),
    pub flags: u64,
    pub tensor: Tensor,
}

/// Makes a Python array that takes over the managed tensor. Returns 0, or sets an exception.
pub type ImportFunction = unsafe extern "C" fn(*mut ManagedTensor, *mut *mut PyObject) -> c_int;
/// Fills in a tensor that borrows from a Python array. Returns 0, or sets an exception.
pub type DescribeFunction = unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int;

/// `DLPackExchangeAPI`. The entries that treepack does not call are opaque pointers here.
#[repr(C)]
struct Table {
    version: Version,
    older_version: *const c_void,
    allocate: *const c_void,
    export: *const c_void,
    import: Option<ImportFunction>,
    describe: Option<DescribeFunction>,
}

/// The two functions that treepack uses of the exchange table in `capsule`. Returns `None` if the
/// object is not such a capsule, if the table has another major version, or if it lacks either.
pub fn functions(capsule: &Object) -> Option<(DescribeFunction, ImportFunction)> {
    let name = c"dlpack_exchange_api".as_ptr();
    // SAFETY: a capsule with this name points to a table that lasts as long as the process. Every
    // table starts with its version, and the rest is read only if that version has this layout.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
            return None;
        }
        let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name);
        if (*table.cast::<Version>()).major != VERSION.major {
            return None;
        }
        let table = &*table.cast::<Table>();
        table.describe.zip(table.import)
    }
}
