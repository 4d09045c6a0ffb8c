//! A running database as a source: one copier and one scanner, over a [`Driver`] for each engine.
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

mod cascades;
mod catalog;
pub mod cells;
mod collation;
mod command;
mod copier;
mod doubts;
mod draft;
mod driver;
mod error;
mod inspector;
mod journal;
mod keyless;
mod outlines;
mod pages;
mod position;
mod reread;
mod scanner;
mod settings;
mod shard;
mod site;
mod source;
mod stride;
mod survey;
mod task;
mod throttle;

pub use catalog::{
    Action, Catalog, Check, Column, ForeignKey, Index, Kind, Object, SYNTHETIC_KEY, Table,
};
pub use command::Command;
pub use driver::{
    Connect, Driver, Event, EventReceiver, EventSender, KeyRange, LogPosition, Logged, Page,
    event_channel,
};
pub use error::LiveError;
pub use outlines::Outlines;
pub use pages::fetcher;
pub use position::{Saved, read as read_position, saved_positions};
pub use reread::narrowed;
pub use settings::*;
pub use source::open;
pub use survey::survey;
