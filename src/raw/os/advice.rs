//! Hints to the kernel (`madvise`) about how a mapped file will be read. They only work on Linux.

/// A kernel may cut a longer read-ahead request short, so longer ranges are asked for in steps.
const MAX_READ_AHEAD: usize = 128 << 10;

#[derive(Clone, Copy)]
enum Advice {
    Normal,
    Random,
    WillNeed,
}

/// If `is_random`, a page fault in `bytes` will read only its own page, and not those around it.
pub fn set_random_access(bytes: &[u8], is_random: bool) {
    advise(bytes, if is_random { Advice::Random } else { Advice::Normal });
}

/// Starts reading `bytes` from the disk, and does not wait.
pub fn read_ahead(bytes: &[u8]) {
    bytes.chunks(MAX_READ_AHEAD).for_each(|chunk| advise(chunk, Advice::WillNeed));
}

#[cfg(target_os = "linux")]
fn advise(bytes: &[u8], advice: Advice) {
    use rustix::mm;
    let page_offset = bytes.as_ptr().addr() % rustix::param::page_size();
    let first_page = bytes.as_ptr().wrapping_sub(page_offset).cast_mut().cast();
    let advice = match advice {
        Advice::Normal => mm::Advice::Normal,
        Advice::Random => mm::Advice::Random,
        Advice::WillNeed => mm::Advice::WillNeed,
    };
    // SAFETY: the pages are mapped, and none of these hints changes their content.
    let _ = unsafe { mm::madvise(first_page, page_offset + bytes.len(), advice) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &[u8], _: Advice) {}
