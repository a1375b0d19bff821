//! Presents a value inside a row as a column of one item, given the value's
//! [address](crate::layout::address).

use crate::cost::Budget;
use crate::layout::address::{Part, is_value};
use crate::{
    BlobKind, Blobs, Form, Ints, Links, MAX_TUPLE_WIDTH, Offsets, Reader, Result, Row, Scalar,
    SequenceKind, Span, Template, Token, Tokens,
};

impl<'a> Reader<'a> {
    /// [`Reader::tokens`] for a span whose column is an address.
    #[inline(never)]
    pub(crate) fn tokens_in_row(
        &self,
        span: Span,
        budget: &mut Budget,
    ) -> Result<Option<Tokens<'a>>> {
        let first = match self.column(span)?.form {
            Form::Row(row) => row.first,
            _ if is_value(span.column) => span.column,
            _ => return Ok(None),
        };
        let mut tokens = Tokens::at(self, first)?;
        tokens.advance(span.start, budget).map(|()| Some(tokens))
    }

    /// The number of items and the form of the column that `address` stands for.
    #[inline(never)]
    pub(crate) fn column_in_row(&self, address: usize) -> Result<(usize, Form)> {
        let start = Tokens::at(self, address)?;
        let (mut tokens, origin) = (start, start.end);
        let is = |part: Part| address == start.address_of(part);
        let links = |count| Links::in_row(address, count);
        let form = match tokens.token()? {
            Token::Sequence(_, count) if is(Part::Items) => {
                return Ok((count, Form::Row(Row { first: tokens.address() })));
            }
            Token::Record { template, mask } => {
                let template = Template::at(self, template, mask)?;
                if is(Part::Fields) {
                    Form::Record(links(2 * template.width))
                } else {
                    let (flavor, name) = template.flavor()?;
                    let state = start.address_of(Part::Fields);
                    Form::Custom { flavor, name: name.address(), state, extra: None }
                }
            }
            Token::Scalar(scalar) => scalar_form(scalar, tokens.position(), origin),
            Token::Sequence(SequenceKind::Tuple, count @ 1..=MAX_TUPLE_WIDTH) => {
                Form::Tuple(links(count))
            }
            Token::Sequence(kind, count) => {
                let offsets = Offsets::single(count, origin);
                Form::Sequence { kind, inner: start.address_of(Part::Items), offsets }
            }
            Token::Dict(entries) => Form::Record(links(2 * entries)),
            Token::Object(flavor) => {
                let name = tokens.address();
                tokens.name()?;
                Form::Custom { flavor, name, state: tokens.column()?, extra: None }
            }
            Token::Link(_) => Form::Row(Row { first: start.address() }),
            Token::LinkedList { column, count } => {
                let offsets = Offsets::single(count, origin);
                Form::Sequence { kind: SequenceKind::List, inner: column, offsets }
            }
        };
        Ok((1, form))
    }
}

/// `end` is the position just after the scalar.
fn scalar_form(scalar: Scalar, end: usize, origin: usize) -> Form {
    let blob =
        |kind, bytes: &[u8]| Form::Blobs(Blobs::single(kind, end - bytes.len()..end, origin));
    match scalar {
        Scalar::None => Form::None,
        Scalar::Bool(truth) => Form::Bool(Ints::single(truth.into(), origin)),
        Scalar::Int(value) => Form::Int(Ints::single(value, origin)),
        Scalar::Unsigned(_) => Form::Int(Ints::single_unsigned_at(end - 8, origin)),
        Scalar::Float(_) => Form::Float { at: end - 8 },
        Scalar::Str(bytes) => blob(BlobKind::Str, bytes),
        Scalar::Bytes(bytes) => blob(BlobKind::Bytes, bytes),
        Scalar::ByteArray(bytes) => blob(BlobKind::ByteArray, bytes),
    }
}
