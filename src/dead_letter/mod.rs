//! The dead letter, its files, and the counts of every outcome.

mod files;
mod letter;
mod tally;

pub use files::{Folder, LetterFile, Owner, Stamp};
pub use letter::{Filter, Letter, LetterError};
pub use tally::{Counts, Tally};
