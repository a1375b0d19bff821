//! The type that `type=` names, as tables for the decoder. `treepack._types.expected` compiles
//! them.
//!
//! A *node* is what one place in the tree may hold: a union of *members*. A stored value's own form,
//! or its type's name, selects the member, so nothing is tried and undone.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use treepack_format::dtype::Plain;
use treepack_format::{BlobKind, Flavor, Scalar, SequenceKind};

use crate::errors::{BoxedError, UnpackError};
use crate::raw::{self, Builtin, Object};
use crate::types::{Kind, Native};

/// The node of a field that the type does not have. Nothing under it is built.
pub const SKIPPED: u32 = 0;
/// The node of `Any`.
pub const ANY: u32 = 1;

/// The values that a frame stores without a type's name, but for arrays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    None,
    Bool,
    Int,
    Float,
    Str,
    Bytes,
    ByteArray,
    List,
    Tuple,
    Set,
    FrozenSet,
    Dict,
}

/// The name of each [`Sort`], in order.
const SORTS: [&str; 12] = [
    "None",
    "bool",
    "int",
    "float",
    "str",
    "bytes",
    "bytearray",
    "list",
    "tuple",
    "set",
    "frozenset",
    "dict",
];
pub const SCALARS: u16 = Sort::List.bit() - 1;

impl Sort {
    #[inline(always)]
    pub const fn bit(self) -> u16 {
        1 << self as u16
    }

    pub fn name(self) -> &'static str {
        SORTS[self as usize]
    }

    #[inline(always)]
    pub fn of_scalar(scalar: Scalar) -> Self {
        match scalar {
            Scalar::None => Self::None,
            Scalar::Bool(_) => Self::Bool,
            Scalar::Int(_) | Scalar::Unsigned(_) => Self::Int,
            Scalar::Float(_) => Self::Float,
            Scalar::Str(_) => Self::Str,
            Scalar::Bytes(_) => Self::Bytes,
            Scalar::ByteArray(_) => Self::ByteArray,
        }
    }

    pub fn of_blob(kind: BlobKind) -> Self {
        match kind {
            BlobKind::BigInt => Self::Int,
            BlobKind::Str => Self::Str,
            BlobKind::Bytes => Self::Bytes,
            BlobKind::ByteArray => Self::ByteArray,
        }
    }

    #[inline(always)]
    pub fn of_sequence(kind: SequenceKind) -> Self {
        match kind {
            SequenceKind::List => Self::List,
            SequenceKind::Tuple => Self::Tuple,
            SequenceKind::Set => Self::Set,
            SequenceKind::FrozenSet => Self::FrozenSet,
        }
    }

    fn of_default(default: &Object) -> Self {
        match raw::builtin(default) {
            Builtin::Bool => Self::Bool,
            Builtin::Int => Self::Int,
            Builtin::Float => Self::Float,
            Builtin::Str => Self::Str,
            Builtin::Bytes => Self::Bytes,
            Builtin::List => Self::List,
            Builtin::Tuple => Self::Tuple,
            Builtin::Set => Self::Set,
            Builtin::FrozenSet => Self::FrozenSet,
            Builtin::Dict => Self::Dict,
            _ => Self::None,
        }
    }
}

/// What is expected of one child of a container.
///
/// It is one word. As three fields it is stored in pieces and loaded whole, which stalls the CPU.
#[derive(Clone, Copy)]
pub struct Slot(u64);

impl Slot {
    /// The bits of `node`, and of `field`. The rest are those of `plain`.
    const INDEX_BITS: u32 = 26;
    const MAX_INDEX: usize = (1 << Self::INDEX_BITS) - 1;
    pub const SKIPPED: Self = Self::new(SKIPPED, Self::MAX_INDEX, 0);

    const fn new(node: u32, field: usize, plain: u16) -> Self {
        let indices = (field as u64) << Self::INDEX_BITS | node as u64;
        Self(indices << SORTS.len() | plain as u64)
    }

    #[inline(always)]
    pub fn node(self) -> u32 {
        (self.0 >> SORTS.len()) as u32 & Self::MAX_INDEX as u32
    }

    /// In a record, the index of the field. For a value that is no field, it is past the last.
    #[inline(always)]
    pub fn field(self) -> usize {
        (self.0 >> SORTS.len() >> Self::INDEX_BITS) as usize
    }

    /// Whether the node's [`Node::plain`] has all of `bits`.
    #[inline(always)]
    pub fn is_plain(self, bits: u16) -> bool {
        self.0 as u16 & bits == bits
    }
}

#[derive(FromPyObject)]
pub struct Node {
    /// The annotation, for error messages.
    pub label: String,
    /// For each [`Sort`], the index of its member.
    pub by_sort: [Option<usize>; 12],
    pub records: Vec<usize>,
    /// Whether a stored record must have the name of its class.
    pub needs_record_name: bool,
    pub enums: Vec<usize>,
    /// The members that are built-in types with a name, such as `date`.
    pub built_ins: Vec<usize>,
    pub arrays: Vec<ArrayRule>,
    /// A bit for each sort of scalar that fits as it is, and for each sort of container that does
    /// if it is empty.
    pub plain: u16,
    /// Whether a shared value is visited, and so charged for, at every reference. A check that goes
    /// through the built tree takes that long too.
    pub revisits: bool,
}

/// The arrays that a node takes.
#[derive(FromPyObject)]
pub struct ArrayRule {
    /// `None` for any class.
    pub cls: Option<Py<PyType>>,
    /// The codes of the libraries whose arrays are built as that class.
    pub libraries: Vec<u8>,
    /// `None` for any dtype. It is ignored if there is an `other_dtype`.
    #[pyo3(from_py_with = plain_dtypes)]
    pub dtypes: Option<Vec<Plain>>,
    /// For a dtype that is not plain: a function that says whether a NumPy dtype fits.
    pub other_dtype: Option<Py<PyAny>>,
    pub sizes: Option<Vec<Option<usize>>>,
}

fn plain_dtypes(names: &Object) -> PyResult<Option<Vec<Plain>>> {
    let names: Option<Vec<String>> = names.extract()?;
    Ok(names.map(|names| names.iter().filter_map(|name| Plain::named(name, false)).collect()))
}

pub struct Member {
    pub label: String,
    /// What it holds: a sequence's items, a dict's keys and values, a record's fields, or the state
    /// and the extra of a type that has a name.
    pub children: Vec<Slot>,
    /// Whether it is a tuple with exactly one item for each of `children`.
    pub is_fixed: bool,
    /// Called with each value once it is built. It raises, or returns the value to use.
    pub check: Option<Py<PyAny>>,
    /// The names under which a frame may store its class.
    names: Vec<String>,
    /// The class's name without its module, unless another member has the same.
    short_name: Option<String>,
    /// What builds an enum, or a record that is not built as a dict.
    pub kind: Option<Arc<Kind>>,
    pub fields: Option<Fields>,
}

/// The fields of a record class or a `TypedDict`.
pub struct Fields {
    /// The node that has this member alone.
    pub node: u32,
    pub names: Vec<Py<PyAny>>,
    pub texts: Vec<String>,
    /// It has the aliases too.
    pub index_by_name: Py<PyDict>,
    pub has_aliases: bool,
    /// A key that is no field, and the slot that checks its value.
    pub tag: Option<(Py<PyAny>, Slot)>,
    pub is_required: Vec<bool>,
    /// A bit for each field whose default in the class's own template would not fit as it is. That
    /// includes the `None` which stands for no default.
    pub unfit_defaults: u64,
}

impl Member {
    fn new(member: &Object, nodes: &[Node]) -> PyResult<Self> {
        let py = member.py();
        let optional =
            |name| member.getattr(name).map(|value| Some(value).filter(|it| !it.is_none()));
        let children: Vec<u32> = member.getattr("children")?.extract()?;
        let slot = |(node, field)| Slot::new(node, field, nodes[node as usize].plain);
        let children: Vec<_> = children.into_iter().zip(0..).map(slot).collect();
        let kind = optional("kind")?.as_ref().map(Kind::new).transpose()?;
        let fields = |names: Object| {
            let names: Vec<Py<PyAny>> = names.extract()?;
            let index_by_name = member.getattr("index_by_name")?.cast_into::<PyDict>()?;
            let tag: Option<(Py<PyAny>, u32)> = member.getattr("tag")?.extract()?;
            let form = kind.as_ref().and_then(|kind| kind.native()?.row_form());
            let defaults = form.iter().flat_map(|form| &form.defaults).zip(&children);
            let unfit = defaults
                .filter(|(default, slot)| !slot.is_plain(Sort::of_default(default.bind(py)).bit()));
            PyResult::Ok(Fields {
                node: member.getattr("node")?.extract()?,
                texts: names.iter().map(|name| name.extract(py)).collect::<PyResult<_>>()?,
                has_aliases: index_by_name.len() > names.len(),
                tag: tag.map(|(key, node)| (key, Slot::new(node, Slot::MAX_INDEX, 0))),
                names,
                index_by_name: index_by_name.unbind(),
                is_required: member.getattr("is_required")?.extract()?,
                unfit_defaults: unfit.fold(0, |mask, (_, slot)| mask | 1 << slot.field()),
            })
        };
        Ok(Self {
            label: member.getattr("label")?.extract()?,
            is_fixed: member.getattr("is_fixed")?.extract()?,
            check: optional("check")?.map(Bound::unbind),
            names: member.getattr("names")?.extract()?,
            short_name: member.getattr("short_name")?.extract()?,
            fields: optional("fields")?.map(fields).transpose()?,
            children,
            kind,
        })
    }

    #[inline(always)]
    pub fn native(&self) -> Option<&Native> {
        self.kind.as_ref()?.native()
    }
}

/// A compiled type.
#[pyclass(frozen, module = "treepack._native")]
pub struct Expected {
    nodes: Vec<Node>,
    members: Vec<Member>,
    pub root: Slot,
    /// Called with each tree, for the named axes that are in no record.
    pub check: Option<Py<PyAny>>,
    /// The codes of the libraries whose arrays fit somewhere in the type.
    pub libraries: Vec<u8>,
}

#[pymethods]
impl Expected {
    #[new]
    fn new(
        nodes: Vec<Node>,
        members: &Object,
        root: u32,
        check: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let members = members.try_iter()?.map(|member| Member::new(&member?, &nodes));
        let rules = nodes.iter().flat_map(|node| &node.arrays);
        Ok(Self {
            members: members.collect::<PyResult<_>>()?,
            root: Slot::new(root, 0, nodes[root as usize].plain),
            libraries: rules.flat_map(|rule| rule.libraries.iter().copied()).collect(),
            nodes,
            check,
        })
    }
}

impl Expected {
    #[inline]
    pub fn of<'a>(compiled: &'a Object) -> PyResult<&'a Self> {
        Ok(compiled.cast_exact::<Self>()?.get())
    }

    #[inline(always)]
    pub fn node(&self, slot: Slot) -> &Node {
        &self.nodes[slot.node() as usize]
    }

    pub fn slot(&self, node: u32) -> Slot {
        Slot::new(node, 0, self.nodes[node as usize].plain)
    }

    /// The member that takes a value of this sort.
    #[inline(always)]
    pub fn member(&self, slot: Slot, sort: Sort) -> Result<&Member, BoxedError> {
        match self.node(slot).by_sort[sort as usize] {
            Some(index) => Ok(&self.members[index]),
            None => Err(self.mismatch(slot, sort.name())),
        }
    }

    /// The member that takes an object of this flavor and name. A class with no tag, and no rival in
    /// its union, takes any of its flavor, since the sender may call it something else.
    #[inline(always)]
    pub fn named(&self, slot: Slot, (flavor, name): (Flavor, &[u8])) -> Option<&Member> {
        let node = self.node(slot);
        let (indices, needs_name) = match flavor {
            Flavor::Value | Flavor::Container => (&node.built_ins, true),
            Flavor::Dataclass | Flavor::NamedTuple => (&node.records, node.needs_record_name),
            Flavor::Enum => (&node.enums, node.enums.len() > 1),
            Flavor::Registered => return None,
        };
        if needs_name {
            self.by_name(indices, name)
        } else {
            Some(&self.members[*indices.first()?])
        }
    }

    fn by_name(&self, indices: &[usize], name: &[u8]) -> Option<&Member> {
        let mut members = indices.iter().map(|&index| &self.members[index]);
        let has_name = |member: &&Member| member.names.iter().any(|own| own.as_bytes() == name);
        members.clone().find(has_name).or_else(|| {
            let short = name.rsplit(|byte| matches!(byte, b':' | b'.')).next();
            members.find(|member| member.short_name.as_ref().map(String::as_bytes) == short)
        })
    }

    #[cold]
    pub fn mismatch(&self, slot: Slot, found: &str) -> BoxedError {
        UnpackError::new_err(format!("expected {}, found {found}", self.node(slot).label)).into()
    }

    #[cold]
    pub fn wrong_name(&self, slot: Slot, (flavor, name): (Flavor, &[u8])) -> BoxedError {
        let what = match flavor {
            Flavor::Value | Flavor::Container => "",
            Flavor::Dataclass | Flavor::NamedTuple => "the record ",
            Flavor::Enum => "the enum ",
            Flavor::Registered => "the registered type ",
        };
        let name = String::from_utf8_lossy(&name[..name.len().min(200)]);
        self.mismatch(slot, &format!("{what}{}", name.escape_debug()))
    }
}
