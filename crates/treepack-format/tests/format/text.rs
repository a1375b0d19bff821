//! The text codec, against the standard library's.

use proptest::collection::vec;
use proptest::prelude::*;
use treepack_format::text::{decode, encode, encoded_size, pieces};

use crate::seeded;

fn encoded<T: Copy + Into<u32>>(points: &[T]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(points, |piece| bytes.extend_from_slice(piece));
    assert_eq!(encoded_size(points), bytes.len());
    bytes
}

fn decoded(bytes: &[u8]) -> Option<Vec<u32>> {
    let mut points = Vec::new();
    let widest =
        pieces(bytes, 21).try_fold(0, |bits, piece| Some(bits | decode(piece, &mut points)?))?;
    assert_eq!(widest >> 7, points.iter().fold(0, |all, point| all | point) >> 7);
    Some(points)
}

#[test]
fn every_code_point_round_trips_surrogates_included() {
    let points: Vec<u32> = (0..=0x10_ffff).collect();
    assert_eq!(decoded(&encoded(&points)), Some(points));
    assert_eq!(encoded(&[0xd83d_u16, 0xde00]), b"\xed\xa0\xbd\xed\xb8\x80");
}

#[test]
fn overlong_cut_and_too_large_sequences_are_refused() {
    let overlong: [&[u8]; 4] = [b"\xc0\x80", b"\xc1\xbf", b"\xe0\x9f\xbf", b"\xf0\x8f\xbf\xbf"];
    let others: [&[u8]; 5] = [b"\x80", b"\xc3", b"\xe2\x82", b"\xf4\x90\x80\x80", b"\xf8"];
    for bad in overlong.into_iter().chain(others) {
        for lead in 0..20 {
            assert_eq!(decoded(&[&vec![b'a'; lead], bad].concat()), None);
            assert_eq!(decoded(&[&vec![b'a'; lead], bad, b"and then more"].concat()), None);
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn text_is_utf8(chars in vec(prop_oneof![6 => proptest::char::range('\0', '\x7f'), 1 => any::<char>()], 0..60)) {
        let text: String = chars.iter().collect();
        prop_assert_eq!(encoded(&chars), text.as_bytes());
        prop_assert_eq!(decoded(text.as_bytes()), Some(text.chars().map(u32::from).collect()));
    }

    #[test]
    fn narrow_strings_encode_like_wide_ones(latin in vec(any::<u8>(), 0..40)) {
        let text: String = latin.iter().map(|&byte| char::from(byte)).collect();
        prop_assert_eq!(encoded(&latin), text.as_bytes());
    }
}
