//! Telling the kernel how a mapped file will be read. Elsewhere than on Linux, nothing is said.

/// The most that every kernel reads ahead for one request.
const STEP: usize = 128 << 10;

#[derive(Clone, Copy)]
enum Advice {
    Normal,
    Random,
    WillNeed,
}

/// If `is_random`, a fault in `bytes` will then read one page, and not those around it.
pub fn expect_random(bytes: &[u8], is_random: bool) {
    advise(bytes, if is_random { Advice::Random } else { Advice::Normal });
}

/// Starts reading `bytes` from the disk, and does not wait.
pub fn read_ahead(bytes: &[u8]) {
    bytes.chunks(STEP).for_each(|part| advise(part, Advice::WillNeed));
}

#[cfg(target_os = "linux")]
fn advise(bytes: &[u8], advice: Advice) {
    use rustix::mm;
    let before = bytes.as_ptr().addr() % rustix::param::page_size();
    let first = bytes.as_ptr().wrapping_sub(before).cast_mut().cast();
    let advice = match advice {
        Advice::Normal => mm::Advice::Normal,
        Advice::Random => mm::Advice::Random,
        Advice::WillNeed => mm::Advice::WillNeed,
    };
    // SAFETY: the pages are mapped, and no such advice changes their content.
    let _ = unsafe { mm::madvise(first, before + bytes.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &[u8], _: Advice) {}
