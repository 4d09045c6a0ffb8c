//! Avro's binary encoding, read by a schema compiled once, straight into packed rows.
//!
//! General Avro libraries build a tree of values for each record, and drop the logical types that
//! Datastream adds to the standard ones.

pub mod container;
mod input;
mod read;
mod schema;
mod shortcut;
pub mod spelling;

pub use input::Input;
pub use read::Reader;
pub use schema::{Field, Integer, Node, NodeId, Schema};
pub use shortcut::Shortcut;

/// Why Avro bytes cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AvroError {
    #[error("it ends in the middle of a value")]
    Cut,
    #[error("{0}")]
    Invalid(&'static str),
}
