//! What one read has built for the items of columns, so that each is built once.

use std::collections::BTreeMap;

use treepack_format::Span;
use treepack_format::grow::{self, NoMemory};

use crate::raw::check_memory;

/// Runs of items, by their column and first index. No two overlap.
/// Most reads have none, and even an empty map takes a while to drop.
pub struct Built<T>(Option<BTreeMap<(usize, usize), Vec<T>>>);

impl<T> Default for Built<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone> Built<T> {
    /// Appends the items of `span` to `out`, which has room for them, if they are all here.
    #[inline]
    pub fn append_to(&self, span: Span, out: &mut Vec<T>) -> bool {
        let (start, mut at) = (out.len(), span.start);
        while at < span.end {
            let Some(run) = self.run_from(span.column, at) else {
                out.truncate(start);
                return false;
            };
            let run = &run[..run.len().min(span.end - at)];
            out.extend_from_slice(run);
            at += run.len();
        }
        true
    }

    /// Keeps `items`, those of `span`, and swaps any that were built before for the earlier one.
    pub fn merge(&mut self, span: Span, items: &mut [T]) -> Result<(), NoMemory> {
        check_memory()?;
        let runs = self.0.get_or_insert_default();
        let last = runs.range((span.column, 0)..(span.column, span.end)).next_back();
        if last.is_none_or(|(&(_, start), run)| start + run.len() <= span.start) {
            runs.insert((span.column, span.start), grow::collect(items.iter().cloned())?);
            return Ok(());
        }
        for (index, item) in span.items().zip(items) {
            check_memory()?;
            match self.run_from(span.column, index) {
                Some(run) => item.clone_from(&run[0]),
                None => drop(
                    self.0.get_or_insert_default().insert((span.column, index), vec![item.clone()]),
                ),
            }
        }
        Ok(())
    }

    /// What is left of the run that has item `index`, from that item on.
    fn run_from(&self, column: usize, index: usize) -> Option<&[T]> {
        let (&(_, start), run) =
            self.0.as_ref()?.range((column, 0)..=(column, index)).next_back()?;
        run.get(index - start..).filter(|rest| !rest.is_empty())
    }
}
