//! Collections whose rows are inserted, updated and deleted, on differential dataflow.

mod collection;
mod differential;
mod relational;
mod replay;
mod upsert;

pub use collection::{Accumulate, ChangingCollection, Concat, Negate, Update, Updates};
pub use relational::{Join, Reduce};
pub use upsert::{LatestPerKey, Upsert, Upserts};
