//! Fallible allocation for vectors whose size depends on the input. `Vec::push` aborts the process
//! when memory runs out, and these functions return an error instead.

/// An allocation failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NoMemory;

pub trait Grow<T> {
    /// Reserves capacity for `count` more items, so that pushing them cannot allocate.
    fn checked_reserve(&mut self, count: usize) -> Result<(), NoMemory>;

    /// A fallible `push`.
    fn add(&mut self, item: T) -> Result<(), NoMemory>;
}

impl<T> Grow<T> for Vec<T> {
    #[inline(always)]
    fn checked_reserve(&mut self, count: usize) -> Result<(), NoMemory> {
        #[cold]
        #[inline(never)]
        fn grow<T>(vector: &mut Vec<T>, count: usize) -> Result<(), NoMemory> {
            vector.try_reserve(count).map_err(|_| NoMemory)
        }
        if self.capacity() - self.len() >= count { Ok(()) } else { grow(self, count) }
    }

    #[inline(always)]
    fn add(&mut self, item: T) -> Result<(), NoMemory> {
        self.checked_reserve(1).map(|()| self.push(item))
    }
}

/// A fallible `Iterator::collect`.
pub fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>, NoMemory> {
    try_collect(items.into_iter().map(Ok))
}

/// Like [`collect`], but stops at the first item that is an error.
pub fn try_collect<T, E: From<NoMemory>>(
    mut items: impl Iterator<Item = Result<T, E>>,
) -> Result<Vec<T>, E> {
    let mut vector = Vec::new();
    vector.checked_reserve(items.size_hint().0)?;
    items.try_for_each(|item| Ok::<_, E>(vector.add(item?)?))?;
    Ok(vector)
}

/// A fallible `vec![item; count]`.
pub fn filled<T: Clone>(item: T, count: usize) -> Result<Vec<T>, NoMemory> {
    let mut vector = Vec::new();
    vector.checked_reserve(count)?;
    vector.resize(count, item);
    Ok(vector)
}

/// Converts the error of any collection's `try_reserve`. Pass it to `map_err`.
pub fn no_memory<E>(_: E) -> NoMemory {
    NoMemory
}
