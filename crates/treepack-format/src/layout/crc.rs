//! The CRC-32 of a header. A general routine would take a tiny message a tenth of its time.
//!
//! A CRC is linear: each byte adds a term that depends only on its value and its place. Most
//! bytes of a header are zero, and add nothing.

pub const COVERED: usize = 44;

/// By place and by value.
static TERMS: [[u32; 256]; COVERED] = {
    let (mut terms, mut value) = ([[0; 256]; COVERED], 0);
    while value < 256 {
        let (mut term, mut place) = (value as u32, COVERED);
        while place > 0 {
            (term, place) = (advance(term, 1), place - 1);
            terms[place][value] = term;
        }
        value += 1;
    }
    terms
};
/// Of a header that is all zeros.
const OF_ZEROS: u32 = !advance(!0, COVERED);

/// The register after that many zero bytes.
const fn advance(mut register: u32, bytes: usize) -> u32 {
    let mut bits = 8 * bytes;
    while bits > 0 {
        register = (register >> 1) ^ ((register & 1) * 0xedb8_8320);
        bits -= 1;
    }
    register
}

/// Of the first [`COVERED`] bytes. It is quickest if they start with `usual`.
#[inline(always)]
pub fn of_header(header: &[u8; COVERED + 4], usual: [u8; 8]) -> u32 {
    let mut crc = OF_ZEROS;
    if header[..8] == usual {
        crc = (0..8).fold(crc, |crc, place| crc ^ TERMS[place][usize::from(usual[place])]);
    } else {
        crc ^= terms(&header[..8], 0);
    }
    for place in [8, 16, 24, 32] {
        crc ^= TERMS[place][usize::from(header[place])]
            ^ TERMS[place + 1][usize::from(header[place + 1])];
        if header[place + 2..place + 8] != [0; 6] {
            crc ^= terms(&header[place + 2..place + 8], place + 2);
        }
    }
    if header[40..COVERED] == [0; 4] { crc } else { crc ^ terms(&header[40..COVERED], 40) }
}

#[inline(never)]
fn terms(bytes: &[u8], place: usize) -> u32 {
    bytes.iter().zip(&TERMS[place..]).fold(0, |sum, (&byte, terms)| sum ^ terms[usize::from(byte)])
}

#[test]
fn every_byte_counts_as_in_zlib() {
    let mut header = [0; COVERED + 4];
    for place in 0..header.len() {
        for value in (1..=u8::MAX).chain([place as u8 % 3 * 100]) {
            header[place] = value;
            assert_eq!(
                of_header(&header, [0, 100, 200, 0, 100, 200, 0, 100]),
                crc32fast::hash(&header[..COVERED])
            );
        }
    }
}
