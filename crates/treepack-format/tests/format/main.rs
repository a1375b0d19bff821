//! The format crate, tested through its public API.

mod blocks;
mod columns;
mod depth;
mod dtypes;
mod encode;
mod gather;
mod header;
mod model;
mod rows;
mod strategies;
mod text;
mod values;

use proptest::test_runner::{Config, RngSeed};

/// Every run tries the same cases.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
