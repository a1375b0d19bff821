//! What an encoder remembers of the arrays and the custom objects that it has met.

use std::sync::Arc;

use foldhash::HashMap;
use treepack_format::dtype::Plain;
use treepack_format::{ArrayStyle, DtypeField, SeenArrays, Shape};

use crate::raw::{Object, Strides};

#[derive(Clone)]
pub struct StoredDtype {
    pub field: DtypeField,
    pub item_size: usize,
    pub mask: Option<Arc<Vec<u8>>>,
}

impl From<Plain> for StoredDtype {
    #[inline]
    fn from(plain: Plain) -> Self {
        Self { field: DtypeField::Plain(plain), item_size: plain.item_size(), mask: None }
    }
}

/// All but the first dim of an array of another library, with its strides unless it is dense.
#[derive(PartialEq, Eq, Hash)]
pub struct Likeness(pub ArrayStyle, pub DtypeField, pub Shape, pub Strides);

/// What makes two such arrays one.
#[derive(PartialEq, Eq, Hash)]
pub struct Identity {
    pub likeness: usize,
    /// Of its memory, or of the object if it has none.
    pub address: usize,
    pub rows: usize,
}

#[derive(Default)]
pub struct ArrayState<'py> {
    // Pieces and `held` keep every address in these tables from being used again.
    pub seen_numpy: SeenArrays<usize>,
    pub seen_foreign: SeenArrays<Identity>,
    /// Each with its number.
    pub likenesses: Option<HashMap<Likeness, usize>>,
    pub dtypes: Option<HashMap<usize, StoredDtype>>,
    pub descriptions: Option<HashMap<Vec<u8>, StoredDtype>>,
    pub held: Vec<Object<'py>>,
}

#[derive(Default)]
pub struct CustomState<'py> {
    /// By the address of each shared object, which the entry keeps alive. `None` while it is being written.
    pub targets: Option<HashMap<usize, (Object<'py>, Option<Written>)>>,
    /// By the address of each replaced object, likewise.
    pub replacements: Option<HashMap<usize, (Object<'py>, Object<'py>)>>,
}

#[derive(Clone, Copy)]
pub struct Written {
    pub position: usize,
    /// The levels in it, which count again wherever it is used.
    pub height: usize,
}
