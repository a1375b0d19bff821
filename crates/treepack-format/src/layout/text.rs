//! Converting between stored text and the fixed-width code points of a Python string.
//!
//! Text is stored as UTF-8 in which surrogates are allowed, or as *wide text*, which is the code
//! points themselves. Most text is long stretches of ASCII, so the encoder and the decoder both
//! copy eight characters at a time until they meet another character.

use crate::{Extensions, Header};

/// The error message for text that does not decode.
pub const INVALID: &str = "a string is not valid UTF-8";

const BLOCK: usize = 8;
const HIGH_BITS: u64 = 0x8080_8080_8080_8080;

/// The prefix of wide text whose code points take `width` bytes, 1 or 2. Neither prefix can occur
/// in UTF-8.
pub(crate) fn mark(width: u8) -> &'static [u8] {
    if width == 1 { &[0xf9] } else { &[0xfa] }
}

/// A string stored as its code points, each of `width` bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wide<'a> {
    pub width: u8,
    pub bytes: &'a [u8],
}

impl<'a> Wide<'a> {
    /// Returns `None` unless `stored` is valid wide text and `header` has that feature.
    #[inline]
    pub fn of(header: &Header, stored: &'a [u8]) -> Option<Self> {
        let (first, bytes) = stored.split_at_checked(1)?;
        let width = [1, 2].into_iter().find(|&width| first == mark(width))?;
        (header.extensions.has(Extensions::WIDE_TEXT) && bytes.len().is_multiple_of(width.into()))
            .then_some(Self { width, bytes })
    }

    /// The UTF-8 of at most the first `most` characters.
    pub fn to_utf8(self, most: usize) -> Vec<u8> {
        let (points, mut utf8) = (self.points().take(most).collect::<Vec<_>>(), Vec::new());
        encode(&points, |piece| utf8.extend_from_slice(piece));
        utf8
    }

    pub fn utf8_size(self) -> usize {
        self.points().map(|point| 1 + usize::from(extra_bytes(point.into()))).sum()
    }

    fn points(self) -> impl Iterator<Item = u16> {
        let point = |bytes: &[u8]| u16::from_le_bytes([bytes[0], *bytes.get(1).unwrap_or(&0)]);
        self.bytes.chunks(self.width.into()).map(point)
    }
}

/// The number of bytes that [`encode`] produces for `points`.
pub fn encoded_size<T: Copy + Into<u32>>(points: &[T]) -> usize {
    // Sum in 16 bits, a chunk at a time, which vectorizes better than summing in `usize`.
    let of_piece = |piece: &[T]| piece.iter().map(|&point| extra_bytes(point.into())).sum::<u16>();
    points.len() + points.chunks(4096).map(|piece| usize::from(of_piece(piece))).sum::<usize>()
}

/// How many bytes follow the first in the UTF-8 of `point`.
#[inline(always)]
fn extra_bytes(point: u32) -> u16 {
    u16::from(point >= 0x80) + u16::from(point >= 0x800) + u16::from(point >= 0x1_0000)
}

/// Encodes `points` as UTF-8, and passes the result to `out` in pieces. No point may exceed
/// `0x10FFFF`.
pub fn encode<T: Copy + Into<u32>>(points: &[T], mut out: impl FnMut(&[u8])) {
    // Index the buffer modulo 256, so that the compiler can drop the bounds checks.
    let mut buffer = [0; 256 + BLOCK];
    for piece in points.chunks(64) {
        let (mut size, (blocks, rest)) = (0, piece.as_chunks::<BLOCK>());
        for block in blocks {
            let block = block.map(Into::into);
            if block.iter().fold(0, |bits, point| bits | point) < 0x80 {
                buffer[size % 256..][..BLOCK].copy_from_slice(&block.map(|point| point as u8));
                size += BLOCK;
            } else {
                size = block.iter().fold(size, |size, &point| encode_one(point, &mut buffer, size));
            }
        }
        size = rest.iter().fold(size, |size, &point| encode_one(point.into(), &mut buffer, size));
        out(&buffer[..size]);
    }
}

/// Encodes `point` at offset `at`, which is below 256, and returns the offset after it. The code is
/// branchless, because the lengths of characters are unpredictable.
#[inline(always)]
fn encode_one(point: u32, buffer: &mut [u8; 256 + BLOCK], at: usize) -> usize {
    /// The UTF-8 marker bits and the mask of the payload bits, indexed by [`extra_bytes`].
    const FORMS: [(u32, u32); 4] =
        [(0, 0), (0x80c0, 0x3f1f), (0x80_80e0, 0x3f_3f0f), (0x8080_80f0, 0x3f3f_3f07)];
    let extra = usize::from(extra_bytes(point));
    let groups = (point >> 18)
        | ((point >> 4) & 0x3f00)
        | ((point << 10) & 0x3f_0000)
        | ((point << 24) & 0x3f00_0000);
    let (markers, bits) = FORMS[extra];
    let bytes = if extra == 0 { point } else { ((groups >> (24 - 8 * extra)) & bits) | markers };
    buffer[at % 256..][..4].copy_from_slice(&bytes.to_le_bytes());
    at + extra + 1
}

/// Splits `bytes` at character boundaries into pieces of about `size` bytes. `size` must be at
/// least 4.
pub fn pieces(mut bytes: &[u8], size: usize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let starts_character = |at: &usize| bytes.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let end = (size..size + 3).find(starts_character).unwrap_or(size + 3);
        bytes.split_off(..end.min(bytes.len())).filter(|piece| !piece.is_empty())
    })
}

/// Decodes `bytes` and appends the code points to `points`. Returns the bitwise OR of the points,
/// from which the caller gets the width of the widest, or `None` if the bytes are invalid.
pub fn decode(mut bytes: &[u8], points: &mut Vec<u32>) -> Option<u32> {
    points.reserve(bytes.len());
    let mut widest = 0;
    while !bytes.is_empty() {
        if let Some(&block) = bytes.first_chunk::<BLOCK>() {
            let ascii = ascii_prefix(block);
            // Another process may rewrite the bytes meanwhile. Masking to ASCII ensures that no
            // point is wider than `widest` says.
            points.extend_from_slice(&block.map(|byte| u32::from(byte & 0x7f)));
            points.truncate(points.len() - (BLOCK - ascii));
            bytes = &bytes[ascii..];
            if ascii == BLOCK {
                continue;
            }
        }
        loop {
            let point = decode_one(&mut bytes)?;
            widest |= point;
            points.push(point);
            if bytes.first().is_none_or(u8::is_ascii) {
                break;
            }
        }
    }
    Some(widest)
}

#[inline(always)]
fn decode_one(bytes: &mut &[u8]) -> Option<u32> {
    // The fast path for three-byte characters, which Chinese, Japanese and Korean text is made of.
    if let &[first @ 0xe1..0xf0, second @ 0x80..0xc0, third @ 0x80..0xc0, ref rest @ ..] = *bytes {
        *bytes = rest;
        return Some(
            (u32::from(first & 0x0f) << 12)
                | (u32::from(second & 0x3f) << 6)
                | u32::from(third & 0x3f),
        );
    }
    let first = u32::from(*bytes.split_off_first()?);
    let mut extend = |point: u32| {
        let byte = u32::from(*bytes.split_off_first()?);
        (byte & 0xc0 == 0x80).then_some((point << 6) | (byte & 0x3f))
    };
    match first {
        0..0x80 => Some(first),
        0xc2..0xe0 => extend(first & 0x1f),
        0xe0..0xf0 => extend(first & 0x0f).and_then(&mut extend).filter(|&point| point >= 0x800),
        0xf0..0xf5 => (extend(first & 0x07).and_then(&mut extend).and_then(&mut extend))
            .filter(|point| (0x1_0000..=0x10_ffff).contains(point)),
        _ => None,
    }
}

/// The number of ASCII bytes at the start of `block`.
#[inline]
fn ascii_prefix(block: [u8; BLOCK]) -> usize {
    (u64::from_le_bytes(block) & HIGH_BITS).trailing_zeros() as usize / 8
}

/// Whether `stored` starts as wide text does. No UTF-8 starts that way.
#[inline]
pub fn may_be_wide(stored: &[u8]) -> bool {
    stored.starts_with(mark(1)) || stored.starts_with(mark(2))
}
