//! A dtype description that parses can be written again, and its fields lie inside its items.

#![no_main]

use treepack_format::dtype::Dtype;

libfuzzer_sys::fuzz_target!(|description: &[u8]| {
    let Ok(dtype) = Dtype::parse(description, 0) else { return };
    if dtype.item_size() <= 4096 {
        assert!(dtype.value_mask().unwrap().is_none_or(|mask| mask.len() == dtype.item_size()));
    }
    let mut again = Vec::new();
    dtype.describe(&mut again);
    assert_eq!(Dtype::parse(&again, 0), Ok(dtype));
});
