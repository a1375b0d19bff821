//! A whole frame in memory, for Rust programs.

use std::borrow::Cow;

use crate::cost::{Budget, default_limit};
use crate::{Bookmarks, Header, Reader, Result, Value, blocks, grow};

/// A frame whose checksum matches, and whose blocks are inflated.
pub struct Frame<'a> {
    pub header: Header,
    /// As it would be stored without compression.
    plain: Cow<'a, [u8]>,
    bookmarks: Bookmarks,
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `bytes`, such as those of a file. `max_size` bounds what it may
    /// inflate to.
    pub fn split_off(bytes: &mut &'a [u8], max_size: Option<usize>) -> Result<Self> {
        let header = Header::parse(bytes)?;
        let (frame, rest) = bytes.split_at(header.length);
        if header.checksum {
            header.check_trailer(frame, crc32fast::hash(&frame[header.body()]))?;
        }
        let mut plain = Cow::Borrowed(frame);
        if let Some(codec) = header.codec {
            let blocks = blocks::read_index(&header, frame)?;
            let limit = max_size.unwrap_or_else(|| default_limit(header.length));
            Budget::new(limit).charge(blocks::inflated_size(&blocks))?;
            plain = grow::filled(0, header.stored_data().end)?.into();
            for block in blocks {
                block.inflate(
                    codec,
                    frame,
                    &mut plain.to_mut()[header.legend_size..][block.image.clone()],
                )?;
            }
        }
        *bytes = rest;
        Ok(Self { header, plain, bookmarks: Bookmarks::default() })
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader::plain(&self.header, &self.plain).with_bookmarks(Some(&self.bookmarks))
    }

    /// The tree.
    pub fn root(&self) -> Result<Value<'_>> {
        Value::at(self.reader(), self.reader().root())
    }
}
