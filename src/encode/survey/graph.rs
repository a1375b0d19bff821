//! A tree's objects as a graph of references. Numbers and strings are left out.

use std::sync::Arc;

use treepack_format::grow::{self, Grow};

use crate::errors::Result;
use crate::raw::Object;
use crate::runtime::Interrupts;
use crate::types::Kind;

/// The parent index of a root.
pub const ROOT: usize = usize::MAX;

/// How an object can be stored.
pub enum Storage {
    /// A list, tuple, dict or set. The codec or a pickle can store it, as they can a `bytearray` or
    /// an array.
    Container,
    ByteArray,
    Array,
    /// Another library's array. The codec always stores it, since torch would pickle its whole
    /// storage.
    Foreign,
    /// Stored by its kind, unless it is part of a cycle.
    Kind(Arc<Kind>),
    /// Only pickle can store it: its kind refused it, or was not asked since it is inside a pickle.
    Pickle,
    /// A class or a function, which every pickle can name.
    Global,
}

pub struct Node<'py> {
    pub object: Object<'py>,
    pub storage: Storage,
    /// How many levels of depth the object adds above its children.
    pub levels: usize,
}

#[derive(Default)]
pub struct Graph<'py> {
    pub nodes: Vec<Node<'py>>,
    /// A `(parent, child)` pair for each reference, so a pair can repeat.
    pub edges: Vec<(usize, usize)>,
}

/// The children of each node.
pub struct Children {
    /// The children of node `i` are `all[starts[i]..starts[i + 1]]`.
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
        // For each node, its low link: the lowest stack position that it reaches, counted from 1.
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
