//! Opening the driver's shared library. It is never closed.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

pub struct SharedLibrary(NonNull<c_void>);

#[cfg(unix)]
impl SharedLibrary {
    pub fn open_driver() -> Result<Self, String> {
        // Only the toolkit has the name without a version.
        // SAFETY: the name is a C string, and loading the driver does not start CUDA.
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
        NonNull::new(library).map(Self).ok_or_else(|| {
            // SAFETY: this has no preconditions.
            let cause = unsafe { libc::dlerror() };
            if cause.is_null() {
                return "libcuda.so.1 cannot be loaded".into();
            }
            // SAFETY: it is a C string, which stays valid until this thread's next `dl` call.
            unsafe { CStr::from_ptr(cause) }.to_string_lossy().into_owned()
        })
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the library is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

#[cfg(windows)]
#[link(name = "kernel32")]
unsafe extern "system" {
    fn LoadLibraryExA(name: *const std::ffi::c_char, file: *mut c_void, flags: u32) -> *mut c_void;
    fn GetProcAddress(library: *mut c_void, name: *const std::ffi::c_char) -> *mut c_void;
}

#[cfg(windows)]
impl SharedLibrary {
    pub fn open_driver() -> Result<Self, String> {
        const LOAD_LIBRARY_SEARCH_SYSTEM32: u32 = 0x800;
        let (name, no_file) = (c"nvcuda.dll".as_ptr(), std::ptr::null_mut());
        // SAFETY: the name is a C string, and loading the driver does not start CUDA.
        let library = unsafe { LoadLibraryExA(name, no_file, LOAD_LIBRARY_SEARCH_SYSTEM32) };
        NonNull::new(library)
            .map(Self)
            .ok_or_else(|| format!("nvcuda.dll: {}", std::io::Error::last_os_error()))
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the library is open, and the name is a C string.
        NonNull::new(unsafe { GetProcAddress(self.0.as_ptr(), name.as_ptr()) })
    }
}
