//! Decides whether the codec or a pickle stores each object, so that identity survives the round
//! trip.
//!
//! Each cycle, and each value that only pickle can store, gets its own pickle. An object that only
//! one pickle refers to stays inside it. The codec stores every other object, once however often it
//! appears, and pickles refer to that copy.

use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{Flavor, MAX_DEPTH};

use super::Findings;
use super::graph::{Children, Graph, Node, ROOT, Storage};
use crate::errors::{self, Result};
use crate::raw::Object;
use crate::runtime::Interrupts;
use crate::types::{Kind, Pickler, Splits};

/// The depth that a pickle adds: its column, its state tuple, and the list of outside objects.
const PICKLE_LEVELS: usize = 3;

/// What refers to a node, among the nodes placed so far.
#[derive(Clone, Copy, Default, PartialEq)]
enum Holders {
    #[default]
    None,
    /// Only the pickle with this index.
    Pickle(usize),
    Pickles,
    /// The codec, and perhaps pickles too.
    Codec,
}

#[derive(Clone, Copy, Default)]
struct Facts {
    holders: Holders,
    is_repeated: bool,
    /// Whether its only holder is an immutable value, such as a time zone, of which it is a part.
    is_in_constant: bool,
    /// The node's depth in the frame.
    depth: usize,
    /// The pickle that contains the node, or `None` if the codec stores it.
    pickle: Option<usize>,
}

impl Facts {
    fn add_holder(&mut self, holder: Holders, depth: usize, is_repeated: bool) {
        self.is_repeated |= is_repeated || self.holders != Holders::None;
        self.is_in_constant = false;
        self.depth = self.depth.max(depth);
        self.holders = match (self.holders, holder) {
            (Holders::None, _) => holder,
            (Holders::Codec, _) | (_, Holders::Codec) => Holders::Codec,
            _ if self.holders == holder => holder,
            _ => Holders::Pickles,
        };
    }
}

struct Placing<'g, 'py> {
    graph: &'g Graph<'py>,
    children: Children,
    allow_pickle: bool,
    facts: Vec<Facts>,
    /// For each pickle, its *entries*: the nodes in it that are referred to from outside it.
    entries: Vec<Vec<usize>>,
    /// The nodes that the codec must be told to store once.
    shared: Vec<usize>,
    is_too_deep: bool,
}

pub fn place<'py>(
    py: Python<'py>,
    graph: &Graph<'py>,
    interrupts: &Interrupts,
    pickler: Option<Pickler<'py>>,
    findings: &mut Findings<'py>,
    allow_pickle: bool,
) -> Result {
    let mut placing = Placing {
        graph,
        children: Children::new(graph)?,
        allow_pickle,
        facts: grow::filled(Facts::default(), graph.nodes.len())?,
        entries: Vec::new(),
        shared: Vec::new(),
        is_too_deep: false,
    };
    for &(_, root) in graph.edges.iter().filter(|(parent, _)| *parent == ROOT) {
        placing.facts[root].add_holder(Holders::Codec, 0, false);
    }
    let (members, ends) = placing.children.components(interrupts)?;
    for (index, &end) in ends.iter().enumerate().rev() {
        interrupts.check(4)?;
        placing.place_component(
            &members[index.checked_sub(1).map_or(0, |before| ends[before])..end],
        )?;
    }
    if placing.is_too_deep && allow_pickle {
        placing.pickle_all();
    }
    for &node in &placing.shared {
        let Node { object, storage, .. } = &graph.nodes[node];
        let kind = match storage {
            Storage::Kind(kind) if kind.can_be_referenced() => kind.clone(),
            Storage::Kind(kind) => {
                Kind::shared(py, kind.splits == Splits::States(Flavor::Container))?
            }
            storage => Kind::shared(py, !matches!(storage, Storage::ByteArray))?,
        };
        findings.divert(object, kind)?;
    }
    if placing.entries.is_empty() {
        return Ok(());
    }
    placing.make_pickles(py, &pickler.map_or_else(|| Pickler::new(py), Ok)?, interrupts, findings)
}

impl<'py> Placing<'_, 'py> {
    /// Places one strongly connected component. All of its parents are already placed.
    fn place_component(&mut self, members: &[usize]) -> Result {
        let first = members[0];
        let is_cycle = members.len() > 1 || self.children.of(first).contains(&first);
        // Without pickle, the encoder refuses a cycle.
        if is_cycle && self.allow_pickle {
            return self.place_in_pickle(members);
        }
        match (&self.graph.nodes[first].storage, self.facts[first].holders) {
            (Storage::Global, Holders::Pickles) => Ok(()),
            (Storage::Foreign | Storage::Kind(_), _) => self.place_in_codec(members),
            (Storage::Pickle | Storage::Global, _) | (_, Holders::Pickle(_)) => {
                self.place_in_pickle(members)
            }
            _ => self.place_in_codec(members),
        }
    }

    fn place_in_codec(&mut self, members: &[usize]) -> Result {
        for &node in members {
            let (Facts { is_repeated, depth, .. }, own) =
                (self.facts[node], &self.graph.nodes[node]);
            let (is_shared, extra_levels) = match &own.storage {
                Storage::Kind(kind) if kind.shared => (true, 0),
                _ if !(is_repeated && self.keeps_identity(node)) => (false, 0),
                Storage::Kind(kind) if kind.can_be_referenced() => (self.share(node)?, 0),
                _ => (self.share(node)?, 1),
            };
            let depth = depth + self.graph.nodes[node].levels + extra_levels;
            self.is_too_deep |= depth > MAX_DEPTH;
            let own = &self.graph.nodes[node];
            let is_constant = is_repeated
                && matches!(&own.storage, Storage::Kind(kind) if kind.native().is_some() && kind.is_constant(&own.object));
            for &child in self.children.of(node) {
                let facts = &mut self.facts[child];
                let is_first = facts.holders == Holders::None;
                facts.add_holder(Holders::Codec, depth, is_repeated && !is_shared);
                facts.is_in_constant = is_constant && is_first;
            }
        }
        Ok(())
    }

    fn share(&mut self, node: usize) -> Result<bool> {
        Ok(self.shared.add(node).map(|()| true)?)
    }

    /// Whether a node that appears several times must come back as one object, although by default
    /// each appearance would be stored as a copy.
    fn keeps_identity(&self, node: usize) -> bool {
        let Node { object, storage, .. } = &self.graph.nodes[node];
        match storage {
            Storage::Kind(kind) if kind.has_identity => true,
            _ if !self.allow_pickle => false,
            Storage::Kind(kind) => !kind.is_constant(object),
            Storage::Container => !self.facts[node].is_in_constant,
            Storage::ByteArray => true,
            Storage::Array | Storage::Foreign | Storage::Pickle | Storage::Global => false,
        }
    }

    /// Places `members` in the only pickle that refers to them, or else in a new one.
    fn place_in_pickle(&mut self, members: &[usize]) -> Result {
        let held =
            || members.iter().copied().filter(|&node| self.facts[node].holders != Holders::None);
        let holders = held().next().map(|entry| self.facts[entry].holders);
        let mut depth = held().map(|entry| self.facts[entry].depth).max().unwrap_or(0);
        let pickle = match holders {
            Some(Holders::Pickle(pickle))
                if held().all(|node| Some(self.facts[node].holders) == holders) =>
            {
                pickle
            }
            _ => {
                let entries = grow::collect(held())?;
                depth += PICKLE_LEVELS * entries.len().min(2);
                self.entries.add(entries)?;
                self.entries.len() - 1
            }
        };
        self.is_too_deep |= depth > MAX_DEPTH;
        for &node in members {
            self.facts[node].pickle = Some(pickle);
            for &child in self.children.of(node) {
                self.facts[child].add_holder(Holders::Pickle(pickle), depth, false);
            }
        }
        Ok(())
    }

    /// Puts the whole tree, which is node 0, in one pickle.
    fn pickle_all(&mut self) {
        (self.entries, self.shared) = (vec![vec![0]], Vec::new());
        for (facts, node) in self.facts.iter_mut().zip(&self.graph.nodes) {
            facts.pickle = (!matches!(node.storage, Storage::Foreign)).then_some(0);
        }
    }

    fn make_pickles(
        &self,
        py: Python<'py>,
        pickler: &Pickler<'py>,
        interrupts: &Interrupts,
        findings: &mut Findings<'py>,
    ) -> Result {
        let mut outside = grow::filled(Vec::new(), self.entries.len())?;
        for &(parent, child) in self.graph.edges.iter().filter(|(parent, _)| *parent != ROOT) {
            if let Some(pickle) = self.facts[parent].pickle
                && self.facts[child].pickle != Some(pickle)
                && !matches!(self.graph.nodes[child].storage, Storage::Global)
            {
                outside[pickle].add(child)?;
            }
        }
        let objects = |nodes: &[usize]| {
            grow::collect(nodes.iter().map(|&node| self.graph.nodes[node].object.clone()))
        };
        for (entries, mut outside) in self.entries.iter().zip(outside) {
            interrupts.check(64)?;
            outside.sort_unstable();
            outside.dedup();
            let (entries, outside) = (objects(entries)?, objects(&outside)?);
            let mut store = |object: &Object<'py>, state: PyResult<Object<'py>>| {
                if let Err(error) = &state
                    && errors::is_urgent(py, error)
                {
                    return state.map(drop).map_err(Into::into);
                }
                let kind = Kind::pickled(pickler, object)?;
                findings.keep(object, &kind.split, state)?;
                findings.divert(object, kind)
            };
            if let [only] = &entries[..] {
                store(only, pickler.dump(only, &outside))?;
                continue;
            }
            // A cycle with several entries is pickled as one tuple. Each entry is then stored as an
            // index into it.
            let all = pyo3::types::PyTuple::new(py, &entries)?.into_any();
            store(&all, pickler.dump(&all, &outside))?;
            for (index, entry) in entries.iter().enumerate() {
                store(entry, pickler.dump_item(&all, index))?;
            }
        }
        Ok(())
    }
}
