//! Copying values from many frames into one list, column by column, without decoding them.
//!
//! A dataset's writer gathers samples into a group, and `take` gathers rows from many groups into a
//! batch. Values are sorted into *classes* that can each be one column, and the children of each
//! class are then gathered in the same way.

mod classes;
mod gathered;
mod leaves;
mod wide;

use std::mem::take;

use foldhash::{HashMap, HashSet};

pub use gathered::{Gathered, prefetch};

use self::classes::{Member, Sorter, SourceSpan};
use self::leaves::Leaves;
use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::text::Wide;
use crate::{BlobKind, Error, Extensions, Flavor, Form, Kind, Reader, Result, SequenceKind};
use crate::{Span, Value};

/// Which parts of the values are copied.
#[derive(Debug, Clone, Copy)]
pub enum Keep<'k> {
    /// The values are copied exactly.
    Whole,
    /// The values are rows whose fields will be read as separate columns. An array that two fields
    /// share is copied for each of them.
    Fields,
    /// Like `Fields`, but a field whose key is a string outside this set may be omitted.
    Only(&'k HashSet<Vec<u8>>),
}

/// Whether the gathered frame is kept, which decides how much work goes into making it small.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    /// The frame is kept, so every column of strings is searched for repeats.
    ///
    /// `extra_cost` is added to the cost of the columns. It must cover what the writers of the
    /// sources passed to [`Writer::charge`](crate::Writer::charge), which frames do not record.
    Stored { checksum: bool, extra_cost: usize },
    /// The frame is read once and dropped, so only the columns of strings that are deduplicated in
    /// a source are searched for repeats.
    Temporary,
}

/// Builds a frame that holds one list: the items of each source's span, in order. An error comes
/// with the index of the source that was being read.
pub fn gather<'a>(
    sources: &[(Reader<'a>, Span)],
    keep: Keep,
    retention: Retention,
) -> Result<Gathered<'a>, (usize, Error)> {
    let limits = sources.iter().map(|(reader, _)| reader.budget().left());
    let mut gather = Gather {
        sources,
        keep,
        budget: Budget::new(limits.fold(0, usize::saturating_add)),
        sorter: Sorter::default(),
        leaves: Leaves::new(retention),
        tasks: Vec::new(),
        links: Vec::new(),
        targets: HashMap::default(),
        current_source: 0,
    };
    let root = gather.run().map_err(|error| (gather.current_source, error))?;
    gather.leaves.finish(root).map_err(|error| (0, error))
}

/// A step of the copy. Every task but `ForgetShared` ends by pushing one position onto `links`.
/// Tasks are kept on a heap stack, so a deep tree cannot overflow the thread's stack.
enum Task {
    /// Write these values as one column. The flag says whether they are the top-level rows.
    Column(Vec<SourceSpan>, bool),
    /// Write values that are known to be of one class. The flag is as for `Column`.
    Class(Vec<Member>, bool),
    /// Write top-level rows that have the same keys.
    Rows(Record),
    /// Write an object that references point to, unless it is already written.
    Target(SourceSpan),
    /// Write a parent column, whose children are this many positions on top of `links`.
    Close(Branch, usize),
    /// ForgetShared which arrays and objects are written, so that the next field gets its own copies.
    ForgetShared,
}

/// `count` dicts with the same keys, and the values under each key.
struct Record {
    keys: Vec<SourceSpan>,
    fields: Vec<Vec<SourceSpan>>,
    count: usize,
}

/// What is needed to write a parent column once its children are written.
enum Branch {
    Sequence(SequenceKind, Vec<usize>),
    Map(Vec<usize>),
    Tuple(usize),
    Record(usize),
    Custom(usize, Flavor),
    Mixed(Vec<usize>),
    References,
    Target(SourceSpan),
}

struct Gather<'s, 'a> {
    sources: &'s [(Reader<'a>, Span)],
    keep: Keep<'s>,
    budget: Budget,
    sorter: Sorter,
    leaves: Leaves<'a>,
    tasks: Vec<Task>,
    /// The positions of the written columns whose parents are not written yet.
    links: Vec<usize>,
    /// The position of the copy of each object that references point to.
    targets: HashMap<SourceSpan, usize>,
    /// The index of the source that is being read, for errors.
    current_source: usize,
}

impl Gather<'_, '_> {
    fn run(&mut self) -> Result<usize> {
        let rows =
            self.sources.iter().enumerate().map(|(source, &(_, span))| SourceSpan { source, span });
        let rows = grow::collect(rows)?;
        let count = rows.iter().fold(0, |count, items| items.span.count().saturating_add(count));
        for (reader, _) in self.sources {
            // The writer sets these three bits itself where the copy needs them. Any other feature
            // of a source may be in the copied values.
            let recomputed =
                [Extensions::CODED_BYTES, Extensions::CODED_VALUES, Extensions::PERMUTED_AXES];
            self.leaves.writer.require(
                recomputed.into_iter().fold(reader.header.extensions, Extensions::without),
            );
        }
        let rows = Task::Column(rows, !matches!(self.keep, Keep::Whole));
        self.open(Branch::Sequence(SequenceKind::List, vec![count]), vec![rows])?;
        while let Some(task) = self.tasks.pop() {
            match task {
                Task::Column(spans, are_rows) => self.column(&spans, are_rows)?,
                Task::Class(members, are_rows) => self.class(&members, are_rows)?,
                Task::Rows(record) => self.records(record, true)?,
                Task::Target(items) => match self.targets.get(&items) {
                    Some(&position) => self.links.add(position)?,
                    None => {
                        self.open(Branch::Target(items), vec![Task::Column(vec![items], false)])?;
                    }
                },
                Task::Close(branch, children) => self.close(branch, children)?,
                Task::ForgetShared => {
                    take(&mut self.targets);
                    take(&mut self.leaves.seen);
                }
            }
        }
        Ok(self.links[0])
    }

    /// Schedules `children` in order, and then their parent.
    fn open(&mut self, branch: Branch, children: Vec<Task>) -> Result<()> {
        let links = children.iter().filter(|task| !matches!(task, Task::ForgetShared)).count();
        self.tasks.checked_reserve(children.len() + 1)?;
        self.tasks.push(Task::Close(branch, links));
        self.tasks.extend(children.into_iter().rev());
        Ok(())
    }

    fn column(&mut self, spans: &[SourceSpan], are_rows: bool) -> Result<()> {
        let (mut classes, tags) =
            self.sorter.sort(self.sources, spans, &mut self.budget, &mut self.current_source)?;
        if classes.len() > 1 {
            let classes = classes.into_iter().map(|members| Task::Class(members, are_rows));
            return self.open(Branch::Mixed(tags), grow::collect(classes)?);
        }
        match classes.pop() {
            Some(members) => self.class(&members, are_rows),
            None => Ok(self.links.add(self.leaves.writer.nones(0))?),
        }
    }

    /// Writes or opens the column of one class. `members` is not empty.
    fn class(&mut self, members: &[Member], are_rows: bool) -> Result<()> {
        let (first, count) =
            (members[0], members.iter().map(|member| member.items.span.count()).sum());
        let (branch, width) = match first.column.form {
            _ if first.is_target => {
                let targets =
                    grow::collect(members.iter().map(|member| Task::Target(member.items)))?;
                return self.open(Branch::References, targets);
            }
            Form::Sequence { kind, .. } => (Branch::Sequence(kind, self.ends(members)?), 1),
            Form::Map { .. } if are_rows => return self.maps_as_records(members),
            Form::Map { .. } => (Branch::Map(self.ends(members)?), 2),
            Form::Tuple(links) => (Branch::Tuple(count), links.count),
            Form::Record(links) => {
                let fields = self.children(members, links.count / 2, links.count / 2)?;
                let keys = self.keys_of(first.items)?;
                return self.records(Record { keys, fields, count }, are_rows);
            }
            Form::Custom { flavor, extra, .. } => {
                (Branch::Custom(count, flavor), 1 + usize::from(extra.is_some()))
            }
            _ => {
                let (budget, current_source) = (&mut self.budget, &mut self.current_source);
                let position =
                    self.leaves.write(self.sources, members, count, budget, current_source)?;
                return Ok(self.links.add(position)?);
            }
        };
        let children = self.children(members, 0, width)?.into_iter();
        let mut children = grow::collect(children.map(|spans| Task::Column(spans, false)))?;
        if let Form::Custom { name, .. } = first.column.form {
            let has_content = first.column.content(&self.sources[first.items.source].0)?.is_some();
            if let Task::Column(_, are_fields) = &mut children[0] {
                *are_fields = are_rows && has_content;
            }
            children.push(Task::Column(
                vec![SourceSpan { span: Span::item(name, 0), ..first.items }],
                false,
            ));
        }
        self.open(branch, children)
    }

    /// The keys of a record column.
    fn keys_of(&mut self, items: SourceSpan) -> Result<Vec<SourceSpan>> {
        let reader = &self.sources[items.source].0;
        let links =
            reader.column(items.span)?.children(reader, items.span.items(), &mut self.budget)?;
        Ok(grow::collect(
            links[..links.len() / 2].iter().map(|&span| SourceSpan { span, ..items }),
        )?)
    }

    /// Whether the rows' field under `key` is copied.
    fn is_wanted(&self, key: SourceSpan) -> bool {
        let (Keep::Only(wanted), reader) = (self.keep, self.sources[key.source].0) else {
            return true;
        };
        match Value::at(reader, key.span).and_then(|key| key.kind()) {
            Ok(Kind::Blob(BlobKind::Str, name)) if Wide::of(reader.header, name).is_none() => {
                wanted.contains(name)
            }
            _ => true,
        }
    }

    /// Opens a record column. Its keys are written last, so that they are next to the record and
    /// share its cache lines.
    fn records(&mut self, Record { keys, fields, count }: Record, are_rows: bool) -> Result<()> {
        let (mut children, mut kept) = (Vec::new(), Vec::new());
        for (key, spans) in keys.into_iter().zip(fields) {
            if are_rows && !self.is_wanted(key) {
                continue;
            }
            children.checked_reserve(2)?;
            children.extend(are_rows.then_some(Task::ForgetShared));
            children.push(Task::Column(spans, false));
            kept.add(Task::Column(vec![key], false))?;
        }
        children.checked_reserve(kept.len())?;
        children.extend(kept);
        self.open(Branch::Record(count), children)
    }

    /// Collects the spans of `width` children of every member, after skipping the first `skipped`
    /// children.
    fn children(
        &mut self,
        members: &[Member],
        skipped: usize,
        width: usize,
    ) -> Result<Vec<Vec<SourceSpan>>> {
        self.budget
            .charge(members.len().saturating_mul(width).saturating_mul(size_of::<SourceSpan>()))?;
        let mut children = grow::filled(Vec::new(), width)?;
        children.iter_mut().try_for_each(|spans| spans.checked_reserve(members.len()))?;
        for Member { items: SourceSpan { source, span }, column, .. } in members {
            self.current_source = *source;
            let (reader, mut rest) = (&self.sources[*source].0, 0_usize.wrapping_sub(skipped));
            column.for_each_child(reader, span.items(), &mut self.budget, |span, _| {
                if let Some(spans) = children.get_mut(rest) {
                    spans.push(SourceSpan { source: *source, span });
                }
                rest = rest.wrapping_add(1);
                Ok(())
            })?;
        }
        Ok(children)
    }

    /// The running total of the lengths of the members' lists or dicts.
    fn ends(&mut self, members: &[Member]) -> Result<Vec<usize>> {
        let (mut ends, mut end) = (Vec::new(), 0_usize);
        for Member { items, column, .. } in members {
            self.current_source = items.source;
            let (Form::Sequence { offsets, .. } | Form::Map { offsets, .. }) = column.form else {
                continue;
            };
            ends.checked_reserve(items.span.count())?;
            for range in offsets.load(&self.sources[items.source].0, items.span.items())? {
                end = end.saturating_add(range?.len());
                ends.push(end);
            }
        }
        Ok(ends)
    }

    fn close(&mut self, branch: Branch, children: usize) -> Result<()> {
        let start = self.links.len() - children;
        let (writer, links) = (&mut self.leaves.writer, &mut self.links[start..]);
        let position = match branch {
            Branch::Sequence(kind, ends) => writer.sequences(kind, links[0], &ends),
            Branch::Map(ends) => writer.maps(links[0], links[1], &ends),
            Branch::Tuple(count) => writer.tuples(count, links),
            Branch::Record(count) => {
                links.rotate_left(children / 2);
                writer.records(count, links)
            }
            Branch::Custom(count, flavor) => {
                writer.customs(count, flavor, links[children - 1], &links[..children - 1])
            }
            Branch::Mixed(tags) => writer.mixed(&tags, links),
            Branch::References => writer.references(links, &grow::filled(0, children)?),
            Branch::Target(items) => {
                self.targets.try_reserve(1).map_err(no_memory)?;
                self.targets.insert(items, links[0]);
                links[0]
            }
        };
        self.links.truncate(start);
        Ok(self.links.add(position)?)
    }
}
