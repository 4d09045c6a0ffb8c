//! A running database as a source, over a [driver](crate::db::driver) for each engine.
//!
//! Each database is a `shard` with three jobs: the `scanner` follows its log, the `copier` reads its
//! tables in pages, and the `reread_queue` reads rows again that changed without being logged.
//! The changes of tables without a key get theirs from `keyless`. A cluster's processes
//! share the shards, as [`spread`] tells.
//!
//! # Why the copy and the log agree
//!
//! The log is followed from before the first row is copied, and no lock is taken. Each row gets a
//! version, and the target keeps the highest, whatever order the rows arrive in:
//!
//! - A copied row is older than every logged change. If the row changed after the start, the log
//!   has that change, and it wins. If not, the copy shows the row as it still is.
//! - A logged row is numbered by its transaction and its place there, the same on every replay.
//! - A row that changes without being logged is read again, in the version of a transaction that
//!   is known to be visible. Whatever changes it later is logged later, or read again later.
//! - Whenever those numbers could start anew, as after a failover or for a new copy, the lineage is
//!   raised and saved first. A higher lineage outranks every number of a lower one.
//!
//! A new copy cannot name the rows that the source has lost. So it raises the table's floor, and
//! afterwards the target's rows that are still below that floor are read again, and so deleted.

mod accepted;
mod cascades;
mod codec;
mod collation;
mod copier;
mod database;
mod deploy;
mod handle;
mod inspector;
pub mod keyless;
mod pages;
mod position;
mod references;
mod reread;
mod reread_queue;
mod scanner;
mod shard;
mod source;
pub mod spread;
mod survey;
mod throttle;

pub use accepted::AcceptedSchema;
pub use deploy::{deploy, renames};
pub use pages::fetcher;
pub use position::{Saved, read as read_position, saved_positions};
pub use reread::{narrowed, widened};
pub use shard::Command;
pub use source::{open, open_spread};
pub use survey::survey;
