//! The text codec agrees with the standard library's, except that it allows surrogates.

#![no_main]

use treepack_format::text::{decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut points = Vec::new();
    if decode(bytes, &mut points).is_none() {
        return assert!(str::from_utf8(bytes).is_err());
    }
    let text: Option<String> = points.iter().map(|&point| char::from_u32(point)).collect();
    assert_eq!(text.as_deref(), str::from_utf8(bytes).ok());
    let mut again = Vec::new();
    encode(&points, |piece| again.extend_from_slice(piece));
    assert_eq!(again, bytes);
});
