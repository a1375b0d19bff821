//! Copying values from many frames into one list, by column, without building any of them.

mod classes;
mod gathered;
mod leaves;
mod singles;
mod wide;

use std::mem::take;

use foldhash::{HashMap, HashSet};

pub use gathered::{Gathered, prefetch};

use self::classes::{Part, Run, Sorter};
use self::leaves::Leaves;
use self::singles::Singles;
use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::text::Wide;
use crate::{BlobKind, Error, Extensions, Flavor, Form, Kind, Reader, Result, SequenceKind};
use crate::{Span, Value};

/// What becomes of the values.
#[derive(Debug, Clone, Copy)]
pub enum Keep<'k> {
    /// They stay exactly as they are.
    Whole,
    /// They are rows, whose fields will be read as columns. So no two fields share an array.
    Fields,
    /// Likewise, and fields under other strings than these may be left out.
    Only(&'k HashSet<Vec<u8>>),
}

/// A frame that holds one list: the items of each span, in order. An error comes with the index of
/// the source that was being read.
pub fn gather<'a>(
    sources: &[(Reader<'a>, Span)],
    keep: Keep,
    checksum: bool,
) -> Result<Gathered<'a>, (usize, Error)> {
    let limits = sources.iter().map(|(reader, _)| reader.budget().left());
    let mut gather = Gather {
        sources,
        keep,
        budget: Budget::new(limits.fold(0, usize::saturating_add)),
        sorter: Sorter::default(),
        leaves: Leaves::new(),
        tasks: Vec::new(),
        links: Vec::new(),
        targets: HashMap::default(),
        reading: 0,
    };
    let root = gather.run().map_err(|error| (gather.reading, error))?;
    gather.leaves.finish(root, checksum).map_err(|error| (0, error))
}

/// Each leaves one link, but `Forget`. They are on a stack, so depth costs nothing on the thread's.
enum Task {
    /// With whether the values are the rows themselves.
    Column(Vec<Run>, bool),
    Class(Vec<Part>, bool),
    Rows(Record),
    /// An object that references name.
    Target(Run),
    /// With how many links it takes.
    Close(Branch, usize),
    Forget,
}

/// `count` dicts with the same keys, and the values under each key.
struct Record {
    keys: Vec<Run>,
    fields: Vec<Vec<Run>>,
    count: usize,
}

enum Branch {
    Sequence(SequenceKind, Vec<usize>),
    Map(Vec<usize>),
    Tuple(usize),
    Record(usize),
    Custom(usize, Flavor),
    Mixed(Vec<usize>),
    References,
    Target(Run),
}

struct Gather<'s, 'a> {
    sources: &'s [(Reader<'a>, Span)],
    keep: Keep<'s>,
    budget: Budget,
    sorter: Sorter,
    leaves: Leaves<'a>,
    tasks: Vec<Task>,
    links: Vec<usize>,
    targets: HashMap<Run, usize>,
    reading: usize,
}

impl Gather<'_, '_> {
    fn run(&mut self) -> Result<usize> {
        let rows = self.sources.iter().enumerate().map(|(source, it)| Run { source, span: it.1 });
        let rows = grow::collect(rows)?;
        let count = rows.iter().fold(0, |count, run| run.span.count().saturating_add(count));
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
                Task::Column(runs, are_rows) => self.column(&runs, are_rows)?,
                Task::Class(parts, are_rows) => self.class(&parts, are_rows)?,
                Task::Rows(record) => self.records(record, true)?,
                Task::Target(run) => match self.targets.get(&run) {
                    Some(&position) => self.links.add(position)?,
                    None => self.open(Branch::Target(run), vec![Task::Column(vec![run], false)])?,
                },
                Task::Close(branch, children) => self.close(branch, children)?,
                Task::Forget => {
                    take(&mut self.targets);
                    self.leaves.forget_ties();
                }
            }
        }
        Ok(self.links[0])
    }

    fn open(&mut self, branch: Branch, children: Vec<Task>) -> Result<()> {
        let links = children.iter().filter(|task| !matches!(task, Task::Forget)).count();
        self.tasks.checked_reserve(children.len() + 1)?;
        self.tasks.push(Task::Close(branch, links));
        self.tasks.extend(children.into_iter().rev());
        Ok(())
    }

    fn column(&mut self, runs: &[Run], are_rows: bool) -> Result<()> {
        if let Some(singles) = Singles::new(self.sources, runs) {
            if let Some(position) = singles.write(&mut self.leaves, &mut self.budget) {
                return Ok(self.links.add(position)?);
            }
            if let Some(fields) = singles.fields(&mut self.budget) {
                let keys = self.keys_of(runs[0])?;
                return self.records(Record { keys, fields, count: runs.len() }, are_rows);
            }
        }
        let (mut classes, tags) =
            self.sorter.sort(self.sources, runs, &mut self.budget, &mut self.reading)?;
        if classes.len() > 1 {
            let classes = classes.into_iter().map(|parts| Task::Class(parts, are_rows));
            return self.open(Branch::Mixed(tags), grow::collect(classes)?);
        }
        match classes.pop() {
            Some(parts) => self.class(&parts, are_rows),
            None => Ok(self.links.add(self.leaves.writer.nones(0))?),
        }
    }

    /// `parts` are of one class, and there is at least one.
    fn class(&mut self, parts: &[Part], are_rows: bool) -> Result<()> {
        let (first, count) = (parts[0], parts.iter().map(|part| part.run.span.count()).sum());
        let (branch, width) = match first.column.form {
            _ if first.is_target => {
                let targets = grow::collect(parts.iter().map(|part| Task::Target(part.run)))?;
                return self.open(Branch::References, targets);
            }
            Form::Sequence { kind, .. } => (Branch::Sequence(kind, self.ends(parts)?), 1),
            Form::Map { .. } if are_rows => return self.maps_as_records(parts),
            Form::Map { .. } => (Branch::Map(self.ends(parts)?), 2),
            Form::Tuple(links) => (Branch::Tuple(count), links.count),
            Form::Record(links) => {
                let fields = self.children(parts, links.count / 2, links.count / 2)?;
                let keys = self.keys_of(first.run)?;
                return self.records(Record { keys, fields, count }, are_rows);
            }
            Form::Custom { flavor, extra, .. } => {
                (Branch::Custom(count, flavor), 1 + usize::from(extra.is_some()))
            }
            _ => {
                let (budget, reading) = (&mut self.budget, &mut self.reading);
                let position = self.leaves.write(self.sources, parts, count, budget, reading)?;
                return Ok(self.links.add(position)?);
            }
        };
        let children = self.children(parts, 0, width)?.into_iter();
        let mut children = grow::collect(children.map(|runs| Task::Column(runs, false)))?;
        if let Form::Custom { name, .. } = first.column.form {
            let has_content = first.column.content(&self.sources[first.run.source].0)?.is_some();
            if let Task::Column(_, are_fields) = &mut children[0] {
                *are_fields = are_rows && has_content;
            }
            children
                .push(Task::Column(vec![Run { span: Span::item(name, 0), ..first.run }], false));
        }
        self.open(branch, children)
    }

    /// The keys of a record column.
    fn keys_of(&mut self, run: Run) -> Result<Vec<Run>> {
        let reader = &self.sources[run.source].0;
        let links =
            reader.column(run.span)?.children(reader, run.span.items(), &mut self.budget)?;
        Ok(grow::collect(links[..links.len() / 2].iter().map(|&span| Run { span, ..run }))?)
    }

    /// Whether the rows keep their field under `key`.
    fn is_wanted(&self, key: Run) -> bool {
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

    /// The keys are written last, so that they lie next to the record.
    fn records(&mut self, Record { keys, fields, count }: Record, are_rows: bool) -> Result<()> {
        let (mut children, mut kept) = (Vec::new(), Vec::new());
        for (key, runs) in keys.into_iter().zip(fields) {
            if are_rows && !self.is_wanted(key) {
                continue;
            }
            children.checked_reserve(2)?;
            children.extend(are_rows.then_some(Task::Forget));
            children.push(Task::Column(runs, false));
            kept.add(Task::Column(vec![key], false))?;
        }
        children.checked_reserve(kept.len())?;
        children.extend(kept);
        self.open(Branch::Record(count), children)
    }

    /// The runs of each of the `width` children that follow the first `skipped`.
    fn children(&mut self, parts: &[Part], skipped: usize, width: usize) -> Result<Vec<Vec<Run>>> {
        self.budget.charge(parts.len().saturating_mul(width).saturating_mul(size_of::<Run>()))?;
        let mut children = grow::filled(Vec::new(), width)?;
        children.iter_mut().try_for_each(|runs| runs.checked_reserve(parts.len()))?;
        for Part { run: Run { source, span }, column, .. } in parts {
            self.reading = *source;
            let (reader, mut rest) = (&self.sources[*source].0, 0_usize.wrapping_sub(skipped));
            column.for_each_child(reader, span.items(), &mut self.budget, |span, _| {
                if let Some(runs) = children.get_mut(rest) {
                    runs.push(Run { source: *source, span });
                }
                rest = rest.wrapping_add(1);
                Ok(())
            })?;
        }
        Ok(children)
    }

    /// Where the members of each list or dict end.
    fn ends(&mut self, parts: &[Part]) -> Result<Vec<usize>> {
        let (mut ends, mut end) = (Vec::new(), 0_usize);
        for Part { run, column, .. } in parts {
            self.reading = run.source;
            let (Form::Sequence { offsets, .. } | Form::Map { offsets, .. }) = column.form else {
                continue;
            };
            ends.checked_reserve(run.span.count())?;
            for range in offsets.load(&self.sources[run.source].0, run.span.items())? {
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
            Branch::Target(run) => {
                self.targets.try_reserve(1).map_err(no_memory)?;
                self.targets.insert(run, links[0]);
                links[0]
            }
        };
        self.links.truncate(start);
        Ok(self.links.add(position)?)
    }
}
