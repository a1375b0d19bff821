//! Dtype descriptions.

use proptest::prelude::*;
use treepack_format::dtype::{Dtype, Field, LongDouble, MAX_NESTING, Plain};

use crate::{seeded, strategies};

fn described(dtype: &Dtype) -> Vec<u8> {
    let mut description = Vec::new();
    dtype.describe(&mut description);
    description
}

fn holding(dtype: Dtype, offset: usize, item_size: usize) -> Dtype {
    let fields = vec![Field { name: "x".into(), title: None, offset, dtype }];
    Dtype::Structured { aligned: false, record: false, item_size, fields }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_description_round_trips_and_no_part_or_extension_of_it_parses(dtype in strategies::dtypes()) {
        let description = described(&dtype);
        prop_assert_eq!(Dtype::parse(&description, 0), Ok(dtype));
        for size in 0..description.len() {
            prop_assert!(Dtype::parse(&description[..size], 0).is_err());
        }
        prop_assert!(Dtype::parse(&[description, vec![1]].concat(), 0).is_err());
    }
}

#[test]
fn plain_codes_are_those_of_the_format_page() {
    let known = [(1, "bool", 1), (0x8b, "float32", 4), (14, "complex128", 16), (17, "bfloat16", 2)];
    for (code, name, size) in known.into_iter().chain([(38, "float8_e5m3fnu", 1)]) {
        let plain = Plain::from_code(code).unwrap();
        assert_eq!((plain.name(), plain.item_size()), (name, size));
        assert_eq!(Plain::named(name, code > 0x80), Some(plain));
    }
    assert_eq!([0, 39, 0x80].map(Plain::from_code), [None; 3]);
}

#[test]
fn impossible_dtypes_are_refused() {
    let subarray = |shape| Dtype::Subarray { shape, base: Dtype::Void(2).into() };
    for dtype in [
        subarray(vec![1]),
        holding(subarray(vec![1 << 30; 3]), 0, 8),
        holding(subarray(vec![1; 65]), 0, 8),
        holding(Dtype::Void(4), 5, 8),
        Dtype::Bytes(1 << 31),
        Dtype::Unicode { length: 1 << 29, big_endian: false },
        Dtype::Time { delta: false, unit: 14, multiple: 1, big_endian: false },
        Dtype::Time { delta: true, unit: 3, multiple: 0, big_endian: false },
    ] {
        assert!(Dtype::parse(&described(&dtype), 0).is_err(), "{dtype:?}");
    }
}

#[test]
fn nesting_is_limited() {
    let nested = |levels| (0..levels).fold(Dtype::Void(1), |inner, _| holding(inner, 0, 1));
    assert!(Dtype::parse(&described(&nested(MAX_NESTING)), 0).is_ok());
    assert!(Dtype::parse(&described(&nested(MAX_NESTING + 1)), 0).is_err());
}

#[test]
fn the_value_mask_is_zero_on_padding() {
    let x87 = |big_endian| Dtype::LongDouble { form: LongDouble::X87, complex: false, big_endian };
    assert_eq!(x87(false).value_mask().unwrap().unwrap(), [&[0xff; 10][..], &[0; 6]].concat());
    assert_eq!(x87(true).value_mask().unwrap().unwrap(), [&[0; 6][..], &[0xff; 10]].concat());
    let pair = Dtype::Subarray { shape: vec![2], base: holding(Dtype::Void(1), 1, 2).into() };
    assert_eq!(holding(pair, 0, 5).value_mask().unwrap().unwrap(), [0, 0xff, 0, 0xff, 0]);
    assert_eq!(holding(Dtype::Void(3), 0, 3).value_mask().unwrap(), None);
}
