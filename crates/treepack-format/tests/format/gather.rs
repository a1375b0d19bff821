//! Values that are gathered from frames of any form read as they did there.

use proptest::prelude::*;
use treepack_format::cost::Budget;
use treepack_format::{Codec, Frame, Keep, Span, gather};

use crate::encode::encode;
use crate::model::read;
use crate::{seeded, strategies};

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_copy_has_the_same_values(
        parts in prop::collection::vec((strategies::trees(), strategies::forms()), 0..4),
        with_runs: bool,
        compress in prop::option::of(Just(Codec::Lz4)),
    ) {
        let files: Vec<_> = parts.iter().map(|(trees, forms)| encode(trees, *forms).bytes).collect();
        let frames: Vec<_> = files.iter().map(|it| Frame::split_off(&mut &it[..], None).unwrap()).collect();
        let (mut sources, mut expected) = (Vec::new(), Vec::new());
        for (frame, (trees, _)) in frames.iter().zip(&parts) {
            let runs = [trees.len() / 2..trees.len(), 0..trees.len()];
            let singles = (0..trees.len()).rev().map(|index| index..index + 1);
            for items in singles.chain(runs.into_iter().filter(|_| with_runs)) {
                expected.extend_from_slice(&trees[items.clone()]);
                sources.push((frame.reader(), Span::new(frame.header.root, items)));
            }
        }

        let copy = gather(&sources, Keep::Whole, true).unwrap().to_bytes(compress).unwrap();
        let copy = Frame::split_off(&mut &copy[..], None).unwrap();
        let (reader, mut budget) = (copy.reader(), Budget::new(usize::MAX));
        assert_eq!(read(&reader, reader.list().unwrap(), &mut budget).unwrap(), expected);
    }
}
