//! The sink for a target that has tables: Spanner, or the embedded one.

mod apply;
mod attempt;
mod bulk;
pub mod claims;
mod collapse;
mod commit;
pub mod committer;
pub mod compare;
mod entry;
mod exchange;
mod order;
pub mod outcome;
pub mod pace;
mod plan;
pub mod prepare;
pub mod probe;
pub mod record;
mod refusal;
pub mod repair;
pub mod view;

pub use self::apply::TableSink;
use crate::store::Store;

#[derive(Clone)]
pub struct Settings {
    pub job: String,
    /// That of a job; a pipeline of the user's has none.
    pub state: Option<Store>,
    /// How many bytes of waiting changes stay in memory.
    pub repair_budget: usize,
    /// For this process.
    pub max_rows_per_second: Option<f64>,
}
