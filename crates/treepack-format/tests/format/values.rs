//! A cursor finds, step by step, what a full read gives.

use proptest::prelude::*;
use treepack_format::{BlobKind, Frame, Kind, Missing, Reader, SequenceKind, Span, Value};

use crate::encode::encode;
use crate::model::{Tree, Value as Model};
use crate::{seeded, strategies};

fn assert_same(reader: Reader, value: Value, tree: &Tree) {
    let assert_items = |items: &[Tree]| {
        assert_eq!(value.length().unwrap(), Some(items.len()));
        assert!(value.index(items.len()).unwrap().is_none());
        for (index, item) in items.iter().enumerate() {
            assert_same(reader, value.index(index).unwrap().unwrap(), item);
        }
    };
    match (value.kind().unwrap(), &*tree.value) {
        (Kind::None, Model::None) => assert_eq!(value.length().unwrap(), None),
        (Kind::Bool(found), Model::Bool(truth)) => assert_eq!(found, *truth),
        (Kind::Int(found), Model::Int(int)) => assert_eq!(found, *int),
        (Kind::Float(found), Model::Float(bits)) => assert_eq!(found.to_bits() as i64, *bits),
        (Kind::Wide(found), Model::Blob(BlobKind::Str, text)) => {
            assert_eq!(&found.to_utf8(usize::MAX), text);
        }
        (found, Model::Blob(kind, bytes)) => assert_eq!(found, Kind::Blob(*kind, bytes)),
        (Kind::Array { shape: found, .. }, Model::Array { shape, bytes, .. }) => {
            assert_eq!((&found[..], value.array_bytes().unwrap()), (&shape[..], Some(&bytes[..])));
        }
        (found, Model::Sequence(kind, items)) => {
            assert_eq!(found, Kind::Sequence(*kind));
            assert_items(items);
        }
        (Kind::Dict, Model::Dict(keys, values)) => {
            assert_items(values);
            let found = value.parts().unwrap().unwrap().0.unwrap();
            assert_eq!(found.len(), keys.len());
            found
                .iter(reader)
                .zip(keys)
                .for_each(|(found, key)| assert_same(reader, found.unwrap(), key));
        }
        (found, Model::Custom(flavor, name, states)) => {
            assert_eq!(found, Kind::Custom(*flavor, name));
            assert_same(reader, value.state().unwrap().unwrap(), &states[0]);
        }
        (found, expected) => panic!("{found:?} is not {expected:?}"),
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_value_is_found(trees in strategies::trees(), forms in strategies::forms()) {
        let bytes = encode(&trees, forms).bytes;
        let frame = Frame::split_off(&mut &bytes[..], None).unwrap();
        for (index, tree) in trees.iter().enumerate() {
            let value = Value::at(frame.reader(), Span::item(frame.header.root, index));
            assert_same(frame.reader(), value.unwrap(), tree);
        }
    }

    #[test]
    fn keys_and_columns_are_found_in_every_form(forms in strategies::forms()) {
        let text = |text: &str| Tree::from(Model::Blob(BlobKind::Str, text.into()));
        let int = |int| Tree::from(Model::Int(int));
        let row = |keys: [&str; 2], id| Model::Dict(keys.map(text).into(), vec![int(id), int(0)]);
        let rows = [row(["id", "x"], 7), row(["id", "x"], 8), row(["id", "y"], 9)].map(Tree::from);
        let tree = Model::Sequence(SequenceKind::List, rows.into()).into();
        let file = encode(&[tree], forms).bytes.repeat(2);

        let mut rest = &file[..];
        let frame = Frame::split_off(&mut rest, None).unwrap();
        assert_eq!(rest.len(), file.len() / 2);
        let root = frame.root().unwrap();
        let ids = root.column("id").unwrap().unwrap();
        let ids: Vec<_> = ids.iter(frame.reader()).map(|id| id.unwrap().kind().unwrap()).collect();
        assert_eq!(ids, [7, 8, 9].map(Kind::Int));
        assert_eq!(root.column("x").unwrap().unwrap_err(), Missing::Key(2, 0));
        let last = root.index(2).unwrap().unwrap();
        assert_eq!(last.key("id").unwrap().unwrap().kind().unwrap(), Kind::Int(9));
        assert!(last.key("x").unwrap().is_none() && root.key("id").unwrap().is_none());
    }
}
