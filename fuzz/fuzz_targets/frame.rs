//! Whole frames, compressed ones included. The header's CRC is repaired, to get past it.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut frame = input.to_vec();
    if frame.len() >= 48 {
        let crc = crc32fast::hash(&frame[..44]);
        frame[44..48].copy_from_slice(&crc.to_le_bytes());
    }
    treepack_fuzz::check_frame(&frame);
});
