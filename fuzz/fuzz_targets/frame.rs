//! Whole frames, compressed ones included. The header's check is repaired, to get past it.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut frame = input.to_vec();
    if frame.len() >= 16 && frame[4..6] == [2, 0] {
        for byte in 0..2 {
            let fields = frame[4 + byte..14].iter().step_by(2);
            frame[14 + byte] = fields.fold(u8::MAX, |check, field| check ^ field);
        }
    } else if frame.len() >= 48 {
        let crc = crc32fast::hash(&frame[..44]);
        frame[44..48].copy_from_slice(&crc.to_le_bytes());
    }
    treepack_fuzz::check_frame(&frame);
});
