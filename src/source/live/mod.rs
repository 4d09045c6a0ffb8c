//! A running database as a source: one copier and one scanner, over a [driver](crate::db::driver) for each engine.
//!
//! The log is followed from before the first row is copied, and no lock is taken. Versions make
//! the two agree, whatever order they reach the target in:
//!
//! - A copied row is older than every logged change. If the row changed after the start, the log
//!   has that change, and it wins.
//! - A logged row is numbered by its transaction and its place there, the same on every replay.
//! - A row that changes without being logged is read again, in the version of a transaction that
//!   is known to be visible. Whatever changes it later is logged later, or read again later.
//! - Whenever those numbers could start anew, the lineage is raised and saved first.

mod accepted;
mod cascades;
mod collation;
mod command;
mod copier;
mod database;
mod inspector;
mod journal;
mod keyless;
mod page_bounds;
mod pages;
mod position;
mod reread;
mod reread_queue;
mod scanner;
mod shard;
mod source;
mod survey;
mod throttle;

pub use accepted::AcceptedSchema;
pub use command::Command;
pub use pages::fetcher;
pub use position::{Saved, read as read_position, saved_positions};
pub use reread::narrowed;
pub use source::open;
pub use survey::survey;
