//! Every written column can be read back, whole or in part, within the cost that the writer
//! counted.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use treepack_format::cost::{Budget, default_limit};
use treepack_format::dtype::Plain;
use treepack_format::{
    ArrayLayout, ArrayStyle, BlobKind, Bookmarks, DtypeField, Error, HEADER_SIZE, Header, Library,
    Reader, Result, SequenceKind, Span, Step, Walk, Writer, verify,
};

use crate::encode::{Forms, Frame, encode, finish, write_blobs};
use crate::model::{Tree, Value, read};
use crate::{seeded, strategies};

/// Reads `items` of the root column with no more budget than the writer counted.
fn read_root(frame: &Frame, items: std::ops::Range<usize>) -> Result<Vec<Tree>> {
    let header = Header::parse(&frame.bytes)?;
    let reader = Reader::plain(&header, &frame.bytes);
    read(&reader, Span::new(header.root, items), &mut Budget::new(frame.cost))
}

fn verify_frame(frame: &[u8], walk: &mut Walk) -> Result<()> {
    let header = Header::parse(frame)?;
    verify(
        &Reader::plain(&header, frame),
        walk,
        &mut Budget::new(default_limit(header.length)),
        |_| Ok(()),
    )
}

fn assert_round_trip(trees: &[Tree], forms: Forms, ends: [Index; 2]) {
    let frame = encode(trees, forms);
    assert_eq!(read_root(&frame, 0..trees.len()).unwrap(), trees);
    verify_frame(&frame.bytes, &mut Walk::default()).unwrap();
    let [one, other] = ends.map(|end| end.index(trees.len()));
    let part = one.min(other)..one.max(other) + 1;
    assert_eq!(read_root(&frame, part.clone()).unwrap(), trees[part]);
    // A root that is the target of a row's link may have one spare item.
    assert!(read_root(&frame, 0..trees.len() + 1 + usize::from(forms.rows)).is_err());
    let bookmarks = Bookmarks::default();
    let reader = Reader::plain(&frame.header, &frame.bytes).with_bookmarks(Some(&bookmarks));
    for index in [one, other, one / 2, one] {
        let item = read(&reader, Span::item(frame.header.root, index), &mut Budget::new(1 << 30));
        assert_eq!(item.unwrap(), trees[index..=index]);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn trees_round_trip(trees in strategies::trees(), forms in strategies::forms(), ends: [Index; 2]) {
        assert_round_trip(&trees, forms, ends);
    }

    #[test]
    fn ints_round_trip(trees in strategies::ints(), forms in strategies::forms(), ends: [Index; 2]) {
        assert_round_trip(&trees, forms, ends);
    }

    #[test]
    fn arrays_round_trip(trees in strategies::arrays(), forms in strategies::forms(), ends: [Index; 2]) {
        assert_round_trip(&trees, forms, ends);
    }

    #[test]
    fn long_mixed_columns_round_trip(
        pool in vec(strategies::scalars(), 2..5),
        picks in vec(any::<u8>(), 120..900),
        forms in strategies::forms(),
        ends: [Index; 2],
    ) {
        let pick = |&pick: &u8| pool[usize::from(pick) % pool.len()].clone();
        assert_round_trip(&picks.iter().map(pick).collect::<Vec<_>>(), forms, ends);
    }

    #[test]
    fn a_damaged_structure_verifies_exactly_if_it_reads(
        trees in strategies::trees(),
        forms in strategies::forms(),
        changes in vec((any::<Index>(), prop_oneof![0..19_u8, 0xc8..0xe0_u8, any::<u8>()]), 1..4),
    ) {
        let Frame { header, mut bytes, .. } =
            encode(&[Value::Sequence(SequenceKind::List, trees).into()], forms);
        for (at, byte) in changes {
            bytes[header.offset_of(HEADER_SIZE + at.index(header.structure_size))] = byte;
        }
        let (reader, budget) = (Reader::plain(&header, &bytes), Budget::new(1 << 22));
        let built = read(&reader, reader.root(), &mut { budget });
        if !matches!(built, Err(Error::TooLarge { .. })) {
            let verified = verify(&reader, &mut Walk::default(), &mut { budget }, |_| Ok::<_, Error>(()));
            prop_assert_eq!(verified.is_ok(), built.is_ok());
        }
    }
}

#[test]
fn ints_take_the_narrowest_width() {
    let cases = [(1, 0), (0xff, 1), (0x100, 2), (-0x80, 1), (-0x81, 2), (0xffff, 2), (0x1_0000, 4)];
    let wide = [(-0x8001, 4), (0xffff_ffff, 4), (1 << 32, 8), (-0x8000_0001, 8), (i64::MIN, 8)];
    for (extreme, width) in cases.into_iter().chain(wide) {
        let mut writer = Writer::new(Vec::new());
        let start = writer.ints(&[1, 1, 1, 1, 1, 1, 1, extreme], false);
        assert_eq!((writer.position() - start) / 8, width, "{extreme}");
    }
}

#[test]
fn a_costly_frame_is_lengthened_until_it_opens_by_default() {
    let mut writer = Writer::new(Vec::new());
    let nones = writer.nones(10_000_000);
    let root = writer.sequences(SequenceKind::List, nones, &[10_000_000]);
    let mut frame = finish(writer, root, &[]);
    verify_frame(&frame.bytes, &mut Walk::default()).unwrap();

    frame.header.length -= 128;
    frame.bytes[..48].copy_from_slice(&frame.header.to_bytes());
    let refusal = verify_frame(&frame.bytes, &mut Walk::default());
    assert_eq!(refusal, Err(Error::TooLarge { limit: default_limit(frame.header.length) }));
}

#[test]
fn reused_keys_and_tied_arrays_are_counted_each_time() {
    let mut writer = Writer::new(Vec::new());
    let style = ArrayStyle::plain(Library::NUMPY, 1);
    let dtype = DtypeField::Plain(Plain::named("uint8", false).unwrap());
    let key = write_blobs(&mut writer, BlobKind::Str, &[b"weight"]);
    let array = writer.arrays(style, dtype, 0, ArrayLayout::Stacked { trailing: &[], ends: &[0] });
    let first = writer.records(1, &[key, array]);
    writer.reuse_blob(6);
    writer.reuse_array(1, dtype);
    let tied = writer.references(&[array], &[0]);
    let second = writer.records(1, &[key, tied]);
    let root = writer.tuples(1, &[first, second]);
    let tree = read_root(&finish(writer, root, &[]), 0..1).unwrap().remove(0);
    assert!(matches!(&*tree.value, Value::Sequence(_, both) if both[0] == both[1]));
}

#[test]
fn a_reference_needs_an_earlier_array_or_custom() {
    for distance in [0, 2] {
        let mut writer = Writer::new(Vec::new());
        writer.nones(1);
        let root = writer.references(&[writer.position() - distance], &[0]);
        let refusal = Error::damaged("a reference has no valid target", root);
        assert_eq!(read_root(&finish(writer, root, &[]), 0..1), Err(refusal));
    }
}

#[test]
fn the_trail_leads_to_the_item_that_failed() {
    let mut writer = Writer::new(Vec::new());
    let key = write_blobs(&mut writer, BlobKind::Str, &[b"flags"]);
    let bools = writer.bools(&[0, 1, 1, 0, 7]);
    let lists = writer.sequences(SequenceKind::List, bools, &[2, 5]);
    let records = writer.records(2, &[key, lists]);
    let root = writer.sequences(SequenceKind::List, records, &[2]);
    let (frame, mut walk) = (finish(writer, root, &[]), Walk::default());
    assert!(verify_frame(&frame.bytes, &mut walk).is_err());
    let trail = walk.path(&Reader::plain(&frame.header, &frame.bytes), 4);
    assert_eq!(trail, [Step::Index(1), Step::Entry(Span::item(key, 0)), Step::Index(2)]);
}

#[test]
fn a_negative_code_is_refused_and_leaves_no_trail() {
    let mut writer = Writer::new(Vec::new());
    let words = write_blobs(&mut writer, BlobKind::Str, &[b"a", b"b"]);
    let root = writer.coded(Some(BlobKind::Str), words, &[usize::MAX]);
    let (frame, mut walk) = (finish(writer, root, &[]), Walk::default());
    assert!(verify_frame(&frame.bytes, &mut walk).is_err());
    assert_eq!(walk.path(&Reader::plain(&frame.header, &frame.bytes), 1), []);
}

#[test]
fn a_negative_rank_is_refused_by_a_lazy_read() {
    let mut writer = Writer::new(Vec::new());
    let nones = writer.nones(65);
    let root = writer.position();
    // 65 items of one variant. Every tag is 0, and every rank is -1.
    writer.append(&[15, 65, 1, 0, 0, 0, 1, (root - nones) as u8]);
    let frame = Frame { cost: 1 << 20, ..finish(writer, root, &[]) };
    assert!(matches!(read_root(&frame, 64..65), Err(Error::Damaged { .. })));
}
