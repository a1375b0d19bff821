//! Varints: seven bits in each byte, lowest first. The top bit is set in all but the last byte.

/// Reads a varint from the bytes that `next` gives. Returns `None` if it does not fit 64 bits.
#[inline]
pub(crate) fn read_varint<E>(mut next: impl FnMut() -> Result<u8, E>) -> Result<Option<usize>, E> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = next()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((shift < 63 || byte <= 1).then_some(value));
        }
    }
    Ok(None)
}

#[inline]
pub(crate) fn write_varint(out: &mut Vec<u8>, value: usize) {
    let (block, size) = varint(value);
    out.extend_from_slice(&block.to_le_bytes()[..size]);
}

/// Encodes a varint. Returns its bytes as a little-endian number, and how many bytes there are.
#[inline(always)]
pub(crate) fn varint(value: usize) -> (u128, usize) {
    match value {
        0..0x80 => (value as u128, 1),
        0x80..0x4000 => ((value + (value & 0x3f80) + 0x80) as u128, 2),
        0x4000..0x20_0000 => {
            ((value + (value & 0x1f_ff80) + 2 * (value & 0x1f_c000) + 0x8080) as u128, 3)
        }
        _ => long_varint(value),
    }
}

#[inline(never)]
fn long_varint(mut value: usize) -> (u128, usize) {
    let (mut block, mut size) = (0, 0);
    while value >= 0x80 {
        block |= u128::from(value as u8 | 0x80) << (8 * size);
        (value, size) = (value >> 7, size + 1);
    }
    (block | (value as u128) << (8 * size), size + 1)
}
