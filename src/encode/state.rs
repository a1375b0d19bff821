//! What the encoder remembers about the arrays and the custom objects that it has seen.

use std::sync::Arc;

use foldhash::HashMap;
use treepack_format::dtype::Plain;
use treepack_format::{ArrayStyle, DtypeField, SeenArrays, Shape, SmallMap};

use crate::raw::{Object, Strides};

/// A dtype as the frame stores it.
#[derive(Clone)]
pub struct StoredDtype {
    pub field: DtypeField,
    pub item_size: usize,
    /// If items have padding bytes, the mask that zeroes them.
    pub mask: Option<Arc<Vec<u8>>>,
}

impl From<Plain> for StoredDtype {
    #[inline]
    fn from(plain: Plain) -> Self {
        Self { field: DtypeField::Plain(plain), item_size: plain.item_size(), mask: None }
    }
}

/// Everything about the layout of a non-NumPy array except its first dim: its style, its dtype, its
/// other dims, and its strides unless it is contiguous.
#[derive(PartialEq, Eq, Hash)]
pub struct ForeignLayout(pub ArrayStyle, pub DtypeField, pub Shape, pub Strides);

/// Two non-NumPy arrays with equal identities view the same memory in the same way, and are stored
/// once.
#[derive(PartialEq, Eq, Hash)]
pub struct ForeignIdentity {
    /// The number of the array's [`ForeignLayout`].
    pub layout: usize,
    /// The address of the array's memory, or of the object itself if the array is empty.
    pub address: usize,
    /// The array's first dim, or 0 if its rank is 0.
    pub rows: usize,
}

#[derive(Default)]
pub struct ArrayState<'py> {
    // These tables are keyed by address. The pieces and `held` keep the objects alive, so no
    // address can be reused.
    pub seen_foreign: SeenArrays<ForeignIdentity>,
    /// Numbers each distinct layout, which keeps a [`ForeignIdentity`] small.
    pub layouts: SmallMap<ForeignLayout, usize>,
    /// The dtypes that are not plain, by the address of NumPy's dtype object.
    pub dtypes: Option<HashMap<usize, StoredDtype>>,
    /// The same dtypes by their stored description, so that equal dtypes are written once.
    pub descriptions: Option<HashMap<Vec<u8>, StoredDtype>>,
    pub held: Vec<Object<'py>>,
}

#[derive(Default)]
pub struct CustomState<'py> {
    /// The shared objects by address. Each entry keeps its object alive, and says where the object
    /// is stored, or has `None` while the object is being written.
    pub targets: Option<HashMap<usize, (Object<'py>, Option<Written>)>>,
    /// The objects that a hook has replaced, by address. Each entry holds the object and its
    /// replacement.
    pub replacements: Option<HashMap<usize, (Object<'py>, Object<'py>)>>,
}

#[derive(Clone, Copy)]
pub struct Written {
    /// The byte offset in the frame of the object's column.
    pub position: usize,
    /// The object's levels of nesting, which count towards the depth limit at every reference to
    /// it.
    pub height: usize,
}
