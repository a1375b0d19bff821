//! What the property tests of all column kinds do not pin down about rows: their bytes, their
//! cost, and the path to an error.

use treepack_format::cost::Budget;
use treepack_format::{
    BlobKind, Error, HEADER_SIZE, Reader, RowWriter, SequenceKind, Span, Step, Values, Walk,
    Writer, verify,
};

use crate::encode::{finish, write_row};
use crate::model::{Value, read};

#[test]
fn ints_take_the_narrowest_form() {
    let unsigned = [(127, 1), (128, 2), (0x100, 3), (0x1_0000, 5), (1 << 32, 9), (i64::MAX, 9)];
    let signed = [(-32, 1), (-33, 2), (-0x81, 3), (-0x8001, 5), (-0x8000_0001, 9), (i64::MIN, 9)];
    for (int, size) in unsigned.into_iter().chain(signed) {
        let mut writer = Writer::new(Vec::new());
        let root = write_row(&mut writer, 1, |row| row.int(int));
        assert_eq!(root - HEADER_SIZE, size, "{int}");
        if let Ok(natural) = u64::try_from(int) {
            assert_eq!(RowWriter::natural_size(natural), size, "{int}");
        }
        let frame = finish(writer, root, &[]);
        let reader = Reader::plain(&frame.header, &frame.bytes);
        let found = read(&reader, reader.root(), &mut Budget::new(frame.cost));
        assert_eq!(found, Ok(vec![Value::Int(int.into()).into()]));
    }
}

#[test]
fn the_writers_cost_covers_long_keys() {
    for kind in [BlobKind::Str, BlobKind::Bytes] {
        let mut writer = Writer::new(Vec::new());
        let root = write_row(&mut writer, 1, |row| {
            row.dict(1);
            match kind {
                BlobKind::Str => row.blob(kind, &[b'k'; 5000]),
                _ => row.bytes_key(&[b'k'; 5000]),
            }
            row.none();
        });
        let frame = finish(writer, root, &[]);
        let reader = Reader::plain(&frame.header, &frame.bytes);
        read(&reader, reader.root(), &mut Budget::new(frame.cost)).unwrap();
    }
}

#[test]
fn skipping_is_charged() {
    let mut writer = Writer::new(Vec::new());
    let root = write_row(&mut writer, 100_000, |row| (0..100_000).for_each(|_| row.none()));
    let frame = finish(writer, root, &[]);
    let reader = Reader::plain(&frame.header, &frame.bytes);
    let item = |index| read(&reader, Span::item(root, index), &mut Budget::new(1000));
    assert_eq!(item(1), Ok(vec![Value::None.into()]));
    assert_eq!(item(99_999), Err(Error::TooLarge { limit: 1000 }));
}

#[test]
fn the_path_to_an_error_crosses_rows_and_columns() {
    let mut writer = Writer::new(Vec::new());
    let bools = writer.bools(&[0, 1, 1, 7]);
    let rows = write_row(&mut writer, 2, |row| {
        row.none();
        row.linked_list(bools, 4);
    });
    let list = writer.sequences(SequenceKind::List, rows, &[2]);
    let root = write_row(&mut writer, 1, |row| {
        row.sequence(SequenceKind::Tuple, 3);
        row.none();
        row.none();
        row.link(list);
    });
    let (frame, mut walk) = (finish(writer, root, &[]), Walk::default());
    let reader = Reader::plain(&frame.header, &frame.bytes);
    assert!(verify(&reader, &mut walk, &mut reader.budget(), |_| Ok::<_, Error>(())).is_err());
    assert_eq!(walk.path(&reader, 3), [2, 1, 3].map(Step::Index));
}

#[test]
fn a_pass_over_a_long_row_skips_each_value_once() {
    const COUNT: usize = 500_000;
    let mut writer = Writer::new(Vec::new());
    let root = write_row(&mut writer, COUNT, |row| (0..COUNT).for_each(|_| row.none()));
    let frame = finish(writer, root, &[]);
    let (reader, mut budget) = (Reader::plain(&frame.header, &frame.bytes), Budget::new(1 << 30));
    let values = Values::new(vec![Span::new(root, 0..COUNT)]).unwrap();
    values.for_each_span(&reader, &mut budget, |_| Ok::<_, Error>(()), |_, _, _| Ok(None)).unwrap();
    assert!(budget.spent() < 34 * COUNT, "{}", budget.spent());
}

#[test]
fn a_run_of_naturals_has_the_bytes_of_single_ints() {
    let ints = (0..32).flat_map(|bit| [(1_u32 << bit) - 1, 1 << bit]).chain([u32::MAX]);
    let (mut run, mut singly) = (RowWriter::default(), RowWriter::default());
    let written = run.naturals(ints.clone().cycle());
    assert!(written >= ints.clone().count());
    ints.cycle().take(written).for_each(|int| singly.int(int.into()));
    assert_eq!(run.into_snippet().unwrap().bytes(), singly.into_snippet().unwrap().bytes());
}
