//! A migration: its pipeline file, wiring, checkpoint and ledger.
//!
//! ```no_run
//! use spanferry::job::{Fault, Job, RunOptions};
//!
//! async fn migrate() -> Result<(), Fault> {
//!     let ledger = Job::load("pipeline.toml").await?.run(&RunOptions::default()).await?;
//!     println!("{} of {} changes applied", ledger.totals.applied, ledger.totals.read);
//!     Ok(())
//! }
//! ```

pub use crate::config::{PipelineError, PipelineFile, Problem};
pub use crate::mapping::step::Event;
pub use crate::model::{
    Date, ErrorClass, Fault, Op, Reason, Row, RowView, Tag, Timestamp, Value, Values,
};
pub use crate::run::{Job, Ledger, LetterCount, RunOptions, Totals};

/// Sources and sinks for your own [`beam`](crate::beam) pipelines: files in a folder or in GCS, a
/// pipeline file's change source, Spanner, and dead letters.
///
/// With a [`StatePath`](io::StatePath) they go on from the pipeline's last checkpoint. Without one, a
/// restart reads the input from its beginning. Each says what that means for its output.
pub mod io {
    pub use crate::io::*;
}
