//! Plain data that every other module shares. Nothing here does I/O.

mod change;
mod changes;
pub(crate) mod digits;
mod fault;
mod finding;
mod outcome;
mod packed;
mod remedy;
mod row;
mod row_list;
mod schema;
mod time;
mod value;
mod version;
mod wait;
mod write;

pub use change::{Batch, Change, Engine, Feed, Op, Original, Redelivery, Shape};
pub use changes::{Changes, Inserts};
pub use fault::{Classify, ErrorClass, Fault};
pub use finding::Finding;
pub use outcome::{Reason, Refusal, Rejected, Tag};
pub(crate) use packed::RowArena;
pub use remedy::Remedy;
pub(crate) use row::{Cell, Cells, distinct};
pub use row::{Row, RowBuilder, RowView, Values};
pub use row_list::RowList;
pub use schema::{
    Check, Column, Dialect, Features, ForeignKey, Index, Interleave, KeyPart, OnDelete, Schema,
    Table, Type, View,
};
pub use time::{Date, Timestamp};
pub use value::{Value, uuid_text};
pub use version::{
    Ambiguity, LogPoint, Position, StoredPoint, Version, VersionKind, lsn_text, parse_lsn,
};
pub use wait::{Wait, WaitKind};
pub use write::{
    Identity, Layout, Mutation, Part, Uniqueness, Write, WriteHeader, WriteKind, Writes,
};
