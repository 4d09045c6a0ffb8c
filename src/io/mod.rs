//! The Beam layer's sources and sinks, which users know as `spanferry::job::io`.

mod change;
mod destination;
mod letters;
mod objects;
mod parts;
mod ranges;
mod read_changes;
mod read_files;
mod state_path;
mod target_mark;
mod write_files;
mod write_spanner;

pub use change::{ChangeVersion, RowChange};
pub use letters::{DeadLetter, WriteDeadLetters};
pub use read_changes::{Changes, ReadChanges};
pub use read_files::{ReadAvro, ReadJsonLines, ReadText, Records, Unreadable};
pub use state_path::StatePath;
pub use write_files::{WriteAvro, WriteJsonLines, WriteText};
pub use write_spanner::{Committed, WriteSpanner, Written};
