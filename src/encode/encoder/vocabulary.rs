//! Finding the repeats in a column of strings or bytes, whatever their number and order.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use treepack_format::BlobKind;
use treepack_format::grow::Grow;

use super::Encoder;
use crate::encode::forms::LONG_STRING;
use crate::encode::job::Job;
use crate::errors::{Result, out_of_memory};
use crate::raw::{self, Object, Text};
use crate::short::Short;

/// Fewer short strings are not searched for repeats.
const CODED_FROM: usize = 16;
/// Coded bytes need a newer reader, so they must save this much.
const SAVED_BY_BYTES: usize = 1024;

/// A distinct string, and where on the stack it is first found.
pub struct Word {
    hash: u64,
    short: Option<Short>,
    pub index: usize,
}

struct Vocabulary<'a, 'py> {
    items: &'a [Object<'py>],
    state: RandomState,
    table: HashTable<u32>,
    words: Vec<Word>,
    /// Long strings are told apart by a few of their bytes, until that has failed a few times.
    reads_all: bool,
    near_misses: usize,
}

impl Encoder<'_, '_> {
    /// If coding the strings pays: pushes the code of each on `sizes`, and returns the distinct ones.
    pub fn vocabulary(&mut self, job: Job, kind: BlobKind) -> Result<Option<Vec<Word>>> {
        let count = job.count();
        let Some(expected) = self.expected_words(job)? else { return Ok(None) };
        let (mut known, mut saved) = (Vocabulary::new(&self.items, expected)?, 0);
        self.sizes.checked_reserve(count)?;
        for part in self.frame.interrupts.chunks(job.items()) {
            for index in part? {
                raw::prefetch(&self.items, index + raw::AHEAD);
                let Some(text) = Text::stored(&self.items[index]) else { return Ok(None) };
                let before = known.words.len();
                let code = known.code(index, text)?;
                saved += if code < before { text.bytes.len() } else { 0 };
                self.sizes.push(code);
                if text.bytes.len() >= 4096 {
                    self.frame.interrupts.check(text.bytes.len() / 4096)?;
                }
            }
        }
        let distinct = known.words.len();
        let codes = count
            * if distinct <= 1 << 8 {
                1
            } else if distinct <= 1 << 16 {
                2
            } else {
                4
            };
        let pays = match kind {
            // A string that is built once also unpacks sooner.
            BlobKind::Str => {
                (count >= CODED_FROM && distinct < count - count / 4) || saved > codes + 8
            }
            _ => saved > codes + SAVED_BY_BYTES,
        };
        Ok(pays.then_some(known.words))
    }

    /// A guess at the number of distinct strings, unless so few repeat that looking is a waste.
    fn expected_words(&self, job: Job) -> Result<Option<usize>> {
        let count = job.count();
        if count < 2 || count > u32::MAX as usize {
            return Ok(None);
        }
        if (CODED_FROM..=64).contains(&count) {
            return Ok(Some(count));
        }
        if count > 64 {
            // As with birthdays: if a quarter are repeats, nine of these are expected to meet.
            let draws = 6 * count.isqrt();
            let (mut known, mut repeats) = (Vocabulary::new(&self.items, draws)?, 0);
            for draw in 1..=draws {
                let index = job.start + scatter(draw, count);
                let Some(text) = Text::stored(&self.items[index]) else { return Ok(None) };
                let code = known.code(index, text)?;
                repeats += usize::from(known.words[code].index != index);
                if repeats == 16 || (draw == draws && repeats > 1) {
                    return Ok(Some((draw * draw / repeats).clamp(draws, count)));
                }
            }
        }
        let is_long = |item| Text::stored(item).is_some_and(|text| text.bytes.len() >= LONG_STRING);
        for part in self.frame.interrupts.chunks(job.items()) {
            if self.items[part?].iter().any(is_long) {
                return Ok(Some(count));
            }
        }
        Ok(None)
    }
}

/// The same index below `count` in every process, with no pattern that a column could share.
fn scatter(draw: usize, count: usize) -> usize {
    let mixed = (draw as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (((mixed >> 32) * count as u64) >> 32) as usize
}

impl<'a, 'py> Vocabulary<'a, 'py> {
    fn new(items: &'a [Object<'py>], expected: usize) -> Result<Self> {
        let (state, table, words) = (RandomState::default(), HashTable::new(), Vec::new());
        let mut known = Self { items, state, table, words, reads_all: false, near_misses: 0 };
        known.make_room(expected)?;
        known.words.checked_reserve(expected)?;
        Ok(known)
    }

    /// The code of `text`, which is the item at `index`.
    #[inline(always)]
    fn code(&mut self, index: usize, text: Text) -> Result<usize> {
        let Some(short) = Short::of(text.bytes, text.width) else {
            return self.long_code(index, text);
        };
        let hash = short.hash(&self.state);
        match self.table.find(hash, |&code| self.words[code as usize].short == Some(short)) {
            Some(&code) => Ok(code as usize),
            None => self.add(Word { hash, short: Some(short), index }),
        }
    }

    #[inline(never)]
    fn long_code(&mut self, index: usize, text: Text) -> Result<usize> {
        if self.near_misses > 8 + self.words.len() / 2 && !self.reads_all {
            self.read_all();
        }
        let hash = self.long_hash(index, text);
        let is_same = |&code: &u32| {
            let word = &self.words[code as usize];
            word.hash == hash && {
                let same = Text::stored(&self.items[word.index]).is_some_and(|it| it.equals(text));
                self.near_misses += usize::from(!same);
                same
            }
        };
        match self.table.find(hash, is_same) {
            Some(&code) => Ok(code as usize),
            None => self.add(Word { hash, short: None, index }),
        }
    }

    #[inline(always)]
    fn add(&mut self, word: Word) -> Result<usize> {
        let (code, hash) = (self.words.len(), word.hash);
        if code == self.table.capacity() {
            // Fourfold, since moving a word costs as much as finding it.
            self.make_room(3 * code + 1)?;
        }
        self.words.add(word)?;
        self.table.insert_unique(hash, code as u32, |&code| self.words[code as usize].hash);
        Ok(code)
    }

    #[inline(never)]
    fn make_room(&mut self, more: usize) -> Result {
        let rehash = |&code: &u32| self.words[code as usize].hash;
        Ok(self.table.try_reserve(more, rehash).map_err(out_of_memory)?)
    }

    fn long_hash(&self, index: usize, text: Text) -> u64 {
        let (bytes, size) = (text.bytes, text.bytes.len());
        match size {
            0..LONG_STRING => self.state.hash_one(bytes),
            // Python keeps this hash, so a string that is met again is not read again.
            _ if self.reads_all => raw::key_hash(&self.items[index]),
            _ => {
                let samples = [0, size / 2 - 32, size - 64].map(|start| &bytes[start..start + 64]);
                self.state.hash_one((size, samples))
            }
        }
    }

    #[cold]
    fn read_all(&mut self) {
        self.reads_all = true;
        self.table.clear();
        for code in 0..self.words.len() {
            let Word { index, short, .. } = self.words[code];
            if let (None, Some(text)) = (short, Text::stored(&self.items[index])) {
                self.words[code].hash = self.long_hash(index, text);
            }
            let hash = |&code: &u32| self.words[code as usize].hash;
            self.table.insert_unique(hash(&(code as u32)), code as u32, hash);
        }
    }
}
