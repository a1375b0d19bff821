//! Direct access to CPython's objects.

pub(super) mod build;
pub(super) mod dicts;
pub(super) mod fields;
pub(super) mod functions;
pub(super) mod gil;
pub(super) mod instances;
pub(super) mod keys;
pub(super) mod objects;
pub(super) mod private;
pub(super) mod splitting;
pub(super) mod spread;
pub(super) mod stack;
pub(super) mod texts;
pub(super) mod times;
