//! The native core of treepack.
