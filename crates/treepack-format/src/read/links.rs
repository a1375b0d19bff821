//! The children of a column, which are found by stored links, or by skipping values in a row.

use std::ops::Range;

use crate::cost::Budget;
use crate::grow::NoMemory;
use crate::layout::address;
use crate::read::reader::Cursor;
use crate::{Reader, Result, Span, Template, Token, Tokens};

impl Cursor {
    /// Locates the `count` links that end a column.
    #[inline(always)]
    pub fn links(self, reader: &Reader, count: usize) -> Result<Links> {
        // Each link takes at least a byte. Checking that bounds what a caller allocates for the
        // links.
        { self }.skip(reader, count, 1)?;
        Ok(Links { cursor: self, count })
    }
}

/// Links that have not been read yet. A link is the distance back to an earlier column.
#[derive(Debug, Clone, Copy)]
pub struct Links {
    pub(crate) cursor: Cursor,
    pub count: usize,
}

impl Links {
    /// The `count` children of the tuple, dict or record at `address` in a row.
    pub(crate) fn in_row(address: usize, count: usize) -> Self {
        Self { cursor: Cursor { origin: address, at: address }, count }
    }

    /// Calls `each` with the index and the position of each of the first `count` linked columns.
    #[inline(always)]
    pub fn for_each(
        &self,
        reader: &Reader,
        count: usize,
        budget: &mut Budget,
        mut each: impl FnMut(usize, usize, &mut Budget) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = self.cursor;
        if !address::is_address(cursor.origin) {
            return (0..count).try_for_each(|index| each(index, cursor.link(reader)?, budget));
        }
        let mut links = RowLinks::new(reader, cursor.origin)?;
        (0..count).try_for_each(|index| each(index, links.next_column()?, budget))?;
        budget.charge(links.skipped)
    }

    /// The positions of the linked columns. The links must be stored ones, and not those of a row.
    #[inline(always)]
    pub(crate) fn stored<'r>(
        &self,
        reader: &'r Reader,
    ) -> impl Iterator<Item = Result<usize>> + 'r {
        let mut cursor = self.cursor;
        (0..self.count).map(
            #[inline(always)]
            move |_| cursor.link(reader),
        )
    }
}

/// Values that are stored one after another: the items of a row column, or of a sequence in one.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// The address of the first value.
    pub(crate) first: usize,
}

impl Row {
    /// Calls `each` with a span for each of `items`, in order.
    pub fn pick(
        self,
        reader: &Reader,
        items: Range<usize>,
        budget: &mut Budget,
        mut each: impl FnMut(Span) -> Result<(), NoMemory>,
    ) -> Result<()> {
        let mut tokens = Tokens::at(reader, self.first)?;
        tokens.advance(items.start, budget)?;
        let mut values = RowLinks::of(tokens);
        for _ in items {
            each(Span::item(values.next_column()?, 0))?;
        }
        budget.charge(values.skipped)
    }
}

/// Gives the columns of the children of a tuple, a dict or a record in a row, as stored links do.
struct RowLinks<'a> {
    own: Tokens<'a>,
    /// Whether `own` is still on the value that was given last.
    is_behind: bool,
    /// For a record: its template's field names and then defaults.
    template: Option<Tokens<'a>>,
    /// One bit for each child that is left, which is set if the child is in `own`.
    own_children: u128,
    skipped: usize,
}

impl<'a> RowLinks<'a> {
    fn of(own: Tokens<'a>) -> Self {
        Self { own, is_behind: false, template: None, own_children: 0, skipped: 0 }
    }

    /// For the container at `address`.
    fn new(reader: &Reader<'a>, address: usize) -> Result<Self> {
        let mut own = Tokens::at(reader, address)?;
        let Token::Record { template, mask } = own.token()? else { return Ok(Self::of(own)) };
        let template = Template::at(reader, template, mask)?;
        let own_children = u128::from(mask) << template.width;
        Ok(Self { template: Some(template.field_names()?), own_children, ..Self::of(own) })
    }

    #[inline]
    fn next_column(&mut self) -> Result<usize> {
        if let Some(template) = &mut self.template {
            let (address, is_own) = (template.address(), self.own_children & 1 != 0);
            // A field name or a default is one token.
            template.token()?;
            self.own_children >>= 1;
            if !is_own {
                return Ok(address);
            }
        }
        if std::mem::replace(&mut self.is_behind, true) {
            self.skipped += self.own.skip(1)?;
        }
        self.own.column()
    }
}
