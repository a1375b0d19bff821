//! UTF-8 in which surrogates are allowed, to and from the fixed-width code points of a Python string.
//!
//! Text is mostly runs of ASCII, so both directions move a block at a time until it holds anything
//! else.

/// What is wrong with a frame whose text does not decode.
pub const INVALID: &str = "a string is not valid UTF-8";

const BLOCK: usize = 8;
const HIGH_BITS: u64 = 0x8080_8080_8080_8080;

/// Appends `points`, none of which is above `0x10FFFF`, to `out`.
pub fn encode<T: Copy + Into<u32>>(points: &[T], out: &mut Vec<u8>) {
    // In pieces, so that room for the worst case is never much more than is used.
    for mut rest in points.chunks(4096) {
        out.reserve(rest.len() * 4 + BLOCK);
        while !rest.is_empty() {
            if let Some(block) = rest.first_chunk::<BLOCK>() {
                let clamped = block.map(|point| point.into().min(0xff) as u8);
                let ascii = ascii_prefix(clamped);
                out.extend_from_slice(&clamped);
                out.truncate(out.len() - (BLOCK - ascii));
                rest = &rest[ascii..];
                if ascii == BLOCK {
                    continue;
                }
            }
            encode_one(rest[0].into(), out);
            rest = &rest[1..];
        }
    }
}

#[inline]
fn encode_one(point: u32, out: &mut Vec<u8>) {
    let tail = |shift: u32| 0x80 | ((point >> shift) & 0x3f) as u8;
    match point {
        0..0x80 => out.push(point as u8),
        0x80..0x800 => out.extend_from_slice(&[0xc0 | (point >> 6) as u8, tail(0)]),
        0x800..0x1_0000 => out.extend_from_slice(&[0xe0 | (point >> 12) as u8, tail(6), tail(0)]),
        _ => out.extend_from_slice(&[0xf0 | (point >> 18) as u8, tail(12), tail(6), tail(0)]),
    }
}

/// Replaces `points` with those of `bytes`. Returns them all or-ed together, which tells how wide
/// the widest is, or `None` if the bytes are not valid.
pub fn decode(mut bytes: &[u8], points: &mut Vec<u32>) -> Option<u32> {
    points.clear();
    points.reserve(bytes.len());
    let mut widest = 0;
    while !bytes.is_empty() {
        if let Some(&block) = bytes.first_chunk::<BLOCK>() {
            let ascii = ascii_prefix(block);
            // The mask keeps the result true to `widest` even if the bytes change meanwhile.
            points.extend_from_slice(&block.map(|byte| u32::from(byte & 0x7f)));
            points.truncate(points.len() - (BLOCK - ascii));
            bytes = &bytes[ascii..];
            if ascii == BLOCK {
                continue;
            }
        }
        let point = decode_one(&mut bytes)?;
        widest |= point;
        points.push(point);
    }
    Some(widest)
}

#[inline]
fn decode_one(bytes: &mut &[u8]) -> Option<u32> {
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

#[inline]
fn ascii_prefix(block: [u8; BLOCK]) -> usize {
    (u64::from_le_bytes(block) & HIGH_BITS).trailing_zeros() as usize / 8
}
