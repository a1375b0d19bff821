//! A string of up to 24 bytes as three 64-bit words, which compare and hash without a loop.

use std::hash::{BuildHasher, Hasher};

#[derive(Debug, Clone, Copy)]
pub struct ShortString {
    /// Overlapping reads that cover every byte.
    words: [u64; 3],
    size: u8,
    /// The bytes per character.
    width: u8,
}

impl PartialEq for ShortString {
    /// The derived comparison uses vector loads, which stall on words that were just stored.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let difference = |index: usize| self.words[index] ^ other.words[index];
        difference(0) | difference(1) | difference(2) == 0
            && (self.size, self.width) == (other.size, other.width)
    }
}

impl ShortString {
    /// `None` if there are more than 24 bytes.
    #[inline(always)]
    pub fn of(bytes: &[u8], width: u8) -> Option<Self> {
        let size = bytes.len();
        let word =
            |at: usize| bytes[at..].first_chunk().map_or(0, |&word| u64::from_le_bytes(word));
        let half = |at: usize| {
            bytes[at..].first_chunk().map_or(0, |&half| u32::from_le_bytes(half).into())
        };
        let words = match size {
            8..=24 => [word(0), word((size - 8) / 2), word(size - 8)],
            4..8 => [half(0), 0, half(size - 4)],
            1..4 => [bytes[0], bytes[size / 2], bytes[size - 1]].map(u64::from),
            0 => [0; 3],
            _ => return None,
        };
        Some(Self { words, size: size as u8, width })
    }

    /// The string's slot in a cache. The hash is unseeded, since a collision only costs a miss.
    #[inline(always)]
    pub fn slot(self, slots: usize) -> usize {
        let [first, middle, last] = self.words;
        let mixed =
            (first ^ middle.rotate_left(21) ^ last.rotate_left(43)).wrapping_add(self.size.into());
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - slots.ilog2())) as usize
    }

    #[inline]
    pub fn hash(self, state: &impl BuildHasher) -> u64 {
        let ([first, middle, last], mut hasher) = (self.words, state.build_hasher());
        hasher.write_u64(first);
        hasher.write_u64(last);
        hasher.write_u64(middle);
        hasher.write_u8(self.size);
        hasher.finish()
    }
}
