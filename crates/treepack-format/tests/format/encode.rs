//! Writing model trees, in whichever of the format's equivalent forms a test asks for.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem::discriminant;

use treepack_format::dtype::Plain;
use treepack_format::{
    ArrayLayout, BlobKind, DtypeField, Ending, FieldDefault, Flavor, FrameLayout, Header,
    RowWriter, Scalar, SequenceKind, TemplateBytes, Writer,
};

use crate::model::{Tree, Value, utc};

#[derive(Debug, Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "the choices are independent")]
pub struct Forms {
    /// Coded strings and values, tuple and record columns, and stacked arrays.
    pub tight: bool,
    /// Arrays and customs are stored one by one, behind references.
    pub referenced: bool,
    /// Strings are stored as their code points, if those fit two bytes.
    pub wide: bool,
    /// Most values are stored in rows, with links from rows to columns and back.
    pub rows: bool,
    /// A small frame gets the short header.
    pub short: bool,
}

pub struct Frame {
    pub header: Header,
    pub bytes: Vec<u8>,
    /// What the writer expects a read to cost.
    pub cost: usize,
    pub layout: FrameLayout,
}

/// A frame whose root column holds `trees`.
pub fn encode(trees: &[Tree], forms: Forms) -> Frame {
    let mut encoder = Encoder { writer: Writer::new(Vec::new()), data: Vec::new(), forms };
    let root = encoder.column(trees);
    let ending = if forms.short { Ending::Plain } else { Ending::Long { checksum: false } };
    finish_as(encoder.writer, root, &encoder.data, ending)
}

/// Ends a frame with the long header.
pub fn finish(writer: Writer, root: usize, data: &[u8]) -> Frame {
    finish_as(writer, root, data, Ending::Long { checksum: false })
}

pub fn finish_as(writer: Writer, root: usize, data: &[u8], ending: Ending) -> Frame {
    let (layout, mut bytes) = writer.finish(root, ending).unwrap();
    let FrameLayout { header, cost, .. } = layout;
    bytes.resize(header.stored_data().start, 0);
    bytes.extend(data);
    bytes.resize(header.length, 0);
    Frame { header, bytes, cost, layout }
}

pub fn write_blobs(writer: &mut Writer, kind: BlobKind, items: &[&[u8]]) -> usize {
    writer.append(&items.concat());
    writer.blobs(kind, &ends(items.iter().map(|item| item.len())))
}

/// A row column of the `count` values that `write` writes.
pub fn write_row(writer: &mut Writer, count: usize, write: impl FnOnce(&mut RowWriter)) -> usize {
    let mut row = RowWriter::default();
    write(&mut row);
    writer.row(&mut row, 0, count)
}

/// Collects one field of each of some trees that are all the same variant.
macro_rules! each {
    ($trees:expr, $pattern:pat => $field:expr) => {
        $trees
            .iter()
            .map(|tree| if let $pattern = &*tree.value { $field } else { unreachable!() })
            .collect::<Vec<_>>()
    };
}

struct Encoder {
    writer: Writer,
    data: Vec<u8>,
    forms: Forms,
}

impl Encoder {
    fn column(&mut self, trees: &[Tree]) -> usize {
        if !self.forms.rows || one_in(4, trees) {
            return self.typed_column(trees);
        }
        let mut row = RowWriter::default();
        for tree in trees {
            self.row_value(&mut row, tree);
        }
        self.writer.row(&mut row, 0, trees.len())
    }

    fn row_value(&mut self, row: &mut RowWriter, tree: &Tree) {
        match &*tree.value {
            _ if *tree == utc() => row.utc(),
            _ if one_in(7, tree) => row.link(self.column_of_one(tree)),
            Value::Sequence(SequenceKind::List, items) if one_in(3, tree) => {
                row.linked_list(self.column(items), items.len());
            }
            Value::Sequence(kind, items) => {
                row.sequence(*kind, items.len());
                for item in items {
                    self.row_value(row, item);
                }
            }
            Value::Dict(keys, values) if keys.iter().all(is_row_key) => {
                row.dict(keys.len());
                for key in keys {
                    match &*key.value {
                        Value::Blob(BlobKind::Bytes, bytes) => row.bytes_key(bytes),
                        _ => self.row_scalar(row, key),
                    }
                }
                for value in values {
                    self.row_value(row, value);
                }
            }
            Value::Custom(flavor, name, parts) if parts.len() == 1 => match &*parts[0].value {
                Value::Dict(names, values) if flavor.has_fields() => {
                    self.record(row, (*flavor, name), names, values);
                }
                _ => {
                    row.object(*flavor, name);
                    self.row_value(row, &parts[0]);
                }
            },
            _ if scalar(tree).is_some() => self.row_scalar(row, tree),
            _ => row.link(self.typed_column(std::slice::from_ref(tree))),
        }
    }

    /// A column for a row to link to. Some have a second item, which the tree does not use.
    fn column_of_one(&mut self, tree: &Tree) -> usize {
        if one_in(2, tree) {
            return self.typed_column(std::slice::from_ref(tree));
        }
        let position = self.typed_column(std::slice::from_ref(tree));
        write_row(&mut self.writer, 2, |row| {
            row.link(position);
            row.none();
        })
    }

    fn row_scalar(&mut self, row: &mut RowWriter, tree: &Tree) {
        match scalar(tree).unwrap() {
            Scalar::Str(text) if self.forms.wide => row.blob(BlobKind::Str, &self.widened(text)),
            scalar => row.scalar(scalar),
        }
    }

    /// Leaves about half of the fields that can be defaults to the template.
    fn record(
        &mut self,
        row: &mut RowWriter,
        class: (Flavor, &[u8]),
        names: &[Tree],
        values: &[Tree],
    ) {
        let (mut fields, mut stored, mut mask) = (Vec::new(), Vec::new(), 0);
        for (bit, (name, value)) in names.iter().zip(values).enumerate() {
            let Value::Blob(BlobKind::Str, name) = &*name.value else { unreachable!() };
            let default = field_default(value).filter(|_| one_in(2, (name, value)));
            if default.is_none() {
                mask |= 1 << bit;
                stored.push(value);
            }
            fields.push((&name[..], default.unwrap_or(FieldDefault::EmptyDict)));
        }
        let template = TemplateBytes::new(class.0, class.1, &fields).unwrap();
        row.record(&template, self.writer.template(&template), mask);
        for value in stored {
            self.row_value(row, value);
        }
    }

    /// A column of any kind but a row. Its children may be rows.
    fn typed_column(&mut self, trees: &[Tree]) -> usize {
        let (classes, tags) = distinct(trees.iter().map(|tree| self.class(&tree.value)));
        let variants: Vec<_> = (0..classes.len())
            .map(|variant| {
                let members = trees.iter().zip(&tags).filter(|(_, tag)| **tag == variant);
                self.variant(&members.map(|(tree, _)| tree.clone()).collect::<Vec<_>>())
            })
            .collect();
        match variants[..] {
            [] => self.writer.nones(0),
            [only] => only,
            _ => self.writer.mixed(&tags, &variants),
        }
    }

    /// A hash that is equal for values that can share a column.
    fn class(&self, value: &Value) -> u64 {
        let tight = self.forms.tight;
        let detail = match value {
            // No width holds both negative ints and those from 2^63 up.
            Value::Int(int) => digest(*int < 0 && !tight || *int > i64::MAX.into() && tight),
            Value::Blob(kind, _) => digest(kind),
            Value::Array { style, dtype, shape, .. } => {
                digest((style, dtype, tight.then(|| shape.get(1..))))
            }
            Value::Sequence(SequenceKind::Tuple, items) if tight => digest(items.len() + 100),
            Value::Sequence(kind, _) => digest(kind),
            Value::Dict(keys, _) if tight => digest(keys),
            Value::Custom(flavor, name, _) => digest((flavor, name)),
            _ => 0,
        };
        digest((discriminant(value), detail))
    }

    fn variant(&mut self, trees: &[Tree]) -> usize {
        if self.forms.referenced
            && matches!(*trees[0].value, Value::Array { .. } | Value::Custom(..))
        {
            let (targets, uses) = distinct(trees.iter().cloned());
            let stored: Vec<_> = targets.into_iter().map(|tree| self.alike(&[tree])).collect();
            let positions: Vec<_> = uses.iter().map(|&target| stored[target]).collect();
            return self.writer.references(&positions, &vec![0; trees.len()]);
        }
        self.alike(trees)
    }

    fn alike(&mut self, trees: &[Tree]) -> usize {
        let tight = self.forms.tight;
        match &*trees[0].value {
            Value::None => self.writer.nones(trees.len()),
            Value::Bool(_) => self.writer.bools(&each!(trees, Value::Bool(bit) => i64::from(*bit))),
            Value::Int(_) => {
                let as_u64 =
                    each!(trees, Value::Int(int) => *int > i64::MAX.into()).contains(&true);
                self.writer.ints(&each!(trees, Value::Int(int) => *int as i64), as_u64)
            }
            Value::Float(_) => self.writer.floats(&each!(trees, Value::Float(bits) => *bits)),
            Value::Blob(kind, _) => {
                let items = each!(trees, Value::Blob(_, bytes) => &bytes[..]);
                if self.forms.wide && *kind == BlobKind::Str {
                    let stored: Vec<_> = items.iter().map(|text| self.widened(text)).collect();
                    let stored: Vec<_> = stored.iter().map(Vec::as_slice).collect();
                    return write_blobs(&mut self.writer, *kind, &stored);
                }
                if !tight || !matches!(kind, BlobKind::Str | BlobKind::Bytes) {
                    return write_blobs(&mut self.writer, *kind, &items);
                }
                let (words, codes) = distinct(items.into_iter());
                let words = write_blobs(&mut self.writer, *kind, &words);
                self.writer.coded(Some(*kind), words, &codes)
            }
            Value::Array { .. } => self.arrays(trees),
            Value::Sequence(kind, _) => {
                let rows = each!(trees, Value::Sequence(_, items) => &items[..]);
                if tight && *kind == SequenceKind::Tuple {
                    let fields = self.fields(&rows);
                    return self.writer.tuples(trees.len(), &fields);
                }
                let inner = self.column(&rows.concat());
                self.writer.sequences(*kind, inner, &ends(rows.iter().map(|row| row.len())))
            }
            Value::Dict(keys, _) => {
                let rows = each!(trees, Value::Dict(_, values) => &values[..]);
                if tight {
                    let links = [self.fields(&[keys]), self.fields(&rows)].concat();
                    return self.writer.records(trees.len(), &links);
                }
                let keys = self.column(&each!(trees, Value::Dict(keys, _) => &keys[..]).concat());
                let values = self.column(&rows.concat());
                self.writer.maps(keys, values, &ends(rows.iter().map(|row| row.len())))
            }
            Value::Custom(flavor, name, _) => {
                let (words, codes) = distinct(trees.iter().cloned());
                if tight && *flavor == Flavor::Value && words.len() < trees.len() {
                    let words = self.alike(&words);
                    return self.writer.coded(None, words, &codes);
                }
                let name = write_blobs(&mut self.writer, BlobKind::Str, &[name]);
                let states = self.fields(&each!(trees, Value::Custom(_, _, parts) => &parts[..]));
                self.writer.customs(trees.len(), *flavor, name, &states)
            }
        }
    }

    fn widened(&mut self, utf8: &[u8]) -> Vec<u8> {
        let points = str::from_utf8(utf8).unwrap().chars().map(u32::from);
        let width = match points.clone().max() {
            None | Some(..0x100) => 1,
            Some(..0x1_0000) => 2,
            _ => return utf8.to_vec(),
        };
        let bytes = points.flat_map(|point| point.to_le_bytes().into_iter().take(width.into()));
        self.writer.wide_text(width).iter().copied().chain(bytes).collect()
    }

    /// One column for each place in some equally long rows.
    fn fields(&mut self, rows: &[&[Tree]]) -> Vec<usize> {
        let field = |place: usize| rows.iter().map(|row| row[place].clone()).collect::<Vec<_>>();
        (0..rows[0].len()).map(|place| self.column(&field(place))).collect()
    }

    fn arrays(&mut self, trees: &[Tree]) -> usize {
        let Value::Array { style, dtype, shape, .. } = &*trees[0].value else { unreachable!() };
        let dtype = if let Some(plain) = Plain::from_code(dtype[0]) {
            DtypeField::Plain(plain)
        } else {
            let position = write_blobs(&mut self.writer, BlobKind::Bytes, &[dtype]);
            DtypeField::Described { position, size: dtype.len() }
        };
        let shapes = each!(trees, Value::Array { shape, .. } => &shape[..]);
        let buffers = each!(trees, Value::Array { bytes, .. } => &bytes[..]);
        if self.forms.tight && style.rank > 0 && style.is_c_order() {
            let base = self.store(Writer::reserve, &buffers.concat());
            let ends = &ends(shapes.iter().map(|shape| shape[0]));
            let layout = ArrayLayout::Stacked { trailing: &shape[1..], ends };
            return self.writer.arrays(*style, dtype, base, layout);
        }
        let base = self.store(Writer::reserve, buffers[0]);
        let rest = buffers[1..].iter().map(|bytes| self.store(Writer::reserve_item, bytes) - base);
        let starts = &[0].into_iter().chain(rest).collect::<Vec<_>>();
        self.writer.arrays(
            *style,
            dtype,
            base,
            ArrayLayout::Placed { dims: &shapes.concat(), starts },
        )
    }

    fn store(&mut self, reserve: fn(&mut Writer, usize) -> usize, bytes: &[u8]) -> usize {
        let offset = reserve(&mut self.writer, bytes.len());
        assert!(offset >= self.data.len(), "buffers overlap");
        assert!(bytes.len() < 4096 || offset.is_multiple_of(64), "a large buffer is misaligned");
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        offset
    }
}

fn scalar(tree: &Tree) -> Option<Scalar<'_>> {
    Some(match &*tree.value {
        Value::None => Scalar::None,
        Value::Bool(truth) => Scalar::Bool(*truth),
        Value::Int(int) => i64::try_from(*int).map_or(Scalar::Unsigned(*int as i64), Scalar::Int),
        Value::Float(bits) => Scalar::Float(bits.to_le_bytes()),
        Value::Blob(BlobKind::Str, bytes) => Scalar::Str(bytes),
        Value::Blob(BlobKind::Bytes, bytes) => Scalar::Bytes(bytes),
        Value::Blob(BlobKind::ByteArray, bytes) => Scalar::ByteArray(bytes),
        _ => return None,
    })
}

fn is_row_key(tree: &Tree) -> bool {
    scalar(tree).is_some_and(|key| !matches!(key, Scalar::ByteArray(_)))
}

fn field_default(tree: &Tree) -> Option<FieldDefault<'_>> {
    match &*tree.value {
        Value::Sequence(kind, items) if items.is_empty() => {
            Some(FieldDefault::EmptySequence(*kind))
        }
        Value::Dict(keys, _) if keys.is_empty() => Some(FieldDefault::EmptyDict),
        _ => scalar(tree).map(FieldDefault::Scalar),
    }
}

/// A choice that looks random, but is always the same for one value.
fn one_in(odds: u64, value: impl Hash) -> bool {
    digest((odds, value)).is_multiple_of(odds)
}

/// The distinct items in order of appearance, and which of them each item is.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> (Vec<T>, Vec<usize>) {
    let (mut seen, mut codes) = (Vec::new(), Vec::new());
    for item in items {
        let code = seen.iter().position(|known| *known == item).unwrap_or(seen.len());
        if code == seen.len() {
            seen.push(item);
        }
        codes.push(code);
    }
    (seen, codes)
}

fn ends(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let running = lengths.scan(0, |end, length| {
        *end += length;
        Some(*end)
    });
    running.collect()
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
