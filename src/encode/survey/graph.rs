//! The objects of a tree and what each holds. Numbers and strings are left out.

use std::sync::Arc;

use treepack_format::grow::{self, Grow};

use crate::errors::Result;
use crate::raw::Object;
use crate::runtime::Interrupts;
use crate::types::Kind;

/// In place of the parent of a root.
pub const ROOT: usize = usize::MAX;

/// How an object can be stored.
pub enum Storage {
    /// A list, a tuple, a dict or a set: by the codec, or inside a pickle. So can the next two.
    Container,
    ByteArray,
    Array,
    /// Another library's array, always by the codec: torch would pickle all of its storage.
    Foreign,
    /// By its kind, unless it is in a cycle.
    Kind(Arc<Kind>),
    /// Only by pickle: its kind has refused it, or was not asked since it is inside a pickle.
    Pickle {
        is_refused: bool,
    },
    /// A class or a function, which every pickle can name.
    Global,
}

pub struct Node<'py> {
    pub object: Object<'py>,
    pub storage: Storage,
    /// How many levels of the frame it takes, above what it holds.
    pub levels: usize,
}

#[derive(Default)]
pub struct Graph<'py> {
    pub nodes: Vec<Node<'py>>,
    /// Each parent and child, as often as the one holds the other.
    pub edges: Vec<(usize, usize)>,
}

/// The children of each node.
pub struct Children {
    /// Those of node `i` are from `starts[i]` to `starts[i + 1]`.
    starts: Vec<usize>,
    all: Vec<usize>,
}

impl Children {
    pub fn new(graph: &Graph) -> Result<Self> {
        let edges = || graph.edges.iter().filter(|(parent, _)| *parent != ROOT);
        let mut starts = grow::filled(0, graph.nodes.len() + 1)?;
        edges().for_each(|&(parent, _)| starts[parent] += 1);
        for node in 1..starts.len() {
            starts[node] += starts[node - 1];
        }
        let mut all = grow::filled(0, starts[graph.nodes.len()])?;
        for &(parent, child) in edges().rev() {
            starts[parent] -= 1;
            all[starts[parent]] = child;
        }
        Ok(Self { starts, all })
    }

    pub fn of(&self, node: usize) -> &[usize] {
        &self.all[self.starts[node]..self.starts[node + 1]]
    }

    /// The strongly connected components by Tarjan's algorithm, children before parents: all their
    /// nodes, and where each component ends among those.
    pub fn components(&self, interrupts: &Interrupts) -> Result<(Vec<usize>, Vec<usize>)> {
        const UNSEEN: usize = 0;
        const DONE: usize = usize::MAX;
        let count = self.starts.len() - 1;
        // For each node, the earliest one on the stack that it reaches, counted from 1.
        let mut lowest = grow::filled(UNSEEN, count)?;
        let (mut members, mut ends, mut stack, mut path) = (vec![], vec![], vec![], vec![]);
        members.checked_reserve(count)?;
        for start in 0..count {
            let mut entered = (lowest[start] == UNSEEN).then_some(start);
            loop {
                interrupts.check(1)?;
                if let Some(node) = entered.take() {
                    stack.add(node)?;
                    lowest[node] = stack.len();
                    path.add((node, stack.len(), self.of(node).iter()))?;
                }
                let Some((node, height, children)) = path.last_mut() else { break };
                let (node, height) = (*node, *height);
                match children.next() {
                    Some(&child) if lowest[child] == UNSEEN => entered = Some(child),
                    Some(&child) => lowest[node] = lowest[node].min(lowest[child]),
                    None => {
                        path.pop();
                        if lowest[node] == height {
                            stack[height - 1..].iter().for_each(|&member| lowest[member] = DONE);
                            members.extend(stack.drain(height - 1..));
                            ends.add(members.len())?;
                        } else if let Some(&(parent, ..)) = path.last() {
                            lowest[parent] = lowest[parent].min(lowest[node]);
                        }
                    }
                }
            }
        }
        Ok((members, ends))
    }
}
