//! Random dtypes and trees.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use treepack_format::dtype::{Dtype, Field, LongDouble, Plain, TIME_UNITS};
use treepack_format::{ArrayStyle, Axes, BlobKind, Flavor, Library, SequenceKind};

use crate::encode::Forms;
use crate::model::{Tree, Value, utc};

pub fn forms() -> impl Strategy<Value = Forms> {
    any::<[bool; 5]>().prop_map(|[tight, referenced, wide, rows, short]| Forms {
        tight,
        referenced,
        wide,
        rows,
        short,
    })
}

pub fn dtypes() -> impl Strategy<Value = Dtype> {
    use LongDouble::{Double, DoublePair, Quad, X87};
    let plain: Vec<_> = (0..=255).filter_map(Plain::from_code).collect();
    let simple = prop_oneof![
        3 => select(plain).prop_map(Dtype::Plain),
        1 => (select(&[Double, X87, Quad, DoublePair]), any::<(bool, bool)>()).prop_map(
            |(form, (complex, big_endian))| Dtype::LongDouble { form, complex, big_endian }),
        1 => (0..TIME_UNITS.len() as u8, 1..1000_usize, any::<(bool, bool)>()).prop_map(
            |(unit, multiple, (delta, big_endian))| Dtype::Time { delta, unit, multiple, big_endian }),
        1 => (0..200_usize).prop_map(Dtype::Bytes),
        1 => (0..9_usize, any::<bool>())
            .prop_map(|(length, big_endian)| Dtype::Unicode { length, big_endian }),
        1 => (0..9_usize).prop_map(Dtype::Void),
    ];
    simple.prop_recursive(2, 6, 3, |inner| {
        let field = (inner, vec(0..3_usize, 0..3), 0..3_usize, any::<Option<char>>());
        (vec(field, 0..4), any::<(bool, bool)>()).prop_map(|(fields, (aligned, record))| {
            let mut item_size = 0;
            let fields = (fields.into_iter().enumerate())
                .map(|(index, (base, shape, gap, title))| {
                    let dtype = if shape.is_empty() {
                        base
                    } else {
                        Dtype::Subarray { shape, base: base.into() }
                    };
                    let offset = item_size + gap;
                    item_size = offset + dtype.item_size();
                    Field {
                        name: format!("é{index}"),
                        title: title.map(String::from),
                        offset,
                        dtype,
                    }
                })
                .collect();
            Dtype::Structured { aligned, record, item_size, fields }
        })
    })
}

/// Integers of every width, signed and unsigned.
pub fn ints() -> impl Strategy<Value = Vec<Tree>> {
    (0..64_u32, any::<bool>(), vec(any::<u64>(), 1..6)).prop_map(|(shift, signed, words)| {
        let int =
            |word: u64| if signed { (word as i64 >> shift).into() } else { (word >> shift).into() };
        words.into_iter().map(|word| Value::Int(int(word)).into()).collect()
    })
}

/// Arrays that can share a column, and often a stack.
pub fn arrays() -> impl Strategy<Value = Vec<Tree>> {
    let library = select(&[Library::NUMPY, Library(1), Library(2)]);
    let any_style = (library, proptest::option::of(0..300_u32), 0..8_u8, 0..3_usize);
    let style = prop_oneof![Just((Library::NUMPY, None, 0, 0)), any_style];
    let rows = vec(prop_oneof![9 => 0..4_usize, 1 => Just(600)], 1..4);
    (style, dtypes(), vec(0..3_usize, 0..4), rows).prop_map(|(style, parsed, shape, rows)| {
        let (library, device, flags, turns) = style;
        let order: Vec<_> = (0..shape.len()).map(|at| ((at + turns) % shape.len()) as u8).collect();
        let axes = Axes::new(&order).filter(|_| turns > 0 && flags & ArrayStyle::FORTRAN == 0);
        let style = ArrayStyle { library, device, flags, rank: shape.len() as u8, axes };
        let array = |(item, rows): (usize, usize)| {
            let (mut shape, mut dtype) = (shape.clone(), Vec::new());
            shape.iter_mut().take(1).for_each(|first| *first = rows);
            parsed.describe(&mut dtype);
            let size = shape.iter().product::<usize>() * parsed.item_size();
            let bytes = (0..size).map(|at| (at % 251 + item) as u8).collect();
            Value::Array { style, dtype, shape, bytes }.into()
        };
        rows.into_iter().enumerate().map(array).collect()
    })
}

pub fn scalars() -> impl Strategy<Value = Tree> {
    let raw = select(&[BlobKind::BigInt, BlobKind::Bytes, BlobKind::ByteArray]);
    let text = |text: String| Value::Blob(BlobKind::Str, text.into()).into();
    prop_oneof![
        Just(Value::None.into()),
        any::<bool>().prop_map(|truth| Value::Bool(truth).into()),
        (-3..300_i128).prop_map(|int| Value::Int(int).into()),
        any::<i64>().prop_map(|bits| Value::Float(bits).into()),
        (raw, prop_oneof![4 => vec(any::<u8>(), 0..5), 1 => Just(vec![7; 200])])
            .prop_map(|(kind, bytes)| Value::Blob(kind, bytes).into()),
        select(&["", "a", "word"]).prop_map(move |word| text(word.into())),
        vec(any::<char>(), 0..12).prop_map(move |chars| text(chars.into_iter().collect())),
    ]
}

/// The items of a column, of any kinds.
pub fn trees() -> impl Strategy<Value = Vec<Tree>> {
    let leaves = prop_oneof![
        8 => vec(scalars(), 0..6),
        1 => vec(scalars(), 6..20),
        4 => ints(),
        4 => arrays(),
        1 => Just(vec![utc()]),
    ];
    let nested = leaves.prop_recursive(3, 16, 4, |inner| {
        vec((0..12_u8, inner, 1..3_usize), 0..5).prop_map(|rows| {
            let copies = |(form, items, times)| vec![container(form, items); times];
            rows.into_iter().flat_map(copies).collect()
        })
    });
    nested.prop_filter("a root has an item", |trees| !trees.is_empty())
}

fn container(form: u8, items: Vec<Tree>) -> Tree {
    use SequenceKind::{FrozenSet, List, Set, Tuple};
    let list = |items| Value::Sequence(List, items).into();
    let key = |index| Value::Blob(BlobKind::Str, format!("k{index}").into()).into();
    let value = match form {
        0..4 => Value::Sequence([List, Tuple, Set, FrozenSet][usize::from(form)], items),
        4 => Value::Dict((0..items.len()).map(key).collect(), items),
        5 => Value::Dict(items.clone(), items),
        6 => Value::Custom(Flavor::Container, "deque".into(), vec![list(items), key(0)]),
        _ => {
            let flavor = Flavor::from_code([0, 2, 3, 4, 5][usize::from(form - 7)]).unwrap();
            let state = container([0, 1, 4][items.len() % 3], items);
            Value::Custom(flavor, "módulo:Name".into(), vec![state])
        }
    };
    value.into()
}
