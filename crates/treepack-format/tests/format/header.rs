//! The header: damage, truncation and frames from the future are told apart.

use proptest::prelude::*;
use treepack_format::{Codec, Error, Extensions, HEADER_SIZE, Header};

use crate::seeded;

const HEADER: Header = Header {
    length: 128,
    structure_size: 2,
    data_size: 60,
    root: HEADER_SIZE,
    checksum: true,
    codec: None,
    references: false,
    extensions: Extensions::NONE,
    legend_size: 0,
};

fn frame(header: &Header) -> Vec<u8> {
    let mut frame = header.to_bytes().to_vec();
    frame.resize(header.length, 0);
    frame
}

/// A frame with `bytes` written at `at`, and a header CRC that matches.
fn patched(at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = frame(&HEADER);
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    let crc = crc32fast::hash(&frame[..44]);
    frame[44..48].copy_from_slice(&crc.to_le_bytes());
    frame
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_fitted_header_round_trips(
        structure_size in 0..300_usize,
        data_size in 0..300_usize,
        codec in proptest::sample::select(&[None, Some(Codec::Lz4), Some(Codec::Zstd)]),
        checksum: bool,
        references: bool,
    ) {
        let mut header = Header { structure_size, data_size, checksum, codec, references, ..HEADER };
        header.fit(header.data().end, 0);
        prop_assert!(header.length.is_multiple_of(64) && header.body().end - header.data().end < 64);
        prop_assert_eq!(Header::parse(&frame(&header)), Ok(header));
    }
}

#[test]
fn every_flipped_bit_is_noticed() {
    for bit in 0..HEADER_SIZE * 8 {
        let mut frame = frame(&HEADER);
        frame[bit / 8] ^= 1 << (bit % 8);
        let damaged = Error::damaged("the header's checksum does not match", 44);
        assert_eq!(Header::parse(&frame), Err(if bit < 32 { Error::Foreign } else { damaged }));
    }
}

#[test]
fn every_prefix_is_truncated() {
    for available in 0..HEADER.length {
        let needed = if available < HEADER_SIZE { HEADER_SIZE } else { HEADER.length };
        let parsed = Header::parse(&frame(&HEADER)[..available]);
        assert_eq!(parsed, Err(Error::Truncated { needed, available }));
    }
}

#[test]
fn a_newer_frame_is_named_and_can_be_skipped() {
    let newer = patched(4, &[2]);
    assert_eq!(Header::parse(&newer), Err(Error::NewerVersion(2)));
    assert_eq!(Header::frame_length(&newer), Ok(128));

    let mut featured = patched(41, &[0x10]);
    assert_eq!(Header::parse(&featured), Err(Error::NewerFeature("with flags 0x1000".into())));
    featured[48..55].copy_from_slice(b"\x06sparse");
    let named = Error::NewerFeature("\"sparse\" (flags 0x1000)".into());
    assert_eq!(Header::parse(&featured), Err(named));
}

#[test]
fn impossible_fields_are_damage() {
    let fields: [(usize, &[u8]); 8] = [
        (4, &[0]),
        (8, &[0]),
        (8, &[127]),
        (15, &[0x80]),
        (16, &[0xff; 8]),
        (24, &[0xff; 8]),
        (24, &[61]),
        (40, &[6]),
    ];
    for (at, bytes) in fields {
        let parsed = Header::parse(&patched(at, bytes));
        assert!(matches!(parsed, Err(Error::Damaged { .. })), "{at}: {parsed:?}");
    }
}

#[test]
fn the_trailer_is_the_last_four_bytes() {
    let frame = patched(124, &[1, 2, 3, 4]);
    assert_eq!(HEADER.body(), 48..124);
    assert_eq!(HEADER.check_trailer(&frame, 0x0403_0201), Ok(()));
    assert_eq!(HEADER.check_trailer(&frame, 0), Err(Error::Checksum));
}
