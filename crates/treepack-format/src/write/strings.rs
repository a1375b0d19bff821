//! Deduplicating a column of strings or bytes by dictionary encoding.
//!
//! The format calls the result a *coded* column: each distinct string is stored once, as a *word*,
//! and each item is the index of its word, its *code*.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::grow::{Grow, NoMemory, no_memory};
use crate::{BlobKind, ShortString};

/// Strings of this many bytes and more are always searched for repeats: even one saves enough.
pub const LONG_STRING: usize = 256;
/// A column with fewer items is searched only if it has a long string.
const MIN_SEARCHED: usize = 16;
/// A column with more items is sampled first, to see whether a full search is worthwhile.
const MAX_UNSAMPLED: usize = 64;
/// Coded bytes set a feature bit that older readers refuse, so they must save this many bytes.
const MIN_SAVED_BY_BYTES: usize = 1024;
/// How many items are processed between two calls of [`Strings::progress`].
const CHUNK: usize = 2048;
const RECENT_SLOTS: usize = 16;

/// A column of strings in the caller's own representation.
pub trait Strings {
    type Error: From<NoMemory>;

    /// The indices of the column's items.
    fn indices(&self) -> Range<usize>;

    /// An item's bytes and the width of its characters. Two items are equal if both are. `None`
    /// abandons the search.
    fn get(&self, index: usize) -> Option<(&[u8], u8)>;

    /// A hash of the whole item, if the caller has a cheaper way to get one than reading the item.
    fn cached_hash(&self, _index: usize) -> Option<u64> {
        None
    }

    /// Called before each item is read in order, so that later items can be prefetched.
    fn prefetch_after(&self, _index: usize) {}

    /// Reports work in units of about one item. An error stops the search.
    fn progress(&self, _work: usize) -> Result<(), Self::Error> {
        Ok(())
    }
}

impl Strings for [&[u8]] {
    type Error = NoMemory;

    fn indices(&self) -> Range<usize> {
        0..self.len()
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Option<(&[u8], u8)> {
        Some((self[index], 1))
    }
}

/// A distinct string.
#[derive(Debug)]
pub struct Word {
    hash: u64,
    /// The string itself if it is short, which makes comparing it cheap.
    short: Option<ShortString>,
    /// The index of the first item that has this string.
    pub index: usize,
}

/// If a coded column is the better way to store `strings`, returns its words, and pushes the code
/// of each item onto `codes`. Otherwise returns `None`, and leaves `codes` as it was.
#[inline]
pub fn deduplicate<S: Strings + ?Sized>(
    strings: &S,
    kind: BlobKind,
    codes: &mut Vec<usize>,
) -> Result<Option<Vec<Word>>, S::Error> {
    if !matches!(kind, BlobKind::Str | BlobKind::Bytes) {
        return Ok(None);
    }
    let Some(expected) = estimate_cardinality(strings)? else { return Ok(None) };
    let start = codes.len();
    let words = assign_codes(strings, kind, expected, codes)?;
    if words.is_none() {
        codes.truncate(start);
    }
    Ok(words)
}

/// Pushes the code of every item. Returns the words if they save enough.
fn assign_codes<S: Strings + ?Sized>(
    strings: &S,
    kind: BlobKind,
    expected: usize,
    codes: &mut Vec<usize>,
) -> Result<Option<Vec<Word>>, S::Error> {
    let count = strings.indices().len();
    let (mut dictionary, mut saved) = (Dictionary::new(strings, expected)?, 0);
    codes.checked_reserve(count)?;
    for chunk in chunks(strings.indices()) {
        strings.progress(chunk.len())?;
        for index in chunk {
            strings.prefetch_after(index);
            let Some((bytes, width)) = strings.get(index) else { return Ok(None) };
            let known = dictionary.words.len();
            let code = dictionary.code(index, bytes, width)?;
            saved += if code < known { bytes.len() } else { 0 };
            codes.push(code);
            if bytes.len() >= 4096 {
                strings.progress(bytes.len() / 4096)?;
            }
        }
    }
    let distinct = dictionary.words.len();
    let code_width = match distinct {
        ..=0x100 => 1,
        0x101..=0x1_0000 => 2,
        _ => 4,
    };
    let is_worthwhile = if kind == BlobKind::Str {
        // With a quarter of repeats, unpacking is faster even if no bytes are saved, because each
        // word becomes one Python object.
        (count >= MIN_SEARCHED && distinct < count - count / 4) || saved > count * code_width + 8
    } else {
        saved > count * code_width + MIN_SAVED_BY_BYTES
    };
    Ok(is_worthwhile.then_some(dictionary.words))
}

/// Estimates the number of distinct strings. Returns `None` if repeats are too rare to search for.
fn estimate_cardinality<S: Strings + ?Sized>(strings: &S) -> Result<Option<usize>, S::Error> {
    let (first, count) = (strings.indices().start, strings.indices().len());
    if count < 2 || count > u32::MAX as usize {
        return Ok(None);
    }
    if (MIN_SEARCHED..=MAX_UNSAMPLED).contains(&count) {
        return Ok(Some(count));
    }
    if count > MAX_UNSAMPLED {
        // Count collisions in a random sample, as in the birthday problem. If a quarter of the
        // items are repeats, a sample of this size is expected to have nine collisions.
        let draws = 6 * count.isqrt();
        let (mut dictionary, mut collisions) = (Dictionary::new(strings, draws)?, 0);
        for draw in 1..=draws {
            let index = first + sample_index(draw, count);
            let Some((bytes, width)) = strings.get(index) else { return Ok(None) };
            let code = dictionary.code(index, bytes, width)?;
            collisions += usize::from(dictionary.words[code].index != index);
            if collisions == 16 || (draw == draws && collisions > 1) {
                return Ok(Some((draw * draw / collisions).clamp(draws, count)));
            }
        }
    }
    let is_long = |index| strings.get(index).is_some_and(|(bytes, _)| bytes.len() >= LONG_STRING);
    for mut chunk in chunks(strings.indices()) {
        strings.progress(chunk.len())?;
        if chunk.any(is_long) {
            return Ok(Some(count));
        }
    }
    Ok(None)
}

/// A pseudorandom index below `count`. It has no seed, so the same tree always gives the same bytes.
fn sample_index(draw: usize, count: usize) -> usize {
    let mixed = (draw as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (((mixed >> 32) * count as u64) >> 32) as usize
}

#[inline]
fn chunks(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (start..end).step_by(CHUNK).map(move |start| start..end.min(start + CHUNK))
}

/// The distinct strings seen so far.
struct Dictionary<'s, S: ?Sized> {
    strings: &'s S,
    hasher: RandomState,
    /// Indices into `words`.
    table: HashTable<u32>,
    words: Vec<Word>,
    /// At first only three samples of a long string are hashed. This is set once too many
    /// different strings have had the same samples.
    hashes_whole_strings: bool,
    /// How often two different strings have had the same hash.
    collisions: usize,
    /// A cache of the address, size and code of recent strings. A repeat is often the very same
    /// memory, and then needs no hashing.
    recent: [(usize, usize, usize); RECENT_SLOTS],
}

impl<'s, S: Strings + ?Sized> Dictionary<'s, S> {
    fn new(strings: &'s S, capacity: usize) -> Result<Self, NoMemory> {
        let mut dictionary = Self {
            strings,
            hasher: RandomState::default(),
            table: HashTable::new(),
            words: Vec::new(),
            hashes_whole_strings: false,
            collisions: 0,
            recent: [(0, 0, 0); RECENT_SLOTS],
        };
        dictionary.reserve(capacity)?;
        dictionary.words.checked_reserve(capacity)?;
        Ok(dictionary)
    }

    /// The code of the item at `index`, whose string becomes a word if it is new.
    #[inline(always)]
    fn code(&mut self, index: usize, bytes: &[u8], width: u8) -> Result<usize, NoMemory> {
        let Some(short) = ShortString::of(bytes, width) else {
            let (address, size) = (bytes.as_ptr().addr(), bytes.len());
            let slot = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_SLOTS.ilog2());
            if (self.recent[slot].0, self.recent[slot].1) != (address, size) {
                self.recent[slot] = (address, size, self.code_of_longer(index, bytes, width)?);
            }
            return Ok(self.recent[slot].2);
        };
        let hash = short.hash(&self.hasher);
        match self.table.find(hash, |&code| self.words[code as usize].short == Some(short)) {
            Some(&code) => Ok(code as usize),
            None => self.insert(Word { hash, short: Some(short), index }),
        }
    }

    /// [`Dictionary::code`] for a string that is too long to be a [`ShortString`].
    #[inline(never)]
    fn code_of_longer(&mut self, index: usize, bytes: &[u8], width: u8) -> Result<usize, NoMemory> {
        if self.collisions > 8 + self.words.len() / 2 && !self.hashes_whole_strings {
            self.rehash_whole_strings();
        }
        let hash = self.hash_of_longer(index, bytes);
        // Comparing addresses first makes a repeat of the same object cheap, however long it is.
        let equals = |(other, other_width): (&[u8], u8)| {
            other_width == width && (std::ptr::eq(other, bytes) || other == bytes)
        };
        let is_match = |&code: &u32| {
            let word = &self.words[code as usize];
            word.hash == hash && {
                let is_equal = self.strings.get(word.index).is_some_and(equals);
                self.collisions += usize::from(!is_equal);
                is_equal
            }
        };
        match self.table.find(hash, is_match) {
            Some(&code) => Ok(code as usize),
            None => self.insert(Word { hash, short: None, index }),
        }
    }

    #[inline(always)]
    fn insert(&mut self, word: Word) -> Result<usize, NoMemory> {
        let (code, hash) = (self.words.len(), word.hash);
        if code == self.table.capacity() {
            // Grow fourfold, because moving a word to a new table costs as much as a lookup.
            self.reserve(3 * code + 1)?;
        }
        self.words.add(word)?;
        self.table.insert_unique(hash, code as u32, |&code| self.words[code as usize].hash);
        Ok(code)
    }

    #[inline(never)]
    fn reserve(&mut self, additional: usize) -> Result<(), NoMemory> {
        let hash = |&code: &u32| self.words[code as usize].hash;
        self.table.try_reserve(additional, hash).map_err(no_memory)
    }

    fn hash_of_longer(&self, index: usize, bytes: &[u8]) -> u64 {
        let size = bytes.len();
        if size < LONG_STRING {
            self.hasher.hash_one(bytes)
        } else if self.hashes_whole_strings {
            self.strings.cached_hash(index).unwrap_or_else(|| self.hasher.hash_one(bytes))
        } else {
            let samples = [0, size / 2 - 32, size - 64].map(|start| &bytes[start..start + 64]);
            self.hasher.hash_one((size, samples))
        }
    }

    #[cold]
    fn rehash_whole_strings(&mut self) {
        self.hashes_whole_strings = true;
        self.table.clear();
        for code in 0..self.words.len() {
            let Word { index, short, .. } = self.words[code];
            if let (None, Some((bytes, _))) = (short, self.strings.get(index)) {
                self.words[code].hash = self.hash_of_longer(index, bytes);
            }
            let hash = |&code: &u32| self.words[code as usize].hash;
            self.table.insert_unique(hash(&(code as u32)), code as u32, hash);
        }
    }
}
