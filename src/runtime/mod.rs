//! What long calls share: checks for signals and for low memory, and worker threads.

mod interrupts;
mod threads;

pub use interrupts::Interrupts;
pub use threads::in_parallel;
