//! Sorting the tagged values of rows, which is how a dataset's writer packs each sample.

use super::{Sorter, Via};
use crate::cost::{Budget, SLOT};
use crate::gather::classes::{Signature, SourceSpan};
use crate::gather::keys::spans_in_row;
use crate::grow::Grow;
use crate::{
    BlobKind, MAX_TUPLE_WIDTH, Reader, Result, Scalar, SequenceKind, Span, Template, Token, Tokens,
};

/// A dict in a row is gathered as a map if it has more keys than this. Such keys are usually data
/// and not field names, and would give each dict a class of its own.
const MAX_RECORD_KEYS: usize = 32;

impl<'a> Sorter<'_, 'a> {
    /// Adds consecutive values of a row. The column of `span` is the address of item 0.
    #[inline(always)]
    pub(super) fn add_tagged(&mut self, reader: &Reader<'a>, span: Span) -> Result<()> {
        let mut tokens = Tokens::at(reader, span.column)?;
        tokens.advance(span.start, &mut self.budget)?;
        for left in (0..span.count()).rev() {
            self.budget.charge(SLOT)?;
            let start = tokens;
            match tokens.token()? {
                Token::Scalar(scalar) => self.add_scalar(scalar)?,
                Token::Link(column) => {
                    if left > 0 {
                        self.pending.add((Span::new(tokens.address(), 0..left), Via::Link))?;
                    }
                    return Ok(self.pending.add((Span::item(column, 0), Via::Link))?);
                }
                _ => tokens = self.add_tagged_container(reader, start, left > 0)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn add_scalar(&mut self, scalar: Scalar<'a>) -> Result<()> {
        Ok(match scalar {
            Scalar::None => return self.class(Signature::None, 1, 0).map(drop),
            Scalar::Bool(truth) => self.class(Signature::Bool, 1, 0)?.numbers.add(truth.into()),
            Scalar::Int(int) | Scalar::Unsigned(int @ 0..) => {
                self.class(Signature::Int, 1, 0)?.numbers.add(int)
            }
            Scalar::Unsigned(bits) => self.class(Signature::Unsigned, 1, 0)?.numbers.add(bits),
            Scalar::Float(bits) => {
                self.class(Signature::Float, 1, 0)?.numbers.add(i64::from_le_bytes(bits))
            }
            Scalar::Str(text) => {
                self.class(Signature::Blob(BlobKind::Str), 1, 0)?.strings.add(text)
            }
            Scalar::Bytes(bytes) => {
                self.class(Signature::Blob(BlobKind::Bytes), 1, 0)?.strings.add(bytes)
            }
            Scalar::ByteArray(bytes) => {
                self.class(Signature::Blob(BlobKind::ByteArray), 1, 0)?.strings.add(bytes)
            }
        }?)
    }

    /// Adds the container or object at `start`. With `has_next`, returns a cursor on the next value.
    #[inline(never)]
    fn add_tagged_container(
        &mut self,
        reader: &Reader<'a>,
        start: Tokens<'a>,
        has_next: bool,
    ) -> Result<Tokens<'a>> {
        let (source, mut tokens) = (self.source, start);
        // The number of the container's own values that `tokens` has yet to move past.
        let unread = match tokens.token()? {
            Token::Sequence(SequenceKind::Tuple, width @ 1..=MAX_TUPLE_WIDTH) => {
                let budget = &mut self.budget;
                for spans in
                    &mut self.classes.extend(Signature::Tuple(width), (1, width), budget)?.children
                {
                    spans.add(SourceSpan { source, span: tokens.next_item(budget)? })?;
                }
                0
            }
            Token::Sequence(kind, count) => {
                let class = self.class(Signature::Sequence(kind), 1, 1)?;
                class.add_length(count)?;
                class.add_child(0, source, Span::new(tokens.address(), 0..count))?;
                count
            }
            Token::LinkedList { column, count } => {
                let class = self.class(Signature::Sequence(SequenceKind::List), 1, 1)?;
                class.add_length(count)?;
                class.add_child(0, source, Span::new(column, 0..count))?;
                0
            }
            Token::Dict(count) if count > MAX_RECORD_KEYS && self.rows.is_none() => {
                let keys = Span::new(tokens.address(), 0..count);
                tokens.keys(count)?;
                let class = self.class(Signature::Map, 1, 2)?;
                class.add_length(count)?;
                class.add_child(0, source, keys)?;
                class.add_child(1, source, Span::new(tokens.address(), 0..count))?;
                count
            }
            Token::Dict(width) => {
                let (fields, budget) = self.tagged_record(&mut tokens, width)?;
                for spans in fields {
                    spans.add(SourceSpan { source, span: tokens.next_item(budget)? })?;
                }
                0
            }
            Token::Object(flavor) => {
                let name = tokens.address();
                let signature = Signature::Custom(flavor, tokens.name()?);
                self.add_objects(signature, name, Span::item(tokens.address(), 0), None)?;
                1
            }
            Token::Record { template, mask } => {
                let (flavor, mut name) = Template::at(reader, template, mask)?.flavor()?;
                let (address, state) = (name.address(), Span::item(start.fields_address(), 0));
                self.add_objects(Signature::Custom(flavor, name.name()?), address, state, None)?;
                mask.count_ones() as usize
            }
            Token::Scalar(_) | Token::Link(_) => return Err(start.changed()),
        };
        if has_next {
            tokens.advance(unread, &mut self.budget)?;
        }
        Ok(tokens)
    }

    /// Adds the state of the record at `address`: a dict of all its fields, defaults included.
    #[inline(never)]
    pub(super) fn add_tagged_fields(&mut self, reader: &Reader<'a>, address: usize) -> Result<()> {
        let (source, mut own) = (self.source, Tokens::at(reader, address)?);
        let Token::Record { template, mut mask } = own.token()? else { return Err(own.changed()) };
        let template = Template::at(reader, template, mask)?;
        let mut defaults = template.field_names()?;
        let (fields, budget) = self.tagged_record(&mut defaults, template.width)?;
        for spans in fields {
            let mut span = Span::item(defaults.address(), 0);
            // A default is one token.
            defaults.token()?;
            if mask & 1 != 0 {
                span = own.next_item(budget)?;
            }
            mask >>= 1;
            spans.add(SourceSpan { source, span })?;
        }
        Ok(())
    }

    /// Counts a dict whose `width` keys are at `tokens`, and moves past the keys. Returns the
    /// columns to append the dict's values to.
    #[inline(always)]
    fn tagged_record(
        &mut self,
        tokens: &mut Tokens<'a>,
        width: usize,
    ) -> Result<(&mut [Vec<SourceSpan>], &mut Budget)> {
        let (keys, budget) = (*tokens, &mut self.budget);
        let number = self.key_sets.of_row(self.source, tokens, width, budget)?;
        let class = self.classes.extend(Signature::Record(number), (1, width), budget)?;
        if class.names.len() != width {
            class.names = spans_in_row(self.source, keys, width)?;
        }
        Ok((&mut class.children, budget))
    }
}
