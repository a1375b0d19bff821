//! A cache of the objects that one read has built, so that references resolve to the same object.

use std::collections::BTreeMap;

use treepack_format::Span;
use treepack_format::grow::{self, NoMemory};

use crate::raw::check_memory;

/// Runs of consecutive items, keyed by their column and first index. No two overlap.
type Runs<T> = BTreeMap<(usize, usize), Vec<T>>;

/// The map is optional, since most reads need none and even dropping an empty one costs time.
pub struct Built<T>(Option<Box<Runs<T>>>);

impl<T> Default for Built<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone> Built<T> {
    /// If every item of `span` is cached, appends them to `out` and returns true. `out` must have
    /// the capacity.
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

    /// Caches `items`, which were built for `span`. An item that was cached already replaces the
    /// new one.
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

    /// The cached items from `index` to the end of its run.
    fn run_from(&self, column: usize, index: usize) -> Option<&[T]> {
        let (&(_, start), run) =
            self.0.as_ref()?.range((column, 0)..=(column, index)).next_back()?;
        run.get(index - start..).filter(|rest| !rest.is_empty())
    }
}
