//! Every call into Linux, and every Linux type. The rest of the crate imports no `libc`, `rustix`
//! or `std::os`.

mod file;
pub mod futex;
mod liveness;
mod mapping;
mod process;
mod wake_socket;

pub use file::{
    Descriptor, Opened, anonymous_file, commit, descriptor, give_name, is_private, open_named,
    punch_hole, read_at, remove_name, reopen, unnamed_file_in,
};
pub use liveness::{bind_to_process, hold_serial, is_alive};
pub use mapping::{
    HUGE_PAGE, Mapping, Writes, is_unwritten, map_at, page_size, prefault, prefer_huge_pages,
    prefetch,
};
pub use process::{now_ms, on_fork, page_faults, random};
pub use wake_socket::{WakeSocket, wake_event_loops};
