//! Trees as plain Rust values, and reading a frame into one. The fuzz targets use this file too.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use treepack_format::cost::Budget;
use treepack_format::{
    ArrayStyle, BlobKind, Codec, Column, Error, Flavor, Form, Group, HEADER_SIZE, Header, Library,
    Pager, Reader, Result, Role, SequenceKind, Single, Span, Visit, Visitor, Walk, blocks, text,
};

#[derive(Debug, Hash)]
pub enum Value {
    None,
    Bool(bool),
    Int(i128),
    Float(i64),
    Blob(BlobKind, Vec<u8>),
    Array { style: ArrayStyle, dtype: Vec<u8>, shape: Vec<usize>, bytes: Vec<u8> },
    Sequence(SequenceKind, Vec<Tree>),
    Dict(Vec<Tree>, Vec<Tree>),
    Custom(Flavor, Vec<u8>, Vec<Tree>),
}

/// Trees compare by digest, since references can make one exponentially larger than its frame.
#[derive(Debug, Clone)]
pub struct Tree {
    digest: u64,
    pub value: Rc<Value>,
}

impl From<Value> for Tree {
    fn from(value: Value) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self { digest: hasher.finish(), value: Rc::new(value) }
    }
}

impl PartialEq for Tree {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Hash for Tree {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.digest.hash(hasher);
    }
}

/// The image of a compressed frame, inflated all at once.
pub struct Inflated(pub Vec<u8>);

impl Inflated {
    pub fn new(header: &Header, codec: Codec, frame: &[u8], budget: &mut Budget) -> Result<Self> {
        let blocks = blocks::read_index(header, frame)?;
        budget.charge(blocks::inflated_size(&blocks))?;
        let mut image = vec![0; header.data().end.max(HEADER_SIZE)];
        for block in blocks {
            block.inflate(codec, frame, &mut image[block.image.clone()])?;
        }
        Ok(Self(image))
    }
}

impl Pager for Inflated {
    fn read(&self, range: Range<usize>) -> Result<&[u8]> {
        Ok(&self.0[range])
    }
}

/// The items of `span`. Arrays are copied, and charged for.
pub fn read(reader: &Reader, span: Span, budget: &mut Budget) -> Result<Vec<Tree>> {
    let run = |reader: &Reader, short_cut, budget: &mut Budget| {
        let (stack, shared) = (Vec::new(), HashMap::new());
        let mut builder = Builder { reader, short_cut, copied: 0, stack, shared };
        Walk::default().run(reader, &[span], budget, &mut builder)?;
        assert_eq!(builder.stack.len(), span.count());
        Ok((builder.stack, budget.spent() + builder.copied))
    };
    // A read moves the bookmarks, which changes the cost of the next read.
    let (unmarked, start) = (reader.with_bookmarks(None), *budget);
    let general: Result<_> = run(&unmarked, false, &mut { start });
    if !matches!(general, Err(Error::TooLarge { .. })) {
        assert!(
            run(&unmarked, true, &mut { start }) == general,
            "the short cut differs in value or cost"
        );
    }
    run(reader, false, budget).map(|(trees, _)| trees)
}

struct Builder<'r, 'a> {
    reader: &'r Reader<'a>,
    short_cut: bool,
    /// The bytes of the arrays that took the short cut, which has no budget to charge.
    copied: usize,
    stack: Vec<Tree>,
    shared: HashMap<Span, Tree>,
}

impl Builder<'_, '_> {
    fn keep(&mut self, visit: Visit, trees: impl IntoIterator<Item = impl Into<Tree>>) {
        self.stack.extend(trees.into_iter().map(Into::into));
        if visit.role == Role::Shared {
            self.shared.insert(visit.span, self.stack[self.stack.len() - 1].clone());
        }
    }
}

impl Visitor for Builder<'_, '_> {
    type Error = Error;

    fn single(&mut self, value: Single, _: Role) -> Result<bool> {
        if !self.short_cut {
            return Ok(false);
        }
        let value = match value {
            Single::None => Value::None,
            Single::Bool(truth) => Value::Bool(truth),
            Single::Int(int) => Value::Int(int.into()),
            Single::Float(bits) => Value::Float(i64::from_le_bytes(bits)),
            Single::Str(bytes) => {
                Value::Blob(BlobKind::Str, checked(self.reader, BlobKind::Str, bytes)?)
            }
            Single::Array { dtype, rank, dims, bytes } => {
                self.copied += bytes.len();
                let style = ArrayStyle::plain(Library::NUMPY, rank);
                let shape = dims[..rank.into()].to_vec();
                Value::Array { style, dtype: vec![dtype.code()], shape, bytes: bytes.to_vec() }
            }
        };
        self.stack.push(value.into());
        Ok(true)
    }

    fn group(&mut self, group: Group) -> Result<bool> {
        if self.short_cut {
            let mut items = self.stack.split_off(self.stack.len() - group.values());
            self.stack.push(Tree::from(match group {
                Group::List(_) => Value::Sequence(SequenceKind::List, items),
                Group::Tuple(_) => Value::Sequence(SequenceKind::Tuple, items),
                Group::Record(width) => Value::Dict(items.drain(..width).collect(), items),
            }));
        }
        Ok(self.short_cut)
    }

    fn object(
        &mut self,
        (flavor, name): (Flavor, &[u8]),
        group: Option<Group>,
        _: &mut Budget,
    ) -> Result<bool> {
        // Decline some objects, so that the walk must take over in the middle of one.
        if !self.short_cut || flavor == Flavor::Registered {
            return Ok(false);
        }
        let name = checked(self.reader, BlobKind::Str, name)?;
        group.map(|group| self.group(group)).transpose()?;
        let state = self.stack.split_off(self.stack.len() - 1);
        self.stack.push(Value::Custom(flavor, name, state).into());
        Ok(true)
    }

    fn leaf(&mut self, column: &Column, visit: Visit, budget: &mut Budget) -> Result<()> {
        let (reader, items) = (self.reader, visit.span.items());
        let mut values = Vec::new();
        match &column.form {
            Form::None => values.extend(items.map(|_| Value::None)),
            Form::Bool(bits) => bits.load(reader, items)?.try_for_each(|bit| {
                column.truth(bit).map(|truth| values.push(Value::Bool(truth)))
            })?,
            Form::Int(ints) => {
                let ints = ints.load(reader, items)?;
                let widen =
                    |int: i64| if ints.is_u64() { int.cast_unsigned().into() } else { int.into() };
                values.extend((0..ints.count).map(|item| Value::Int(widen(ints.get(item)))));
            }
            Form::Float { at } => {
                let floats = reader.floats(*at, items)?.iter();
                values.extend(floats.map(|&bits| Value::Float(i64::from_le_bytes(bits))));
            }
            Form::Blobs(blobs) => {
                let (bytes, ranges) = blobs.load(reader, items)?;
                for range in ranges {
                    values.push(Value::Blob(
                        blobs.kind,
                        checked(reader, blobs.kind, &bytes[range?])?,
                    ));
                }
            }
            Form::Arrays(arrays) => {
                let (parsed, mut dtype) = (arrays.dtype(reader)?, Vec::new());
                parsed.describe(&mut dtype);
                arrays.try_for_each(reader, items, parsed.item_size(), |shape, range| {
                    assert_eq!(range.len(), shape.iter().product::<usize>() * parsed.item_size());
                    budget.charge(range.len())?;
                    let (shape, bytes) = (shape.to_vec(), reader.data(range)?.to_vec());
                    values.push(Value::Array {
                        style: arrays.style,
                        dtype: dtype.clone(),
                        shape,
                        bytes,
                    });
                    Ok::<_, Error>(())
                })?;
            }
            form => unreachable!("{form:?} is no leaf"),
        }
        self.keep(visit, values);
        Ok(())
    }

    fn branch(
        &mut self,
        column: &Column,
        visit: Visit,
        children: &[Visit],
        _: &mut Budget,
    ) -> Result<()> {
        let (reader, items, count) = (self.reader, visit.span.items(), visit.span.count());
        let mut parts: Vec<_> = (children.iter().rev())
            .map(|child| self.stack.split_off(self.stack.len() - child.span.count()))
            .collect();
        parts.reverse();
        let across = |parts: &[Vec<Tree>], item: usize| -> Vec<Tree> {
            parts.iter().map(|part| part[item].clone()).collect()
        };
        let trees: Result<Vec<Tree>> = match &column.form {
            Form::Coded { codes, .. } => {
                let known = children.iter().flat_map(|child| child.span.items());
                let words: HashMap<_, _> = known.zip(parts.concat()).collect();
                let codes = codes.load(reader, items)?;
                let word = |item| words.get(&codes.size(item)).cloned();
                (0..count).map(|item| word(item).ok_or(Error::damaged("no word", 0))).collect()
            }
            Form::Sequence { kind, offsets, .. } => (offsets.load(reader, items)?)
                .map(|range| Ok(Value::Sequence(*kind, parts[0][range?].to_vec()).into()))
                .collect(),
            Form::Tuple(_) => (0..count)
                .map(|item| Ok(Value::Sequence(SequenceKind::Tuple, across(&parts, item)).into()))
                .collect(),
            Form::Record(_) => {
                let (keys, values) = parts.split_at(parts.len() / 2);
                let record = |item| Value::Dict(across(keys, 0), across(values, item));
                (0..count).map(|item| Ok(record(item).into())).collect()
            }
            Form::Map { offsets, .. } => {
                let map = |at: Range<usize>| {
                    Value::Dict(parts[0][at.clone()].to_vec(), parts[1][at].to_vec())
                };
                offsets.load(reader, items)?.map(|range| Ok(map(range?).into())).collect()
            }
            Form::Mixed(mixed) if mixed.is_picked(reader, count) => Ok(parts.concat()),
            Form::Mixed(mixed) => {
                let tags = mixed.tags(reader, items)?;
                let mut variants: Vec<_> = parts.into_iter().map(Vec::into_iter).collect();
                (0..count).map(|item| Ok(variants[tags.size(item)].next().unwrap())).collect()
            }
            Form::Custom { flavor, name, .. } => {
                let name =
                    checked(reader, BlobKind::Str, reader.first_blob(*name, BlobKind::Str)?)?;
                let custom = |item| Value::Custom(*flavor, name.clone(), across(&parts, item));
                (0..count).map(|item| Ok(custom(item).into())).collect()
            }
            Form::Reference { .. } => Ok(parts.concat()),
            form => unreachable!("{form:?} is no branch"),
        };
        self.keep(visit, trees?);
        Ok(())
    }

    fn revisit(&mut self, Visit { span: target, .. }: Visit, _: &mut Budget) -> Result<()> {
        self.stack.push(self.shared[&target].clone());
        Ok(())
    }
}

/// Converts a string to UTF-8, however it is stored.
fn checked(reader: &Reader, kind: BlobKind, bytes: &[u8]) -> Result<Vec<u8>> {
    if let (BlobKind::Str, Some(wide)) = (kind, text::Wide::of(reader.header, bytes)) {
        return Ok(wide.to_utf8(usize::MAX));
    }
    if kind == BlobKind::Str && text::decode(bytes, &mut Vec::new()).is_none() {
        return Err(Error::damaged(text::INVALID, 0));
    }
    Ok(bytes.to_vec())
}
