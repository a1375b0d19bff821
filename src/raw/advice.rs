//! Telling the kernel how a mapped file will be read. Elsewhere than on Linux, nothing is said.

/// The most that every kernel reads ahead for one request.
const STEP: usize = 128 << 10;

/// A fault in `bytes` will then read one page, and not those around it.
pub fn expect_random(bytes: &[u8]) {
    advise(bytes, true);
}

/// Starts reading `bytes` from the disk, and does not wait.
pub fn read_ahead(bytes: &[u8]) {
    bytes.chunks(STEP).for_each(|part| advise(part, false));
}

#[cfg(target_os = "linux")]
fn advise(bytes: &[u8], is_random: bool) {
    use rustix::mm::{Advice, madvise};
    let before = bytes.as_ptr().addr() % rustix::param::page_size();
    let first = bytes.as_ptr().wrapping_sub(before).cast_mut().cast();
    let advice = if is_random { Advice::Random } else { Advice::WillNeed };
    // SAFETY: the pages are mapped, and neither advice changes their content.
    let _ = unsafe { madvise(first, before + bytes.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &[u8], _: bool) {}
