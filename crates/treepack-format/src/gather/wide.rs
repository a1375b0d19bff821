//! Converting rows that are stored as maps, as dicts with many keys are, into records. Each field
//! then has its own column.

use foldhash::HashMap;

use super::classes::{Member, SourceSpan, key_signature};
use super::{Branch, Gather, Record, Task};
use crate::grow::{self, Grow, no_memory};
use crate::{Form, Result, Span};

impl Gather<'_, '_> {
    pub(super) fn maps_as_records(&mut self, members: &[Member]) -> Result<()> {
        let (mut records, mut tags) = (Vec::<Record>::new(), Vec::new());
        let mut tags_by_keys = HashMap::<Vec<u8>, usize>::default();
        let (mut signature, mut kept) = (Vec::new(), Vec::new());
        for &Member { items: SourceSpan { source, span }, column, .. } in members {
            self.current_source = source;
            let Form::Map { keys, values, offsets } = column.form else { continue };
            let reader = &self.sources[source].0;
            let ranges = offsets.load(reader, span.items())?;
            let first = ranges.extent.start;
            let entry =
                |column, index| SourceSpan { source, span: Span::item(column, first + index) };
            for range in ranges {
                let range = range?;
                self.budget.charge((range.len() + 1).saturating_mul(size_of::<SourceSpan>()))?;
                signature.clear();
                kept.clear();
                for index in range {
                    if self.is_wanted(entry(keys, index)) {
                        key_signature(
                            reader,
                            entry(keys, index),
                            &mut signature,
                            &mut self.budget,
                        )?;
                        kept.add(index)?;
                    }
                }
                let tag = if let Some(&tag) = tags_by_keys.get(&signature) {
                    tag
                } else {
                    tags_by_keys.try_reserve(1).map_err(no_memory)?;
                    tags_by_keys.insert(grow::collect(signature.iter().copied())?, records.len());
                    records.add(Record {
                        keys: grow::collect(kept.iter().map(|&index| entry(keys, index)))?,
                        fields: grow::filled(Vec::new(), kept.len())?,
                        count: 0,
                    })?;
                    records.len() - 1
                };
                for (spans, &index) in records[tag].fields.iter_mut().zip(&kept) {
                    spans.add(entry(values, index))?;
                }
                records[tag].count += 1;
                tags.add(tag)?;
            }
        }
        if records.len() == 1 {
            return self.records(records.swap_remove(0), true);
        }
        self.open(Branch::Mixed(tags), grow::collect(records.into_iter().map(Task::Rows))?)
    }
}
