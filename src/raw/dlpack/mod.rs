//! Reading another library's arrays, and making host arrays, through DLPack's C exchange table,
//! without running Python code.

mod abi;
pub mod exchange;
pub mod import;
