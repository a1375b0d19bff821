//! The limit on nesting, and that no nesting uses the call stack.

use treepack_format::cost::Budget;
use treepack_format::{
    BlobKind, Error, FieldDefault, Flavor, MAX_DEPTH, Reader, Result, SequenceKind, TemplateBytes,
    UTC_LEVELS, Walk, Writer, verify,
};

use crate::encode::{finish, write_blobs, write_row};

/// Writes one column around `inner`. `name` is a str column.
type Wrap = fn(writer: &mut Writer, name: usize, inner: usize) -> usize;

const LIST: Wrap = |writer, _, inner| writer.sequences(SequenceKind::List, inner, &[1]);
const SHARED: Wrap = |writer, name, inner| {
    let custom = writer.customs(1, Flavor::Registered, name, &[inner]);
    writer.references(&[custom], &[0])
};
const ROW_LIST: Wrap = |writer, _, inner| {
    write_row(writer, 1, |row| {
        row.sequence(SequenceKind::List, 1);
        row.link(inner);
    })
};

fn verify_on_a_small_stack(write: impl FnOnce(&mut Writer, usize) -> usize) -> Result<()> {
    let mut writer = Writer::new(Vec::new());
    let name = write_blobs(&mut writer, BlobKind::Str, &[b"name"]);
    let root = write(&mut writer, name);
    let frame = finish(writer, root, &[]);
    let run = move || {
        let reader = Reader::plain(&frame.header, &frame.bytes);
        verify(&reader, &mut Walk::default(), &mut Budget::new(1 << 26), |_| Ok(()))
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn(run).unwrap().join().unwrap()
}

fn nested(wrap: Wrap, levels: usize) -> Result<()> {
    verify_on_a_small_stack(|writer, name| {
        (0..levels).fold(name, |inner, _| wrap(writer, name, inner))
    })
}

#[test]
fn every_container_counts_as_one_level() {
    let wraps: [Wrap; 10] = [
        ROW_LIST,
        |writer, _, inner| write_row(writer, 1, |row| row.linked_list(inner, 1)),
        |writer, _, inner| {
            write_row(writer, 1, |row| {
                row.dict(1);
                row.none();
                row.link(inner);
            })
        },
        |writer, _, inner| {
            write_row(writer, 1, |row| {
                row.object(Flavor::Value, b"name");
                row.link(inner);
            })
        },
        LIST,
        SHARED,
        |writer, _, inner| writer.tuples(1, &[inner]),
        |writer, name, inner| writer.records(1, &[name, inner]),
        |writer, name, inner| writer.maps(name, inner, &[1]),
        |writer, name, inner| writer.customs(1, Flavor::Value, name, &[inner]),
    ];
    for wrap in wraps {
        assert_eq!(nested(wrap, MAX_DEPTH), Ok(()));
        assert_eq!(nested(wrap, MAX_DEPTH + 1), Err(Error::TooDeep));
    }
}

#[test]
fn mixed_columns_are_no_level_however_many_there_are() {
    assert_eq!(nested(|writer, _, inner| writer.mixed(&[0], &[inner]), 50_000), Ok(()));
}

#[test]
fn links_between_rows_are_no_level_however_many_there_are() {
    // The second value keeps the writer from replacing the row by its link's target.
    let link: Wrap = |writer, _, inner| {
        write_row(writer, 2, |row| {
            row.link(inner);
            row.none();
        })
    };
    assert_eq!(nested(link, 50_000), Ok(()));
}

#[test]
fn a_record_counts_as_two_levels_and_its_defaults_as_none() {
    let record: Wrap = |writer, _, inner| {
        let fields = [b"a", b"b"].map(|name| (&name[..], FieldDefault::EmptyDict));
        let template = TemplateBytes::new(Flavor::from_code(3).unwrap(), b"name", &fields).unwrap();
        let position = writer.template(&template);
        write_row(writer, 1, |row| {
            row.record(&template, position, 1);
            row.link(inner);
        })
    };
    assert_eq!(nested(record, MAX_DEPTH / 2), Ok(()));
    assert_eq!(nested(record, MAX_DEPTH / 2 + 1), Err(Error::TooDeep));
}

#[test]
fn utc_counts_as_the_objects_that_it_is_stored_as() {
    let utc_under = |levels| {
        verify_on_a_small_stack(|writer, _| {
            write_row(writer, 1, |row| {
                (0..levels).for_each(|_| row.sequence(SequenceKind::List, 1));
                row.utc();
            })
        })
    };
    assert_eq!(utc_under(MAX_DEPTH - UTC_LEVELS), Ok(()));
    assert_eq!(utc_under(MAX_DEPTH - UTC_LEVELS + 1), Err(Error::TooDeep));
}

#[test]
fn a_shared_object_counts_its_height_at_each_use() {
    let used_again_under = |list: Wrap, levels| {
        verify_on_a_small_stack(|writer, name| {
            let shared = (0..150).fold(name, |inner, _| {
                let state = list(writer, name, inner);
                SHARED(writer, name, state)
            });
            let deeper = (0..levels).fold(shared, |inner, _| list(writer, name, inner));
            writer.tuples(1, &[shared, deeper])
        })
    };
    for list in [LIST, ROW_LIST] {
        assert_eq!(used_again_under(list, MAX_DEPTH - 301), Ok(()));
        assert_eq!(used_again_under(list, MAX_DEPTH - 300), Err(Error::TooDeep));
    }
}

#[test]
fn doubling_by_links_meets_the_limit_and_by_references_costs_little() {
    let linked = nested(|writer, _, inner| writer.tuples(1, &[inner, inner]), 100);
    assert_eq!(linked, Err(Error::TooLarge { limit: 1 << 26 }));
    let referenced: Wrap = |writer, name, inner| {
        let pair = writer.tuples(1, &[inner, inner]);
        SHARED(writer, name, pair)
    };
    assert_eq!(nested(referenced, 100), Ok(()));
}
