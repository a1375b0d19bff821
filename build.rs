//! Tells the source which CPython it is built for: `src/raw` reads object layouts that differ.

fn main() {
    pyo3_build_config::use_pyo3_cfgs();
}
